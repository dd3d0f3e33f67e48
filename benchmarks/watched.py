"""Measures how often a video's top-ranked person is the one whom its viewers watched.

python -m benchmarks.watched --data=DIR --model=faces

DIR has videos and watched.csv, whose columns are clip, frame, and the face's x, y, width, height.
"""

import collections
import csv
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from absl import flags

import point_jax
from data_pipelines.boxes import Boxes, get_box_centers, get_box_sizes
from point_jax import FrameRanking
from point_jax.cli import runner
from point_jax.detectors import matching
from point_jax.experiments import markdown
from point_jax.reframing.subjects import extract_faces, select_subjects
from point_jax.video.score_fusion import TemporalScoreFusion

FLAGS = flags.FlagValues()
flags.DEFINE_string("data", None, "The directory of the videos and watched.csv.", FLAGS)
flags.DEFINE_string("model", "faces", runner.MODEL_HELP, FLAGS)
flags.DEFINE_string("detector", None, runner.DETECTOR_HELP, FLAGS)
flags.DEFINE_string("speaker_weights", None, "A local copy of LR-ASD's weights.", FLAGS)

Scorer = Callable[[Sequence[FrameRanking]], list[np.ndarray]]


class Clip:
    """A ranked video. Each annotated face is matched to a track in the nearest ranked frame."""

    def __init__(self, rankings: Sequence[FrameRanking], watched: dict[int, Boxes]) -> None:
        self.rankings = rankings
        frames = np.array([ranking.frame for ranking in rankings])
        self._watched: list[tuple[int, str | None]] = []
        for frame, face in sorted(watched.items()):
            index = int(np.abs(frames - frame).argmin())
            ranking = rankings[index]
            box_kind = str(ranking.box_kind)
            affinities = matching.compute_affinity(
                ranking.boxes, box_kind, face, "face", matching.LOOSE_MIN_IOU
            )[:, 0]
            self._watched.append(
                (index, ranking.ids[int(affinities.argmax())] if affinities.any() else None)
            )

    def count_matches(self, scorer: Scorer) -> np.ndarray:
        """Counts correct frames, annotated frames, predicted switches and viewers' switches."""
        scored = zip(self.rankings, scorer(self.rankings), strict=True)
        top_ids = [
            ranking.ids[int(scores.argmax())] if len(scores) else None for ranking, scores in scored
        ]
        correct_count = sum(
            track_id is not None and top_ids[index] == track_id for index, track_id in self._watched
        )
        watched_ids = [track_id for _, track_id in self._watched]
        return np.array(
            [
                correct_count,
                len(watched_ids),
                _count_switches(top_ids),
                _count_switches(watched_ids),
            ]
        )


def main() -> None:
    ranker = point_jax.load(FLAGS.model, detector=FLAGS.detector, dtype="float32")
    watched: dict[str, dict[int, Boxes]] = collections.defaultdict(dict)
    with Path(FLAGS.data, "watched.csv").open() as stream:
        for row in csv.DictReader(stream):
            x, y, width, height = (float(row[name]) for name in ("x", "y", "width", "height"))
            watched[row["clip"]][int(row["frame"])] = np.array([[x, y, x + width, y + height]])
    clips = [
        Clip(
            list(ranker.rank_video(Path(FLAGS.data, name), speaker_weights=FLAGS.speaker_weights)),
            faces,
        )
        for name, faces in watched.items()
    ]
    scorers: dict[str, Scorer] = {
        "the largest": lambda frames: [
            get_box_sizes(ranking.boxes).prod(axis=1) for ranking in frames
        ],
        "the most central": lambda frames: list(map(_compute_centrality, frames)),
        "the model alone": lambda frames: [ranking.still_scores for ranking in frames],
        "the model and motion": _score_without_speech,
        "those and speech": lambda frames: [ranking.logits for ranking in frames],
        "reframe": _score_by_reframing,
    }
    counts = {
        name: np.stack([clip.count_matches(scorer) for clip in clips])
        for name, scorer in scorers.items()
    }
    rows = [
        [
            name,
            100 * clip_counts[:, 0].sum() / clip_counts[:, 1].sum(),
            *clip_counts[:, 2:].sum(axis=0).tolist(),
            ", ".join(
                f"{percentage:.0f}" for percentage in 100 * clip_counts[:, 0] / clip_counts[:, 1]
            ),
        ]
        for name, clip_counts in counts.items()
    ]
    print(
        markdown.format_table(
            ["First by", "Watched, %", "Changes", "Viewers' changes", "By clip"], rows
        )
    )


def _count_switches(track_ids: Sequence[str | None]) -> int:
    return sum(a != b for a, b in itertools.pairwise(filter(None, track_ids)))


def _compute_centrality(ranking: FrameRanking) -> np.ndarray:
    return -np.linalg.norm(get_box_centers(ranking.boxes) - np.divide(ranking.size, 2), axis=1)


def _score_without_speech(rankings: Sequence[FrameRanking]) -> list[np.ndarray]:
    logits = []
    for _, shot in itertools.groupby(rankings, lambda ranking: ranking.shot):
        fusion = TemporalScoreFusion(1)
        logits += [fusion.update_logits(r.time, r.ids, r.motions, r.still_scores) for r in shot]
    return logits


def _score_by_reframing(rankings: Sequence[FrameRanking]) -> list[np.ndarray]:
    """Scores True for the person whom `reframe` follows. If they are occluded, nobody is first."""
    scores = []
    for _, group in itertools.groupby(rankings, lambda ranking: ranking.shot):
        shot = list(group)
        frames = [extract_faces(ranking, ranking.size) for ranking in shot]
        subjects = (
            select_subjects(frames) if any(item.faces for item in frames) else [""] * len(shot)
        )
        scores += [
            np.equal(ranking.ids, subject) if subject in ranking.ids else np.zeros(0)
            for ranking, subject in zip(shot, subjects, strict=True)
        ]
    return scores


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["data"])
