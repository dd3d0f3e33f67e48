"""Matches two sets of boxes of the same people one to one, including faces to bodies."""

import numpy as np
from jaxtyping import Float, Int

from data_pipelines.boxes import (
    Boxes,
    compute_intersection_areas,
    compute_iou,
    get_box_centers,
    get_box_sizes,
)

Affinity = Float[np.ndarray, "people others"]

MIN_IOU = 0.5
LOOSE_MIN_IOU = 0.2  # a box around the whole head is far larger than a face detector's

_MIN_CONTAINMENT = 0.7  # the fraction of a face that must lie in its body's box
# In face sizes: how far the body's box extends above the face, and how wide that box is.
_TYPICAL_TOP_OFFSET, _MAX_TOP_OFFSET = 0.25, 3
_TYPICAL_WIDTH_RATIO, _MAX_WIDTH_RATIO = 3.5, 14


def solve_assignment(
    affinity: Affinity,
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Returns the rows and columns of the optimal assignment, without pairs of affinity 0."""
    import scipy.optimize  # late, as it is slow to import

    rows, columns = scipy.optimize.linear_sum_assignment(affinity, maximize=True)
    is_pair = affinity[rows, columns] > 0
    return rows[is_pair], columns[is_pair]


def compute_iou_affinity(boxes: Boxes, others: Boxes, min_iou: float = MIN_IOU) -> Affinity:
    """Returns the intersection over union, where it is at least `min_iou`."""
    iou = compute_iou(boxes, others)
    return np.where(iou >= min_iou, iou, 0)


def compute_face_body_affinity(faces: Boxes, bodies: Boxes) -> Affinity:
    """Scores each face against each body by containment, position and relative size."""
    face_size, body_size = get_box_sizes(faces)[:, None], get_box_sizes(bodies)[None]
    with np.errstate(divide="ignore", invalid="ignore"):  # a box without area matches nothing
        containment = compute_intersection_areas(faces, bodies) / face_size.prod(axis=-1)
        top_offset = (faces[:, None, 1] - bodies[None, :, 1]) / face_size[..., 1]
        face_x, body_x = get_box_centers(faces)[:, None, 0], get_box_centers(bodies)[None, :, 0]
        x_offset = (face_x - body_x) / body_size[..., 0]
        width_ratio = body_size[..., 0] / face_size[..., 0]
        cost = (
            np.abs(top_offset - _TYPICAL_TOP_OFFSET)
            + 3 * np.abs(x_offset)
            + np.abs(np.log(width_ratio / _TYPICAL_WIDTH_RATIO))
        )
    is_plausible = (
        (containment >= _MIN_CONTAINMENT)
        & (top_offset <= _MAX_TOP_OFFSET)
        & (width_ratio <= _MAX_WIDTH_RATIO)
    )
    return np.where(is_plausible, np.exp(-cost), 0)


def compute_affinity(
    boxes: Boxes, kind: str, others: Boxes, other_kind: str, min_iou: float = MIN_IOU
) -> Affinity:
    """Returns the affinity that suits these kinds of box, each "face" or "body"."""
    if kind == other_kind:
        return compute_iou_affinity(boxes, others, min_iou)
    if kind == "face":
        return compute_face_body_affinity(boxes, others)
    return compute_face_body_affinity(others, boxes).T
