"""Computes a crop window's path offline, with a dead zone and Gaussian smoothing."""

from typing import NamedTuple

import numpy as np
import scipy.ndimage
from jaxtyping import Float

from data_pipelines.boxes import get_box_centers, get_box_sizes
from point_jax.cropping.selection import EYE_LINE, CropBox

Series = Float[np.ndarray, " samples"]

HEAD_SCALE = 1.3  # in face sizes
# How far a face may move before the window does, in window sizes.
MIN_DEAD_ZONE, _MAX_DEAD_ZONE = 0.05, 0.15
# Each later pass smooths only the residual of the previous ones.
_SMOOTHING_SECONDS = (0.5, 0.25, 0.12)
_STEP_SECONDS = 0.02
_MAX_GAP_SECONDS = 3.0  # a longer gap between positions is planned as if it were this long


class Target(NamedTuple):
    """The box to follow, which encloses one or more faces, at ascending times."""

    times: list[float]
    boxes: list[Float[np.ndarray, "4"]]

    @property
    def size(self) -> Float[np.ndarray, "2"]:
        return np.median(get_box_sizes(np.array(self.boxes)), axis=0)


def compute_dead_zones(target: Target, window_size: tuple[int, int]) -> Float[np.ndarray, "2"]:
    """Returns the dead zone along each axis, which is smaller for a larger target."""
    lengths = np.array(window_size)
    margins = (lengths - HEAD_SCALE * target.size) / 2
    return np.clip(margins, MIN_DEAD_ZONE * lengths, _MAX_DEAD_ZONE * lengths)


def plan_path(
    target: Target, window_size: tuple[int, int], region: CropBox
) -> tuple[Series, Float[np.ndarray, "samples 2"]]:
    """Returns times, and the window's left and top at each. It stays inside `region`."""
    gaps = np.minimum(np.diff(target.times), _MAX_GAP_SECONDS)
    planned_times = np.concatenate([[0], gaps.cumsum()])
    steps = np.arange(0, planned_times[-1] + _STEP_SECONDS, _STEP_SECONDS)
    centers = scipy.ndimage.median_filter(get_box_centers(np.array(target.boxes)), (3, 1))
    dead_zones = compute_dead_zones(target, window_size)
    # A tall target is moved from the eye line toward the center, so that its top stays in view.
    top_margin = min(target.size[1] * HEAD_SCALE / 2 + dead_zones[1], window_size[1] / 2)
    anchors = (window_size[0] / 2, max(EYE_LINE * window_size[1], top_margin))
    paths = []
    for axis, dead_zone in enumerate(dead_zones):
        low, high = region[axis], max(region[axis + 2] - window_size[axis], region[axis])
        ideal = np.interp(steps, planned_times, centers[:, axis]) - anchors[axis]
        paths.append(np.clip(_follow_series(np.clip(ideal, low, high), dead_zone), low, high))
    return np.interp(steps, planned_times, target.times), np.column_stack(paths)


def _follow_series(target: Series, dead_zone: float) -> Series:
    path = _smooth_series(_fit_piecewise_constant(target, dead_zone), _SMOOTHING_SECONDS[0])
    for seconds in _SMOOTHING_SECONDS[1:]:
        residual = target - path
        path += _smooth_series(residual - np.clip(residual, -dead_zone, dead_zone), seconds)
    return path


def _fit_piecewise_constant(target: Series, dead_zone: float) -> Series:
    """Returns a step function with the longest steps that stay within `dead_zone` of `target`."""
    fitted = np.empty_like(target)
    start, low, high = 0, target[0], target[0]
    for index, offset in enumerate(target):
        if max(high, offset) - min(low, offset) > 2 * dead_zone:
            median = np.median(target[start:index])
            fitted[start:index] = np.clip(median, high - dead_zone, low + dead_zone)
            start, low, high = index, offset, offset
        low, high = min(low, offset), max(high, offset)
    fitted[start:] = np.clip(np.median(target[start:]), high - dead_zone, low + dead_zone)
    return fitted


def _smooth_series(series: Series, seconds: float) -> Series:
    return scipy.ndimage.gaussian_filter1d(series, seconds / _STEP_SECONDS, mode="nearest")
