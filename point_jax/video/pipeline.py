"""Streams a video through a detector, an image ranker, a tracker and a speaker detector."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data_pipelines.boxes import BoxKind
from data_pipelines.records import Record
from data_pipelines.utils import paths
from data_pipelines.utils.hashing import hash_json
from data_pipelines.video import soundtrack
from point_jax.detectors.base import Detector, VideoBoxes
from point_jax.probabilities import compute_softmax
from point_jax.results import FrameRanking, Scores
from point_jax.video.observations import CachedFrameResult, Observer, RankEach
from point_jax.video.options import VideoOptions
from point_jax.video.score_fusion import TemporalScoreFusion
from point_jax.video.shots import Sample
from point_jax.video.tracking import PeopleTracker, TrackedFrame

if TYPE_CHECKING:
    from point_jax.video.speaker import SpeakerDetector

_LOGGER = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class VideoPipeline:
    """Ranks one video.

    Attributes:
        rank_each: Ranks frames as images, and receives `batch_size` at a time.
        has_faces: Whether the boxes are faces, or `rank_each` locates the faces.
    """

    video: Path
    rank_each: RankEach
    batch_size: int
    detector: Detector
    box_kind: BoxKind
    has_faces: bool
    options: VideoOptions

    def compute_digest(self) -> str:
        """Returns a digest of the options, any annotated boxes, and any speaker detector."""
        video_boxes, options = self._video_boxes, self.options
        return hash_json(
            [
                [float(value) for value in (options.fps, options.refresh, options.motion)],
                video_boxes and video_boxes.compute_digest(),
                self._speaker_detector and self._speaker_detector.fingerprint,
            ]
        )

    def rank_frames(
        self,
        cached_results: Iterable[CachedFrameResult] = (),
        on_sample: Callable[[Sample], None] | None = None,
    ) -> Iterator[tuple[Record, FrameRanking]]:
        """Yields each ranked frame's people and ranking.

        Args:
            cached_results: The results of the first frames. They restore the state, and are not
                yielded.
            on_sample: Is called with each frame that is ranked.
        """
        video, video_boxes, options = self.video, self._video_boxes, self.options
        observer = Observer(
            video, self.rank_each, self.batch_size, self.detector, video_boxes, options
        )
        has_ids = bool(video_boxes and video_boxes.has_ids)
        tracker = PeopleTracker(video, self.box_kind, has_ids, uses_motion=options.motion > 0)
        frames = tracker.track_frames(observer.observe_frames(cached_results, on_sample))
        pairs = self._add_speech(frames)
        for _, shot in itertools.groupby(pairs, lambda pair: pair[0].observation.shot):
            yield from self._score_shot(shot)
        if observer.error:
            raise observer.error

    @functools.cached_property
    def _video_boxes(self) -> VideoBoxes | None:
        return self.detector.get_video_boxes(self.video)

    @functools.cached_property
    def _speaker_detector(self) -> "SpeakerDetector | None":
        if not (self.has_faces and self.options.motion and soundtrack.has_audio(self.video)):
            return None
        from point_jax.video import speaker  # late, as a rule does not otherwise import JAX

        if file := self.options.speaker_weights:
            return speaker.load_local_detector(file, paths.get_file_signature(file))
        return speaker.load_default_detector()

    def _add_speech(
        self, frames: Iterator[TrackedFrame]
    ) -> Iterator[tuple[TrackedFrame, Scores | None]]:
        if self._speaker_detector:
            from point_jax.video.speech import add_speech  # late, as it imports JAX

            yield from add_speech(self.video, self._speaker_detector, frames)
            return
        for index, frame in enumerate(frames):
            if not index and self.options.motion:
                self._log_missing_speech()
            yield frame, None

    def _log_missing_speech(self) -> None:
        if not soundtrack.has_audio(self.video):
            _LOGGER.info(f"Motion decides who speaks in {self.video}, as it has no audio.")
        elif not self.has_faces:
            _LOGGER.info(f"Motion decides who speaks in {self.video}, as its boxes are not faces.")

    def _score_shot(
        self, pairs: Iterable[tuple[TrackedFrame, Scores | None]]
    ) -> Iterator[tuple[Record, FrameRanking]]:
        fusion, clarity = TemporalScoreFusion(self.options.motion), None
        for frame, speaking in pairs:
            observation, ids, output = frame.observation, frame.ids, frame.observation.output
            clarity = output.clarity if output else clarity
            probabilities = output.probabilities if output else None
            logits = fusion.update_logits(
                observation.time, ids, frame.motions, probabilities, speaking
            )
            ranking = FrameRanking(
                frame.people.boxes,
                compute_softmax(logits) if ids else np.zeros(0),
                logits,
                frame.size,
                clarity=clarity if ids else None,
                image=self.video,
                box_kind=self.box_kind,
                faces=frame.faces,
                confidence=frame.people.confidence,
                frame=observation.frame_index,
                time=observation.time,
                shot=observation.shot,
                shot_start=observation.shot_start,
                ids=ids,
                still_scores=fusion.get_probabilities(ids),
                motions=frame.motions,
                speaking=speaking,
            )
            if not observation.cached:
                yield frame.people, ranking
