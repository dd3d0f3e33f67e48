"""The crop windows of a video over time, as keyframes."""

import bisect
import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from point_jax.cropping.selection import fit_aspect_ratio

DEFAULT_RATIO = 9 / 16
_RATIO_TOLERANCE = 0.05
_MAX_DENOMINATOR = 16
_TIME_TOLERANCE = 1e-6

Window = Float[np.ndarray, "4"]


class Keyframe(NamedTuple):
    """A pane's window in source pixels, or None if the lower pane ends at `time`.

    The window moves linearly from the previous keyframe or, with `is_cut`, jumps at `time`.
    """

    time: float
    box: tuple[float, float, float, float] | None
    is_cut: bool


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """The keyframes of pane 0, and those of pane 1, the lower half of a split, in time order."""

    upper: Sequence[Keyframe]
    lower: Sequence[Keyframe] = ()

    def get_windows(self, time: float) -> list[Window]:
        """Returns one window or, during a split, two."""
        upper = _interpolate_keyframes(self.upper, max(time, self.upper[0].time))
        lower = _interpolate_keyframes(self.lower, time)
        return [window for window in (upper, lower) if window is not None]

    def infer_ratio(self, frame_size: tuple[int, int]) -> float:
        """Returns `DEFAULT_RATIO` if a window has it, and otherwise the most common other one."""
        sizes = [size[:2] for size in self._list_output_sizes() if size[:2] != frame_size]
        if not sizes or any(has_ratio(*size, DEFAULT_RATIO) for size in sizes):
            return DEFAULT_RATIO
        counts = collections.Counter(itertools.starmap(_find_simplest_ratio, sizes))
        # A window that fits a whole letterboxed frame has nearly the frame's ratio.
        frame_ratio = frame_size[0] / frame_size[1]
        return max(counts, key=lambda ratio: (counts[ratio], abs(math.log(ratio / frame_ratio))))

    def choose_size(self, frame_size: tuple[int, int], ratio: float) -> tuple[int, int]:
        """Returns the size of the largest unsplit window of `ratio`, or of the largest possible."""
        sizes = [
            (round(width), round(height))
            for width, height, is_split in self._list_output_sizes()
            if not is_split and has_ratio(width, height, ratio)
        ]
        if any(keyframe.box for keyframe in self.lower) or not sizes:
            return fit_even_size(frame_size, ratio)
        width, height = max(sizes)
        is_rounded = abs(width - ratio * height) <= 2 * (1 + ratio)  # to even sides
        return fit_even_size((width, height), width / height if is_rounded else ratio)

    def compute_max_scale(self, size: tuple[int, int]) -> float:
        """Returns the largest factor by which an output of `size` enlarges a window."""
        return max(
            min(size[0] / width, size[1] / height) for width, height, _ in self._list_output_sizes()
        )

    def _list_output_sizes(self) -> list[tuple[float, float, bool]]:
        """Returns the output size that each keyframe fills unscaled, and whether it is split."""
        sizes = []
        for keyframe in (*self.upper, *self.lower):
            if keyframe.box:
                left, top, right, bottom = keyframe.box
                pane_count = len(self.get_windows(keyframe.time))
                sizes.append((right - left, pane_count * (bottom - top), pane_count > 1))
        return sizes


def has_ratio(width: float, height: float, ratio: float) -> bool:
    """Returns whether a window is close enough to `ratio` to fill a pane of that ratio."""
    return abs(math.log(width / height / ratio)) <= _RATIO_TOLERANCE + 2 / min(width, height)


def fit_even_size(size: tuple[int, int], ratio: float) -> tuple[int, int]:
    """Returns the largest width and height of `ratio` in `size`, even as encoders need."""
    width, height = (
        max(min(length + 1, maximum) // 2 * 2, 2)
        for length, maximum in zip(fit_aspect_ratio(size, ratio), size, strict=True)
    )
    return width, height


def _find_simplest_ratio(width: float, height: float) -> float:
    """Returns the ratio of small integers, such as 4:5, of which a size may be the rounding."""
    for denominator in range(1, _MAX_DENOMINATOR + 1):
        ratio = round(denominator * width / height) / denominator
        if ratio and abs(width - ratio * height) <= 1 + ratio:
            return ratio
    return width / height


def _interpolate_keyframes(keyframes: Sequence[Keyframe], time: float) -> Window | None:
    index = bisect.bisect_right(keyframes, time + _TIME_TOLERANCE, key=lambda item: item.time)
    if not index or keyframes[index - 1].box is None:
        return None
    before, after = keyframes[index - 1], keyframes[min(index, len(keyframes) - 1)]
    window = np.array(before.box, float)
    if after is before or after.is_cut or after.box is None:
        return window
    return window + max(time - before.time, 0) / (after.time - before.time) * (after.box - window)
