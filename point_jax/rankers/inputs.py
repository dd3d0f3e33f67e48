"""Converts what `rank` takes, such as file objects and other libraries' detections, to records."""

import dataclasses
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike
from PIL import Image

from data_pipelines.errors import UserError
from data_pipelines.records import ImageSource, Record

_COLUMNS_HINT = "the columns are left, top, right, bottom, confidence and class id"


class Detections(Protocol):
    """Boxes with optional `confidence` and `class_id`, or `conf` and `cls` as in Ultralytics."""

    @property
    def xyxy(self) -> Any: ...


RankingInput = (
    Record | ImageSource | BinaryIO | tuple[ImageSource | BinaryIO, ArrayLike | Detections | None]
)


class ParsedInput(NamedTuple):
    """A record, and the rows of the given detections that it retains, unless they are boxes."""

    record: Record
    indices: Int[np.ndarray, " people"] | None = None


class _Columns(NamedTuple):
    boxes: Any
    confidence: np.ndarray | None = None
    class_ids: np.ndarray | None = None
    class_names: np.ndarray | None = None


def parse_input(
    item: RankingInput, person_class: int | str | None, min_confidence: float | None
) -> ParsedInput:
    """Returns the record of `item`, with only the people of `person_class` and `min_confidence`."""
    if isinstance(item, Record):
        record = item
    else:
        fields: Any = item if isinstance(item, tuple | list) else (item, None)
        if len(fields) < 2:
            raise UserError("rank_many takes images, (image, boxes) pairs or Records.")
        record = Record(*fields)
    if hasattr(record.image, "read") and not isinstance(record.image, Image.Image):
        record = dataclasses.replace(record, image=_read_file_object(record.image))
    columns = _split_columns(record.boxes, record.display_name)
    if person_class is not None and columns.class_ids is None and np.size(columns.boxes):
        raise UserError(f"person_class is {person_class!r}, but the boxes have no classes.")
    is_filtered = min_confidence is not None and record.confidence is not None
    if columns.boxes is record.boxes and not is_filtered:
        return ParsedInput(record)
    confidence = record.confidence if columns.confidence is None else columns.confidence
    record = dataclasses.replace(record, boxes=columns.boxes, confidence=confidence)
    keep_mask = _select_class(columns, person_class, record.display_name)
    if min_confidence is not None:
        keep_mask &= ~(record.get_numeric_field("confidence") < min_confidence)
    return ParsedInput(record.select_people(keep_mask), np.flatnonzero(keep_mask))


def _read_file_object(file: Any) -> bytes:
    hint = 'give a file that is open in mode "rb", and positioned at its start'
    try:
        content = file.read()
    except (OSError, ValueError) as error:  # ValueError: it is closed, or decodes text
        raise UserError(f"The file object cannot be read ({error}); {hint}.") from None
    if not (content and isinstance(content, bytes)):
        raise UserError(f"The file object's read() returned no bytes; {hint}.")
    return content


def _split_columns(detections: Any, image_name: str) -> _Columns:
    """Returns the columns of `detections`. Anything else is left for `validate_boxes`."""
    if hasattr(detections, "xyxy"):

        def read_attribute(*names: str) -> Any:
            values = (getattr(detections, name, None) for name in names)
            return next((_to_numpy(value) for value in values if value is not None), None)

        data = getattr(detections, "data", None)
        names = data.get("class_name") if isinstance(data, dict) else None
        columns = _Columns(
            read_attribute("xyxy"),
            read_attribute("confidence", "conf"),
            read_attribute("class_id", "cls"),
            None if names is None else np.asarray(names),
        )
    else:
        try:
            table = _to_numpy(detections)
        except (TypeError, ValueError):
            return _Columns(detections)
        if table.ndim != 2 or table.shape[1] not in (5, 6):
            return _Columns(detections)
        columns = _Columns(table[:, :4], *table[:, 4:].T)
    if columns.confidence is not None and (np.abs(columns.confidence - 0.5) > 0.5).any():
        raise UserError(f"{image_name}: a confidence is not from 0 to 1; {_COLUMNS_HINT}.")
    if columns.class_ids is not None and (columns.class_ids != columns.class_ids.round()).any():
        raise UserError(f"{image_name}: a class id is not an integer; {_COLUMNS_HINT}.")
    return columns


def _to_numpy(array: Any) -> np.ndarray:
    """Also converts a PyTorch tensor, which may be on a GPU or have a gradient."""
    return np.asarray(array.detach().cpu().double() if hasattr(array, "detach") else array, float)


def _select_class(columns: _Columns, person_class: int | str | None, image_name: str) -> np.ndarray:
    """Returns which rows are people. Raises `UserError` if that is ambiguous."""
    ids, names = columns.class_ids, columns.class_names
    if isinstance(person_class, str):
        if names is None and len(columns.boxes):
            raise UserError(
                f"person_class is {person_class!r}, but the boxes have no class names; give the "
                "class id, as an integer."
            )
        return np.array([name == person_class for name in (() if names is None else names)], bool)
    if ids is None:
        return np.ones(len(columns.boxes), bool)
    if person_class is not None:
        return ids == person_class
    if len(set(ids.tolist())) > 1:
        classes = np.unique(ids.astype(int) if names is None else names).tolist()
        raise UserError(
            f"{image_name}: the boxes have the classes {classes}. Name the one of people with "
            "person_class, such as person_class=0 for most detectors."
        )
    return np.ones(len(ids), bool)
