"""The interface of every source of people's boxes."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np
from jaxtyping import Float

from data_pipelines import images
from data_pipelines.boxes import MAX_PEOPLE, Boxes, BoxKind, clip_boxes, compute_iou, get_box_sizes
from data_pipelines.errors import MissingFieldError, PhotoError, UserError
from data_pipelines.records import Record
from data_pipelines.utils.prefetch import map_in_threads
from point_jax.runtime.registry import Registry

__all__ = ["DETECTORS", "Detector"]

_TINY_BOX = np.array([[0.0, 0, 1, 1]])  # the box that needs the highest resolution


class VideoBoxes(Protocol):
    """The precomputed boxes of one video. A frame index is `in` it if the frame may be ranked.

    Attributes:
        has_ids: Whether every box has a track id, so that no tracker is needed.
    """

    has_ids: bool

    def __contains__(self, frame: object) -> bool: ...

    def compute_digest(self) -> str:
        """Returns a digest that changes whenever a box does."""

    def get_record(self, frame: int, size: tuple[int, int]) -> Record:
        """Returns the people of the frame at index `frame`, whose dimensions are `size`."""

    def check_frame_loss(self, frame: int, time: float) -> None:
        """Raises `PhotoError` if there are boxes at or after `frame`, which follows lost frames."""

    def check_length(self, frame_count: int) -> None:
        """Raises `PhotoError` if there are boxes past the end of the video."""


class Detector(abc.ABC):
    """Finds the people in an image. A subclass defines `finds` and `__call__`.

    Attributes:
        finds: The kind of its boxes, "face" or "body". For boxes from a file it may be None, which
            means ambiguous.
        origin: Identifies the detector and its settings, so that the results of two are never
            mixed.
        default_min_confidence: The default confidence threshold.
        most_overlap: The intersection over union above which non-maximum suppression drops a box.
        truncates: Whether it retains the `MAX_PEOPLE` most confident boxes, instead of raising an
            error.
        box_sizes: A sample of its boxes' widths and heights, from which to guess an ambiguous kind.
        is_slow: Whether a video's boxes are propagated between its runs, instead of detected in
            every ranked frame.
    """

    finds: BoxKind | None
    origin: str | Path
    default_min_confidence: ClassVar[float] = 0.5
    most_overlap: ClassVar[float] = 0.5
    truncates = False
    is_slow = False
    box_sizes: Sequence[Sequence[float]] = ()

    def __init__(self, weights: str | None = None, min_confidence: float | None = None) -> None:
        """Takes a local copy of the weights and a threshold, or None for the defaults."""
        self.min_confidence = (
            self.default_min_confidence if min_confidence is None else min_confidence
        )
        self.origin = (
            f"{weights or type(self).__name__}, from a confidence of {self.min_confidence:g}"
        )

    @abc.abstractmethod
    def __call__(self, record: Record) -> Record:
        """Finds the people in one image. It is called from several threads at once.

        Args:
            record: The image, without boxes.

        Returns:
            The record with each person's box and, where it is known, their `confidence`.
        """

    def detect_each(
        self, records: Iterable[Record | UserError], scale_needed: images.ScaleNeeded | None = None
    ) -> Iterator[Record | UserError]:
        """Finds the people in many images, lazily and in order.

        Args:
            records: The images. Their people are ignored, and an error is passed through.
            scale_needed: The ranker's `scale_needed`, so that one decoding serves both.

        Returns:
            An iterator over the records with their decoded images, or each one's error.
        """
        return map_in_threads(
            lambda record: self(self.decode_record(record, scale_needed)), records
        )

    def scale_needed(self, width: int, height: int) -> float:
        """Returns the factor by which the detector scales an image of this size."""
        return 1

    def decode_record(
        self, record: Record, scale_needed: images.ScaleNeeded | None = None
    ) -> Record:
        """Returns `record` without people, decoded for this detector and for the ranker."""

        def get_scale(_: Boxes, width: int, height: int) -> float:
            ranker_scale = scale_needed(_TINY_BOX, width, height) if scale_needed else 0
            # Half of the detector's scale is requested, as its input needs no antialiasing.
            return max(self.scale_needed(width, height) / 2, ranker_scale)

        empty_record = Record(
            record.image, np.zeros((0, 4)), record.name, as_stored=record.as_stored
        )
        return images.attach_decoded_image(empty_record, get_scale)

    def attach_detections(
        self,
        record: Record,
        boxes: Boxes,
        confidence: Float[np.ndarray, " people"],
        yaw: Float[np.ndarray, " people"] | None = None,
    ) -> Record:
        """Returns `record` with the detections, after thresholding and non-maximum suppression."""
        boxes = clip_boxes(boxes.astype(np.float64), *images.size_of(record))
        is_usable = (confidence >= self.min_confidence) & (get_box_sizes(boxes).min(axis=1) >= 2)
        order = np.argsort(-confidence, kind="stable")
        order = order[is_usable[order]][: 2 * MAX_PEOPLE]
        candidates = boxes[order]
        suppressed = set()
        rows, columns = (compute_iou(candidates, candidates) > self.most_overlap).nonzero()
        for index, other in zip(rows.tolist(), columns.tolist(), strict=True):
            if index < other and index not in suppressed:
                suppressed.add(other)
        order = np.delete(order, list(suppressed)) if suppressed else order
        if len(order) > MAX_PEOPLE and not self.truncates:
            raise PhotoError(
                f"{record.display_name} has more than {MAX_PEOPLE} people, the limit; crop it, or "
                "raise --min_confidence."
            )
        order = order[:MAX_PEOPLE]
        yaw = None if yaw is None else yaw[order]
        return dataclasses.replace(
            record, boxes=boxes[order], confidence=confidence[order], yaw=yaw
        )

    def get_video_boxes(self, video: Path) -> VideoBoxes | None:
        """Returns the precomputed boxes of `video`, or None if they must be detected."""
        return None

    def get_known_record(self, image_path: Path, size: tuple[int, int]) -> Record | None:
        """Returns the record that a call would, if that is known without reading the image."""
        return None


class UnavailableDetectorError(MissingFieldError):
    """A detector's weights could not be downloaded."""


DETECTORS: Registry[Detector] = Registry("point_jax.detectors")
