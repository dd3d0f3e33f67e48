"""Computes geometric measures of each person, for PersonRank's spatial cue and for VIP."""

import cv2
import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import cdist

from data_pipelines.boxes import (
    Boxes,
    compute_intersection_areas,
    get_box_centers,
    get_box_sizes,
    normalize_boxes,
)
from data_pipelines.images import LoadedImage
from data_pipelines.images.resize import BilinearCropper

Measure = Float[np.ndarray, " people"]

_SHARPNESS_SIZE = 32
_DENSITY_RADIUS = 0.1  # as a fraction of the image's sides


def get_required_scale(boxes: Boxes, width: int, height: int) -> float:
    """Returns the scale at which the smallest box has enough pixels to measure its sharpness."""
    return _SHARPNESS_SIZE / np.min(get_box_sizes(boxes), initial=min(width, height))


def compute_measures(loaded: LoadedImage, crop: BilinearCropper) -> dict[str, Measure]:
    """Returns each person's measures, by name. The image must have at least one person.

    No measure depends on the image's resolution.
    """
    boxes = normalize_boxes(loaded.full_boxes, loaded.size)
    centers, areas = get_box_centers(boxes), get_box_sizes(boxes).prod(axis=1)
    width, height = get_box_sizes(loaded.full_boxes).T
    sharpness = np.array([_compute_sharpness(crop(box, _SHARPNESS_SIZE)) for box in loaded.boxes])
    closeness = np.exp(-cdist(centers, centers, "sqeuclidean") / (2 * _DENSITY_RADIUS**2))
    covered = compute_intersection_areas(boxes, boxes).sum(axis=1) / areas - 1
    return {
        "scale": np.log(areas),
        "aspect": np.log(width / height),
        "sharpness": np.log1p(sharpness),
        "to_centre": np.linalg.norm(centers - 0.5, axis=1),
        "to_centroid": np.linalg.norm(centers - centers.mean(axis=0), axis=1),
        "aside": np.abs(centers[:, 0] - 0.5),
        "down": centers[:, 1],
        "density": np.log(closeness.sum(axis=1)),
        "occlusion": np.minimum(covered, 1),
    }


def _compute_sharpness(patch: np.ndarray) -> float:
    """Returns the mean energy of the Sobel gradient."""
    gradients = cv2.spatialGradient(cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY))
    return float(np.square(gradients, dtype=np.float32).mean())
