"""Measures each person's motion between two frames, after compensating for translation."""

import cv2
import numpy as np
from jaxtyping import Float

from data_pipelines.boxes import Boxes, BoxKind, scale_boxes
from data_pipelines.images.resize import BilinearCropper
from data_pipelines.records import Pixels
from point_jax.cropping.subjects import estimate_face_boxes

_PATCH_SIZE, _SEARCH_RADIUS = 32, 4  # in pixels of a face's patch
_UPPER, _EYES, _MOUTH = np.s_[:20], np.s_[4:17, 4:28], np.s_[19:, 6:26]
_MAX_MOTION = 20  # limits the effect of an object that passes in front of a face
_HEAD_SCALE = 2  # in sizes of a body's estimated face


def measure_motion(
    current: Pixels, previous: Pixels, boxes: Boxes, box_kind: BoxKind
) -> Float[np.ndarray, " people"]:
    """Returns the mean change, in gray levels, around each face's mouth or each body's head."""
    regions = boxes
    if box_kind != "face":
        regions = scale_boxes(estimate_face_boxes(boxes, "body"), _HEAD_SCALE)
    search_regions = scale_boxes(regions, 1 + 2 * _SEARCH_RADIUS / _PATCH_SIZE)
    current_cropper, previous_cropper = BilinearCropper(current), BilinearCropper(previous)
    motions = []
    for region in search_regions:
        # Both frames are cropped identically, so that a motionless person measures exactly zero.
        patch, search_patch = (
            _to_grayscale(crop(region, _PATCH_SIZE + 2 * _SEARCH_RADIUS))
            for crop in (current_cropper, previous_cropper)
        )
        difference = _compute_aligned_difference(
            patch[_SEARCH_RADIUS:-_SEARCH_RADIUS, _SEARCH_RADIUS:-_SEARCH_RADIUS], search_patch
        )
        if box_kind == "face":  # a change around the eyes too indicates a head turn, or noise
            motions.append(max(difference[_MOUTH].mean() - difference[_EYES].mean() / 2, 0))
        else:
            motions.append(difference.mean())
    return np.minimum(motions, _MAX_MOTION, dtype=np.float64)


def _to_grayscale(patch: Pixels) -> Float[np.ndarray, "side side"]:
    return cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY).astype(np.float32)


def _compute_aligned_difference(
    patch: np.ndarray, search_patch: np.ndarray
) -> Float[np.ndarray, "side side"]:
    """Aligns the upper part of `patch` within `search_patch`, and returns their difference."""
    upper = patch[_UPPER]
    squared_errors = cv2.matchTemplate(
        search_patch[: len(upper) + 2 * _SEARCH_RADIUS], upper, cv2.TM_SQDIFF
    )
    top, left = np.unravel_index(squared_errors.argmin(), squared_errors.shape)
    return np.abs(patch - search_patch[top : top + _PATCH_SIZE, left : left + _PATCH_SIZE])
