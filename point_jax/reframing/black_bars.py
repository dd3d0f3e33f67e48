"""Detects the black bars of letterboxed and pillarboxed video, for each shot."""

import dataclasses

import cv2
import numpy as np
from jaxtyping import Float

from data_pipelines.records import Pixels
from point_jax.cropping.selection import CropBox

_MAX_BLACK_LEVEL = 20
_SAMPLE_STEP = 8  # along each row or column
_EDGE_PIXELS = 4  # over which compression may blur the edge of a bar
_MAX_ASYMMETRY = 0.03  # of the frame's side
_MIN_CONTENT_FRACTION = 0.2

Profile = Float[np.ndarray, " lines"]


@dataclasses.dataclass
class BarDetector:
    """Accumulates one shot's frames, keeping each line's largest fraction of non-black pixels."""

    size: tuple[int, int]

    def __post_init__(self) -> None:
        self._columns, self._rows = (np.zeros(side) for side in self.size)

    def add_frame(self, pixels: Pixels) -> None:
        """Accumulates one frame, whose width and height are `size`."""
        for profile, lines in ((self._columns, pixels), (self._rows, pixels.swapaxes(0, 1))):
            sample = np.ascontiguousarray(lines[::_SAMPLE_STEP])
            is_black = cv2.inRange(sample, (0,) * 3, (_MAX_BLACK_LEVEL,) * 3)
            np.maximum(profile, 1 - is_black.mean(axis=0) / 255, out=profile)

    def find_content_box(self) -> CropBox | None:
        """Returns the box of the content inside the bars, or None if the shot is entirely black."""
        if not self._columns.any() or not self._rows.any():
            return None
        (left, right), (top, bottom) = map(_find_extent, (self._columns, self._rows))
        return left, top, right, bottom


def _find_extent(profile: Profile) -> tuple[int, int]:
    """Returns the range between the bars, which are symmetric and sharp, unlike a dark scene."""
    length, peak = len(profile), profile.max()
    inside = np.flatnonzero(profile > peak / 2)
    start, stop = int(inside[0]), int(inside[-1]) + 1
    if min(start, length - stop) < _EDGE_PIXELS:
        return 0, length
    edges = profile[[start - _EDGE_PIXELS, stop + _EDGE_PIXELS - 1]]
    are_bars = (
        abs(start - (length - stop)) <= _MAX_ASYMMETRY * length
        and stop - start >= _MIN_CONTENT_FRACTION * length
        and edges.max() < peak / 10
        and np.median([*profile[:start], *profile[stop:]]) < peak / 10  # a subtitle may lie in them
    )
    return (start, stop) if are_bars else (0, length)
