"""The interface of every method that ranks people."""

import abc
import dataclasses
import functools
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from data_pipelines.boxes import Boxes, BoxKind, get_box_sizes
from data_pipelines.datasets import synthetic
from data_pipelines.errors import UserError
from data_pipelines.formats.box_kinds import detect_image_box_kind, resolve_box_kind
from data_pipelines.records import ImageSource, Record
from data_pipelines.utils import paths
from data_pipelines.utils.streams import apply_stage
from point_jax.detectors import imputation
from point_jax.detectors.annotations import AnnotationDetector
from point_jax.detectors.base import Detector
from point_jax.detectors.factory import DetectorFactory
from point_jax.rankers.inputs import Detections, ParsedInput, RankingInput, parse_input
from point_jax.results import FrameRanking, Ranking
from point_jax.runtime.forking import check_not_forked
from point_jax.runtime.registry import Registry
from point_jax.video.options import VideoOptions

if TYPE_CHECKING:
    from point_jax.video.pipeline import VideoPipeline

__all__ = ["RANKERS", "Ranker", "RankerContext"]

_DEFAULT_FPS, _DEFAULT_MOTION_WEIGHT = 5, 1


@dataclasses.dataclass(frozen=True)
class TrainedOn:
    """Identifies a model's training data without revealing it.

    Attributes:
        annotations: The digest of the annotations.
        photos: A digest of each image that it or its ancestors were trained or validated on.
        reading: The settings with which the annotations were read and split.
    """

    annotations: str = ""
    photos: frozenset[str] = frozenset()
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class RankerContext:
    """A ranker's dependencies and provenance, which are the same for every method.

    Attributes:
        detectors: Provides the detectors for images without boxes.
        trained_on: The digests of the model's training data.
        fingerprint: Equal for copies of one model, and different for any other.
        refresh: The default seconds between runs of the model in a video, or 0 for the class's
            default.
    """

    detectors: DetectorFactory = dataclasses.field(default_factory=DetectorFactory)
    trained_on: TrainedOn = dataclasses.field(default_factory=TrainedOn)
    fingerprint: str = ""
    refresh: float = 0


class Ranker(abc.ABC):
    """Scores each person in an image by importance. `point_jax.load` returns one.

    Attributes:
        box_kind: Whether it expects "face" or "body" boxes. With None, it takes either.
        needs: The optional fields of a `Record` without which it cannot rank.
        uses: The optional fields that it uses where they are given.
        detects: The kinds of detector that it runs even on people whose boxes are given.
        locates_faces: Whether its rankings of bodies have `faces`.
        takes_clips: Whether it ranks neighboring records of one `group` together, as a clip.
        uses_devices: Whether it computes with JAX.
        notes: Its departures from its paper, which are copied into its results.
        trained_on: The digests of its training data.
        fingerprint: Equal for copies of one model, and different for any other.
        refresh: The default seconds between runs of the model in `rank_video`.
        batch_size: The number of frames that `rank_video` collects for one run of the model.
        setting_prefixes: The prefixes of the settings that it reads, besides `data` and `eval`.
    """

    box_kind: BoxKind | None
    needs: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    detects: tuple[BoxKind, ...] = ()
    locates_faces = False
    takes_clips = False
    uses_devices = True
    notes: tuple[str, ...] = ()
    trained_on = TrainedOn()
    fingerprint = ""
    refresh = 0.0
    batch_size = 1
    setting_prefixes: ClassVar[tuple[str, ...]] = ()
    _has_warned, _kind_match_balance = False, 0

    def __init__(self, context: RankerContext | None = None) -> None:
        context = context or RankerContext()
        self.detectors = context.detectors
        self.trained_on = context.trained_on
        self.fingerprint = context.fingerprint
        self.refresh = context.refresh or self.refresh

    @functools.cached_property
    def detectors(self) -> DetectorFactory:
        """The detectors for images without boxes, also in a subclass that skips `__init__`."""
        return DetectorFactory()

    @property
    def is_synthetic(self) -> bool:
        """Whether it was trained on the synthetic scenes, and so cannot rank real images."""
        return self.trained_on.annotations == synthetic.DIGEST

    def rank(
        self,
        image: ImageSource | BinaryIO,
        boxes: ArrayLike | Detections | None = None,
        *,
        person_class: int | str | None = None,
    ) -> Ranking:
        """Ranks the people in one image.

        Args:
            image: A path, a binary file object or its bytes, a PIL image or an RGB uint8 array.
            boxes: Left, top, right and bottom of each person, in pixels of the image as a
                viewer shows it, optionally followed by a confidence and a class id; or an object
                with `xyxy`, such as supervision's `Detections`. Without them, a detector finds
                the people.
            person_class: The id or the name of the class to rank, if `boxes` has several.

        Returns:
            The people's scores and ranks.

        Raises:
            UserError: The image or a box cannot be used.
        """
        (ranking,) = self.rank_many([(image, boxes)], person_class=person_class)
        return ranking

    def rank_many(
        self, records: Iterable[RankingInput], *, person_class: int | str | None = None
    ) -> Iterator[Ranking]:
        """Ranks many images in batches, which is faster than calling `rank` for each.

        Args:
            records: Images, such as paths; `(image, boxes)` pairs, as `rank` takes them; or
                `Record`s. They are read as they are needed.
            person_class: The id or the name of the class to rank, if the boxes have several.

        Returns:
            An iterator over the rankings, in order.

        Raises:
            UserError: An image cannot be used. The rankings before it are yielded first.
        """
        if isinstance(records, str | bytes | os.PathLike | io.IOBase):
            raise UserError("rank_many takes a list of images; call rank for one.")
        if self.uses_devices:
            check_not_forked()

        def rank_records(records: Iterable[Record | UserError]) -> Iterator[Ranking | UserError]:
            detected = imputation.detect_missing_boxes(
                records, self.detectors, self.box_kind, self.scale_needed
            )
            pairs = ((getattr(record, "confidence", None), record) for record in detected)
            for confidence, ranking in apply_stage(self.rank_each, pairs):
                if isinstance(ranking, Ranking) and confidence is not None:
                    ranking = dataclasses.replace(ranking, confidence=np.asarray(confidence))
                yield ranking

        def iter_inputs() -> Iterator[tuple[Any, Record | UserError]]:
            for item in records:
                try:
                    parsed = parse_input(item, person_class, self.detectors.min_confidence)
                    yield parsed, parsed.record
                except UserError as error:  # raised in order, after the earlier rankings
                    yield None, error

        return (self._attach_input(*pair) for pair in apply_stage(rank_records, iter_inputs()))

    def _attach_input(self, parsed: ParsedInput, ranking: Ranking | UserError) -> Ranking:
        if isinstance(ranking, UserError):
            raise ranking
        record = parsed.record
        if record.boxes is not None and self.box_kind and not self._has_warned:
            self._check_box_kind(ranking)
        return dataclasses.replace(
            ranking,
            image=record.image,
            box_kind=self.box_kind,
            indices=parsed.indices,
            _as_stored=record.as_stored,
        )

    def _check_box_kind(self, ranking: Ranking) -> None:
        kind = detect_image_box_kind(get_box_sizes(ranking.boxes), ranking.size)
        if kind is None or self.is_synthetic:
            return
        # A few images of any dataset look like the other kind, so mismatches must be the majority.
        self._kind_match_balance += 1 if kind == self.box_kind else -1
        if kind != self.box_kind and self._kind_match_balance <= 0:
            self._has_warned = True
            warnings.warn(
                f"The model was trained on {self.box_kind} boxes, and the given ones look like "
                f"{kind} boxes. If they are, its scores mean little; load a model of that kind.",
                stacklevel=4,
            )

    def rank_video(
        self,
        video: str | os.PathLike[str],
        boxes: str | os.PathLike[str] | None = None,
        fps: float = _DEFAULT_FPS,
        refresh: float | None = None,
        motion: float = _DEFAULT_MOTION_WEIGHT,
        speaker_weights: str | os.PathLike[str] | None = None,
    ) -> Iterator[FrameRanking]:
        """Ranks the people of a video as it is decoded, by speech, motion and the model's scores.

        Args:
            video: The video's path.
            boxes: A CSV with a `frame` column, or a file in MOT's format. Without it, a detector
                finds the people.
            fps: The number of frames ranked per second.
            refresh: The seconds between runs of the model. The default is 2 for
                a shipped model, and 0, which means every ranked frame, for any other.
            motion: The weight of motion. With 0, only the model counts, and audio is not used.
            speaker_weights: A local copy of LR-ASD's weights, for a machine without a network.

        Returns:
            An iterator over the rankings of those frames.

        Raises:
            UserError: The video is corrupt. The rankings before the error are yielded first.
        """
        path = paths.parse_path(video)
        options = self.resolve_video_options(fps, refresh, motion, speaker_weights)
        if boxes is None:
            detector = self.detectors.get_detector_for_ranker(self.box_kind)
        else:
            detector = AnnotationDetector(
                paths.parse_path(boxes),
                (),
                {path: path.name},
                [path],
                self.detectors.min_confidence,
            )
        pipeline = self.create_video_pipeline(path, detector, options)
        return (ranking for _, ranking in pipeline.rank_frames())

    def resolve_video_options(
        self,
        fps: float | None,
        refresh: float | None,
        motion: float | None,
        speaker_weights: str | os.PathLike[str] | None,
    ) -> VideoOptions:
        """Validates the arguments of `rank_video`, and substitutes the default for any None."""
        return VideoOptions(
            _DEFAULT_FPS if fps is None else fps,
            self.refresh if refresh is None else refresh,
            _DEFAULT_MOTION_WEIGHT if motion is None else motion,
            paths.parse_path(speaker_weights) if speaker_weights else None,
        )

    def create_video_pipeline(
        self, video: Path, detector: Detector, options: VideoOptions
    ) -> "VideoPipeline":
        """Returns the pipeline that ranks `video`, with boxes from `detector`."""
        from point_jax.video.pipeline import VideoPipeline  # late, as images do not need PyAV

        box_kind = resolve_box_kind([detector.finds, self.box_kind], detector.box_sizes)
        has_faces = box_kind == "face" or self.locates_faces
        return VideoPipeline(
            video, self.rank_each, self.batch_size, detector, box_kind, has_faces, options
        )

    @abc.abstractmethod
    def rank_each(self, records: Iterable[Record | UserError]) -> Iterator[Ranking | UserError]:
        """Ranks many images, and continues after an invalid one. A new ranker implements this.

        Args:
            records: The images with their boxes. An error among them is passed through.

        Returns:
            An iterator over each image's ranking or, if it failed, its error.
        """

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: dict[str, Any], box_kind: BoxKind
    ) -> Self:
        """Constructs a trained ranker from the content of its model directory.

        Args:
            settings: The `settings` of model.json, plus the `RankerContext` under "context".
            arrays: The arrays of model.safetensors, nested by their names.
            box_kind: The kind of box that it was trained on.
        """
        raise TypeError(f"{cls.__name__} is not a trained method")

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        """Returns the resolution that the ranker needs, as `Transform.scale_needed` does."""
        return 1


RANKERS: Registry[Ranker] = Registry("point_jax.rankers")
