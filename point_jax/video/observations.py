"""Runs the detector and the model on the frames that need them. The results have no pixels."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from data_pipelines.boxes import Boxes
from data_pipelines.errors import UserError
from data_pipelines.records import Record
from data_pipelines.utils.streams import apply_stage, raise_first_error
from data_pipelines.video import decoding
from data_pipelines.video.frame import Frame
from point_jax.detectors.base import Detector, VideoBoxes
from point_jax.probabilities import compute_softmax
from point_jax.results import Ranking, Scores
from point_jax.video import shots
from point_jax.video.options import VideoOptions
from point_jax.video.refresh import RefreshSchedule
from point_jax.video.shots import Sample

_MAX_PENDING_FRAMES = 512  # bounds the delay of results, and the work that an interruption loses

Item = TypeVar("Item")
RankEach = Callable[[list[Record]], Iterable[Ranking | UserError]]


class ModelOutput(NamedTuple):
    """The model's softmax probabilities for one frame, and any clarity and located faces."""

    probabilities: Scores
    clarity: float | None
    faces: Boxes | None


class CachedFrameResult(NamedTuple):
    """A frame's result from an earlier run, which replaces the detector and the networks."""

    people: Record
    output: ModelOutput
    speaking: Scores


class Observation(NamedTuple):
    """A frame that is ranked.

    Attributes:
        people: Its people, or None if the detector skipped it.
        output: The model's output, or None if the model skipped it.
        cached: Its result from an earlier run, if there is one.
    """

    frame_index: int
    time: float
    shot: int
    shot_start: float
    people: Record | None = None
    output: ModelOutput | None = None
    cached: CachedFrameResult | None = None


class Observer:
    """Observes one video. `rank_each` ranks frames as images, `batch_size` at a time.

    Attributes:
        error: The error that ended the observations, which the caller raises after using them.
    """

    def __init__(
        self,
        video: Path,
        rank_each: RankEach,
        batch_size: int,
        detector: Detector,
        video_boxes: VideoBoxes | None,
        options: VideoOptions,
    ) -> None:
        self.error: UserError | None = None
        self._video, self._detector, self._fps = video, detector, options.fps
        self._rank_each, self._batch_size = rank_each, batch_size
        self._video_boxes = video_boxes
        self._schedule = RefreshSchedule(options.refresh, skips_detection=detector.is_slow)

    def observe_frames(
        self,
        cached_results: Iterable[CachedFrameResult],
        on_sample: Callable[[Sample], None] | None,
    ) -> Iterator[Observation]:
        """Yields each ranked frame, of which the first ones take `cached_results`."""
        self._on_sample = on_sample
        frames = self._defer_error(self._read_frames())
        samples = self._defer_error(shots.sample_frames(frames, self._fps, self._video_boxes))
        for cached, sample in zip(cached_results, samples, strict=False):
            observation = self._begin_observation(sample)._replace(cached=cached)
            if self._schedule.should_detect(sample):
                people = self._get_annotated_people(sample) if self._video_boxes else cached.people
                observation = observation._replace(people=people)
            yield observation._replace(
                output=cached.output if self._should_run_model(observation) else None
            )
        yield from self._defer_error(
            self._run_model(self._defer_error(self._detect_people(samples)))
        )

    def _defer_error(self, items: Iterator[Item]) -> Iterator[Item]:
        """Ends `items` at an error, so that the later stages finish the frames before it."""
        try:
            yield from items
        except UserError as error:
            self.error = error

    def _read_frames(self) -> Iterator[Frame]:
        frame_count = 0
        for frame in decoding.read_frames(self._video):
            frame_count += 1
            if self._video_boxes and frame.follows_loss:
                self._video_boxes.check_frame_loss(frame.index, frame.time)
            yield frame
        if self._video_boxes:
            self._video_boxes.check_length(frame_count)

    def _begin_observation(self, sample: Sample) -> Observation:
        if self._on_sample:
            self._on_sample(sample)
        return Observation(sample.frame.index, sample.frame.time, sample.shot, sample.shot_start)

    def _get_annotated_people(self, sample: Sample) -> Record:
        assert self._video_boxes
        people = self._video_boxes.get_record(sample.frame.index, sample.frame.size)
        return dataclasses.replace(people, name=self._format_frame_name(sample))

    def _detect_people(self, samples: Iterator[Sample]) -> Iterator[Observation]:
        """Yields the observations, whose `people` still have their pixels."""
        if self._video_boxes:
            for sample in samples:
                people = self._get_annotated_people(sample)
                people = dataclasses.replace(people, image=sample.frame.pixels)
                yield self._begin_observation(sample)._replace(people=people)
            return
        skipped: list[Observation] = []

        def iter_inputs() -> Iterator[tuple[Any, Record | UserError]]:
            for sample in samples:
                observation = self._begin_observation(sample)
                if self._schedule.should_detect(sample):
                    pixels, name = sample.frame.pixels, self._format_frame_name(sample)
                    earlier, skipped[:] = skipped[:], []
                    yield (earlier, observation, pixels), Record(pixels, np.zeros((0, 4)), name)
                else:
                    skipped.append(observation)

        detected = apply_stage(self._detector.detect_each, iter_inputs())
        for (earlier, observation, pixels), result in detected:
            yield from earlier
            if isinstance(result, UserError):
                raise result
            yield observation._replace(people=dataclasses.replace(result, image=pixels))
        yield from skipped

    def _run_model(self, observations: Iterator[Observation]) -> Iterator[Observation]:
        """Adds the model's output where it is due, and drops the pixels."""
        pending: list[Observation] = []
        inputs: dict[int, Record] = {}  # by their index in `pending`

        def flush_pending() -> Iterator[Observation]:
            rankings = raise_first_error(self._rank_each(list(inputs.values())) if inputs else ())
            for index, observation in enumerate(pending):
                output = _to_model_output(next(rankings)) if index in inputs else None
                yield observation._replace(output=output)
            pending.clear()
            inputs.clear()

        for observation in observations:
            if people := observation.people:
                # Boxes are rounded as a prediction stores them, so that resuming is exact.
                people = dataclasses.replace(people, boxes=people.boxes.round(3))
                if self._should_run_model(observation):
                    inputs[len(pending)] = people
                people = dataclasses.replace(people, image=b"")
            pending.append(observation._replace(people=people))
            if len(inputs) in (0, self._batch_size) or len(pending) == _MAX_PENDING_FRAMES:
                yield from flush_pending()
        yield from flush_pending()

    def _should_run_model(self, observation: Observation) -> bool:
        has_people = observation.people is not None and len(observation.people.boxes) > 0
        return has_people and self._schedule.should_run_model(observation.time, observation.shot)

    def _format_frame_name(self, sample: Sample) -> str:
        return f"{self._video}, frame {sample.frame.index}"


def _to_model_output(ranking: Ranking) -> ModelOutput:
    faces = None if ranking.faces is None else ranking.faces.round(3)
    return ModelOutput(compute_softmax(ranking.logits.astype(np.float64)), ranking.clarity, faces)
