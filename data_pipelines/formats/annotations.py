"""The output of every reader: images with their people, not yet validated against the files."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_pipelines import images
from data_pipelines.boxes import (
    MAX_PEOPLE,
    Boxes,
    BoxKind,
    clip_boxes,
    compute_iou,
    get_box_sizes,
    has_area,
)
from data_pipelines.errors import PhotoError
from data_pipelines.records import Record

NORMALIZED_SIZE = (1.0, 1.0)  # the `Entry.size` of boxes in fractions of the image
SAME_BOX_IOU = 0.9
CROWD_KEYS = ("iscrowd", "is_crowd")
# Keys of `Annotations.excluded_counts`.
CROWD_BOXES = "boxes marked iscrowd"
CONFLICTING_BOXES = "boxes that repeat an important person's as not important"
_ASPECT_TOLERANCE = 0.01  # beyond what rounding to integer pixels explains


class Person(NamedTuple):
    """One annotated person. `location` is their position in the file, such as "row 7".

    A video's options digest covers the fields by position, so their order must not change.
    """

    location: str
    left_top_width_height: Sequence[float]
    important: bool = False
    id: str | None = None
    yaw: float = np.nan
    confidence: float = np.nan
    is_crowd: bool = False


@dataclasses.dataclass
class Entry:
    """One image as `file` annotates it.

    Attributes:
        size: The width and height that the boxes refer to, if the file states them. In the papers'
            layouts, one of them may be NaN.
        is_size_before_rotation: Whether the labelling tool states the size before EXIF rotation,
            although its boxes refer to the rotated image.
        frame: If `path` is a video, the index of this frame, from 0.
        error_message: Why the annotations are invalid. It is raised only when the record is
            requested.
    """

    file: Path
    path: Path
    name: str
    people: list[Person] = dataclasses.field(default_factory=list)
    size: tuple[float, float] | None = None
    split: str = ""
    event: str = ""
    group: str = ""
    as_stored: bool = False
    is_size_before_rotation: bool = False
    frame: int | None = None
    error_message: str = ""

    def record_error(self, location: str, cause: object) -> None:
        """Records the error at `location` in the file, unless an error is already recorded."""
        self.error_message = self.error_message or f"{self.file}, {location}: {cause}."

    def merge_duplicates(self) -> int:
        """Merges people whose boxes are identical, and returns the number of boxes removed."""
        unique: dict[object, Person] = {}
        for index, person in enumerate(self.people):
            box = tuple(person.left_top_width_height)
            key = box if box[2] > 0 and box[3] > 0 else index  # an invalid box is reported later
            unique[key] = _merge_people(unique[key], person) if key in unique else person
        dropped_count = len(self.people) - len(unique)
        self.people = list(unique.values())
        return dropped_count

    def merge_conflicts(self) -> int:
        """Merges each unimportant box into a near-identical important one, and returns how many.

        Tools that have no flag for importance make users draw the person again, in another class.
        """
        is_important = np.array([person.important for person in self.people], bool)
        if not is_important.any() or len(self.people) > 2 * MAX_PEOPLE:
            return 0
        boxes, targets = _to_corners(self.people), np.flatnonzero(is_important)
        with np.errstate(all="ignore"):  # an invalid box is reported later
            ious = np.nan_to_num(compute_iou(boxes, boxes[targets]))
        is_duplicate = ~is_important & (ious.max(axis=1) > SAME_BOX_IOU)
        for index in np.flatnonzero(is_duplicate):
            target = targets[ious[index].argmax()]
            self.people[target] = _merge_people(self.people[target], self.people[index])
        self.people = list(itertools.compress(self.people, ~is_duplicate))
        return int(is_duplicate.sum())

    def to_raw_record(self) -> Record:
        """Returns the record with the boxes as they are in the file, neither scaled nor clipped."""
        if self.error_message:
            raise PhotoError(self.error_message)
        count = len(self.people)
        if count > MAX_PEOPLE:
            raise PhotoError(
                f"{self.file}: {self.name} has {count} people; the limit is {MAX_PEOPLE}."
            )
        return Record(
            image=self.path,
            boxes=_to_corners(self.people),
            name=self.name,
            labels=np.array([person.important for person in self.people], bool),
            event=self.event,
            group=self.group,
            as_stored=self.as_stored,
            yaw=np.array([person.yaw for person in self.people]),
            confidence=np.array([person.confidence for person in self.people]),
            ids=[person.id for person in self.people],
        )

    def to_record(
        self, size: tuple[int, int], *, skip_empty: bool = False, skip_outside: bool = False
    ) -> Record:
        """Returns the record, with its boxes validated, scaled and clipped to `size`.

        Users cannot fix the papers' datasets (`as_stored`), so their invalid boxes are dropped.
        """
        record = self.to_raw_record()
        with np.errstate(over="ignore"):
            scaled = record.boxes * np.tile(self._compute_scale(size, record.boxes), 2)
        boxes = clip_boxes(scaled, *size)
        keep_mask = has_area(boxes)
        if not self.as_stored:
            self._reject_boxes(~np.isfinite(scaled).all(axis=1), "is not four finite numbers")
            is_empty = (get_box_sizes(scaled) == 0).any(axis=1)
            is_degenerate = ~has_area(scaled) & ~(is_empty & skip_empty)
            self._reject_boxes(is_degenerate, "has no area; fix or remove it")
            if self.size != NORMALIZED_SIZE and np.max(record.boxes[~is_empty], initial=0) < 2:
                self._reject_boxes(~is_empty, "looks like fractions of the image; give pixels")
            cause = f"lies outside the {size[0]}×{size[1]} image"
            is_skipped = is_empty | skip_outside
            self._reject_boxes(
                ~keep_mask & ~is_skipped, f"{cause}; give boxes as a viewer shows the image"
            )
        return dataclasses.replace(record, boxes=boxes).select_people(keep_mask)

    def _reject_boxes(self, is_invalid: np.ndarray, cause: str) -> None:
        if is_invalid.any():
            person = self.people[is_invalid.argmax()]
            box = ", ".join(f"{number:g}" for number in person.left_top_width_height)
            raise PhotoError(
                f"{self.file}, {person.location}: the box {box} of {self.name} {cause}."
            )

    def _compute_scale(self, size: tuple[int, int], boxes: Boxes) -> np.ndarray:
        """Returns the scale along x and y. Only the papers' datasets may change aspect ratio."""
        if self.size is None:
            return np.ones(2)
        scale = np.divide(size, self.size)
        if self.as_stored:
            return np.where(np.isnan(scale), scale[::-1], scale)
        if self.size == NORMALIZED_SIZE or _has_same_aspect(self.size, size) or not self.people:
            return scale
        rotated_size = self.size[::-1]
        if not _has_same_aspect(rotated_size, size):
            cause = "It was cropped or stretched since; restore the image, or annotate it again."
        elif self._has_rotated_boxes(self.size, boxes):
            return np.divide(size, rotated_size)
        else:
            cause = (
                "It was labelled without its EXIF rotation, or rotated since; "
                "export it and its boxes with the rotation applied."
            )
        raise PhotoError(
            f"{self.file}: {self.name} is annotated as {self.size[0]:g}×{self.size[1]:g}, "
            f"but a viewer shows it as {size[0]}×{size[1]}. {cause}"
        )

    def _has_rotated_boxes(self, size: tuple[float, float], boxes: Boxes) -> bool:
        """Returns whether `size` is from before EXIF rotation, while `boxes` are from after it."""
        extent = boxes[:, 2:].max(axis=0) / (1 + _ASPECT_TOLERANCE)
        fits_rotated, fits_stored = (extent <= size[::-1]).all(), (extent <= size).all()
        is_rotated = (
            self.is_size_before_rotation if fits_rotated == fits_stored else bool(fits_rotated)
        )
        stored = Record(self.path, boxes, self.name, as_stored=True)
        return is_rotated and self.path.is_file() and _has_same_aspect(size, images.size_of(stored))


@dataclasses.dataclass
class Annotations:
    """All annotated images of `source`.

    Attributes:
        box_kind: The kind of the boxes, if the format specifies it.
        lists_every_image: Whether the format also lists images without people. If not, an unlisted
            image is assumed to have none.
        has_classes: Whether the boxes have classes to select from.
        has_every_frame: Whether an unlisted video frame has no people. If not, such a frame is not
            ranked.
        has_important_column: Whether it is a table that marks the important people.
        is_reviewed: Whether it is a download from the review page.
        excluded_counts: The counts of excluded boxes and images, by description.
    """

    source: Path
    entries: list[Entry]
    box_kind: BoxKind | None = None
    lists_every_image: bool = True
    has_classes: bool = True
    has_every_frame: bool = False
    has_important_column: bool = False
    is_reviewed: bool = False
    excluded_counts: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )


def is_marked_crowd(fields: Mapping[str, object]) -> bool:
    """Returns whether a box's `fields` mark it as a crowd instead of one person."""
    values = (str(fields.get(key, "")) for key in CROWD_KEYS)
    return any(re.fullmatch(r"1([.,]0+)?|true|yes", value, re.IGNORECASE) for value in values)


def _to_corners(people: Sequence[Person]) -> Boxes:
    rects = np.array([person.left_top_width_height for person in people], float).reshape(-1, 4)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.hstack([rects[:, :2], rects[:, :2] + rects[:, 2:]])


def _merge_people(first: Person, second: Person) -> Person:
    return first._replace(
        important=first.important or second.important,
        id=second.id if first.id is None else first.id,
        yaw=second.yaw if math.isnan(first.yaw) else first.yaw,
        confidence=float(np.fmax(first.confidence, second.confidence)),
    )


def _has_same_aspect(size: Sequence[float], other_size: Sequence[float]) -> bool:
    """Returns whether two sizes have the same aspect ratio, up to rounding to integer pixels."""
    rounding = (1 / np.minimum(size, other_size)).sum()
    difference = abs(math.log(size[0] / size[1]) - math.log(other_size[0] / other_size[1]))
    return bool(difference <= max(rounding, _ASPECT_TOLERANCE))
