"""Bounding boxes of people, as left, top, right and bottom in pixels."""

from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from data_pipelines.errors import UserError

MAX_PEOPLE = 1000

BoxKind = Literal["face", "body"]
Boxes = Float[np.ndarray, "people 4"]
Mask = Bool[np.ndarray, " people"]


def get_array_namespace(array: np.ndarray) -> Any:
    """Returns NumPy, or `jax.numpy` for a traced array, so that exports can share host code."""
    return array.__array_namespace__()


def get_box_centers(boxes: Boxes) -> Float[np.ndarray, "people 2"]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def get_box_sizes(boxes: Boxes) -> Float[np.ndarray, "people 2"]:
    return boxes[:, 2:] - boxes[:, :2]


def scale_boxes(boxes: Boxes, factor: float) -> Boxes:
    """Scales each box by `factor` about its center."""
    centers = get_array_namespace(boxes).tile(get_box_centers(boxes), 2)
    return centers + (boxes - centers) * factor


def rescale_boxes(boxes: Boxes, source_size: Any, target_size: Any) -> Boxes:
    """Maps boxes from an image of `source_size` to one of `target_size`, each (width, height)."""
    xp = get_array_namespace(boxes)
    return boxes * xp.tile(xp.asarray(target_size) / xp.asarray(source_size), 2)


def normalize_boxes(boxes: Boxes, size: tuple[int, int]) -> Boxes:
    """Returns the boxes as fractions of an image of `size`."""
    return boxes / np.tile(size, 2)


def convert_from_box_fractions(fractions: Boxes, boxes: Boxes) -> Boxes:
    """Returns the boxes whose corners are `fractions` of the way across each of `boxes`."""
    xp, corners, sizes = get_array_namespace(boxes), boxes[:, :2], get_box_sizes(boxes)
    return xp.concatenate([corners] * 2, axis=1) + fractions * xp.concatenate([sizes] * 2, axis=1)


def compute_intersection_areas(
    boxes: Boxes, others: np.ndarray
) -> Float[np.ndarray, "people others"]:
    """Returns the area of the intersection of each box with each of the others."""
    starts = np.maximum(boxes[:, None, :2], others[None, :, :2])
    ends = np.minimum(boxes[:, None, 2:], others[None, :, 2:])
    return np.maximum(ends - starts, 0).prod(axis=-1)


def compute_iou(boxes: Boxes, others: np.ndarray) -> Float[np.ndarray, "people others"]:
    """Returns the intersection over union of each box with each of the others."""
    intersections = compute_intersection_areas(boxes, others)
    return intersections / (
        np.add.outer(get_box_sizes(boxes).prod(1), get_box_sizes(others).prod(1)) - intersections
    )


def clip_boxes(boxes: Boxes, width: int, height: int) -> Boxes:
    xp = get_array_namespace(boxes)
    return xp.minimum(xp.maximum(boxes, 0), xp.asarray([width, height, width, height]))


def has_area(boxes: Boxes) -> Bool[np.ndarray, " people"]:
    """Returns whether each box has a positive width and height. A box with a NaN does not."""
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def validate_boxes(values: ArrayLike, image_name: str) -> Boxes:
    """Converts `values` to an array of boxes. Raises `UserError` unless they are pixel corners."""
    hint = "give a row of left, top, right, bottom, in pixels, for each person"
    try:
        boxes = np.array(values, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"{image_name}: the boxes are not a table of numbers; {hint}.") from None
    if boxes.shape == (0,):
        boxes = boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise UserError(f"{image_name}: the boxes have shape {boxes.shape}; {hint}.")
    if len(boxes) > MAX_PEOPLE:
        raise UserError(f"{image_name} has {len(boxes)} people; the limit is {MAX_PEOPLE}.")
    is_valid = np.isfinite(boxes).all(axis=1) & has_area(boxes)
    if not is_valid.all():
        row = is_valid.argmin()
        raise UserError(
            f"{image_name}: box {row}, {boxes[row].tolist()}, is empty or not finite; {hint}."
        )
    # Normalized coordinates can slightly exceed 1, and pixel boxes never all fit in two pixels.
    if boxes.size and boxes.max() < 2:
        raise UserError(f"{image_name}: the boxes look like fractions of the image; {hint}.")
    return boxes
