"""Selects the track to follow in each frame, with knowledge of the entire shot."""

import bisect
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipelines.boxes import rescale_boxes
from point_jax.cropping.subjects import estimate_face_boxes
from point_jax.results import FrameRanking
from point_jax.video.score_fusion import SPEAKING_THRESHOLD, TIME_CONSTANT
from point_jax.video.tracker import MAX_OCCLUSION_SECONDS

MIN_SEGMENT_SECONDS = 1.0
_CUT_COST = MIN_SEGMENT_SECONDS / 2  # a segment costs two cuts, so it must gain that many seconds
_TIME_TOLERANCE = 1e-3
_ONSET_DISCOUNT = 1e-3  # moves a cut within a pause to the start of the next speech
_MAX_PAUSE_SECONDS = 4.0  # farther from any speech, the ranking decides
# The half-life of the ranking's averages, by which it lags behind the video.
_RANKING_LAG_SECONDS = TIME_CONSTANT * math.log(2)


class FrameFaces(NamedTuple):
    """What planning needs of one ranked frame.

    Attributes:
        faces: Each track's face box, the top-ranked first.
        speakers: The tracks that are speaking.
        override: The track that the user selected, if any.
    """

    time: float
    shot_start: float
    faces: dict[str, Float[np.ndarray, "4"]]
    speakers: Collection[str]
    override: str | None = None


def extract_faces(ranking: FrameRanking, size: tuple[int, int]) -> FrameFaces:
    """Returns the faces of `ranking`, in a frame of `size`."""
    faces = ranking.faces
    if faces is None:
        faces = estimate_face_boxes(ranking.boxes, ranking.box_kind or "body")
    faces = rescale_boxes(faces, ranking.size, size)
    speaking = [] if ranking.speaking is None else ranking.speaking.tolist()
    return FrameFaces(
        ranking.time,
        ranking.shot_start,
        {ranking.ids[person]: faces[person] for person in ranking.order},
        [
            track_id
            for track_id, value in zip(ranking.ids, speaking, strict=False)
            if value > SPEAKING_THRESHOLD
        ],
    )


def fill_occlusions(shot: Sequence[FrameFaces]) -> list[FrameFaces]:
    """Returns `shot` with each track's last face repeated, wherever it is briefly occluded."""
    filled = [frame._replace(faces=dict(frame.faces)) for frame in shot]
    last_indices: dict[str, int] = {}
    for index, frame in enumerate(shot):
        for track_id in frame.faces:
            last_index = last_indices.get(track_id, index)
            if shot[index - 1].time - shot[last_index].time <= MAX_OCCLUSION_SECONDS:
                for occluded in filled[last_index + 1 : index]:
                    occluded.faces[track_id] = shot[last_index].faces[track_id]
            last_indices[track_id] = index
    return filled


def estimate_end_time(frames: Sequence[FrameFaces]) -> float:
    """Returns the time at which a next frame would be ranked."""
    intervals = np.diff([frame.time for frame in frames])
    return frames[-1].time + (float(np.median(intervals)) if len(intervals) else _TIME_TOLERANCE)


def select_subjects(shot: Sequence[FrameFaces]) -> list[str]:
    """Returns a track for each frame of a `shot` in which somebody is in view.

    The Viterbi algorithm maximizes the seconds spent on the speaker, less a cost for each cut.
    """
    durations = np.diff([frame.time for frame in shot], append=estimate_end_time(shot))
    totals: dict[str, float] = {}
    predecessors: list[dict[str, str]] = []  # only for the paths that cut at the frame
    steps = zip(fill_occlusions(shot), _list_preferred_tracks(shot), durations, strict=True)
    for index, (filled, preferred, duration) in enumerate(steps):
        cuts: dict[str, str] = {}
        best = max(totals, key=totals.__getitem__, default=None)
        new_totals = {}
        for track_id in filled.faces:
            total = 0.0  # until somebody has been in view
            if best is not None:
                total = totals.get(track_id, -math.inf)
                is_onset = (
                    track_id in shot[index].speakers and track_id not in shot[index - 1].speakers
                )
                after_cut = totals[best] - _CUT_COST + is_onset * _ONSET_DISCOUNT
                if after_cut > total:
                    total, cuts[track_id] = after_cut, best
            new_totals[track_id] = total + duration * (track_id == preferred)
        totals = new_totals or totals
        predecessors.append(cuts)

    subject = max(totals, key=totals.__getitem__)
    subjects = []
    for cuts in reversed(predecessors):
        subjects.append(subject)
        subject = cuts.get(subject, subject)
    pairs = zip(shot, reversed(subjects), strict=True)
    return [frame.override or subject for frame, subject in pairs]


def _list_preferred_tracks(shot: Sequence[FrameFaces]) -> list[str | None]:
    """Returns the top-ranked speaker of each frame, or None in a pause of a conversation."""
    times = [frame.time for frame in shot]
    speech_times = [frame.time for frame in shot if frame.speakers]
    preferred = []
    for frame in shot:
        index = bisect.bisect_left(speech_times, frame.time - _MAX_PAUSE_SECONDS)
        next_speech_time = speech_times[index] if index < len(speech_times) else math.inf
        is_conversation = (
            len(frame.faces) > 1 and next_speech_time <= frame.time + _MAX_PAUSE_SECONDS
        )
        candidates = frame.speakers if is_conversation else frame.faces
        later = shot[bisect.bisect_right(times, frame.time + _RANKING_LAG_SECONDS) - 1]
        ranked = (track_id for track_id in (*later.faces, *frame.faces) if track_id in candidates)
        preferred.append(frame.override or next(ranked, None))
    return preferred
