"""Distinguishes face boxes from body boxes by their aspect ratios."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from data_pipelines.boxes import BoxKind

# These are ratios of height to width. Nine in ten faces lie within the range, but fewer than three
# in four seated bodies do.
_FACE_RATIO_RANGE, _MAX_MEDIAN_FACE_RATIO = (0.8, 1.7), 1.5
_MAX_OUTLIER_FRACTION = 0.2
_MIN_STANDING_RATIO = 1.9
_MAX_FACE_FRACTION = 0.35  # of the image's height, above which a square box may be a seated body


def resolve_box_kind(
    known_kinds: Iterable[BoxKind | None], box_sizes: Iterable[Sequence[float]]
) -> BoxKind:
    """Returns the first of `known_kinds` that is not None, or else guesses from `box_sizes`."""
    return next(filter(None, known_kinds), None) or guess_box_kind(box_sizes)


def guess_box_kind(sizes: Iterable[Sequence[float]]) -> BoxKind:
    """Returns the likelier kind of boxes with these widths and heights, or "body" for no boxes.

    Faces have similar aspect ratios. Bodies are tall or, where people sit or occlude one another,
    of any ratio. A small sample is allowed more outliers, which may occur by chance.
    """
    ratios = _compute_ratios(sizes)
    if not len(ratios):
        return "body"
    max_outlier_fraction = _MAX_OUTLIER_FRACTION + 0.4 / math.sqrt(len(ratios))
    has_many_outliers = _compute_outlier_fraction(ratios) > max_outlier_fraction
    is_tall = statistics.median(ratios) > _MAX_MEDIAN_FACE_RATIO
    return "body" if has_many_outliers or is_tall else "face"


def detect_box_kind(sizes: Iterable[Sequence[float]]) -> BoxKind | None:
    """Returns the kind of the boxes if their aspect ratios are unambiguous, and otherwise None."""
    ratios = _compute_ratios(sizes)
    if not len(ratios):
        return None
    excess = (_compute_outlier_fraction(ratios) - _MAX_OUTLIER_FRACTION) * math.sqrt(len(ratios))
    if excess > 1.2:
        return "body"
    if excess < -0.6 and statistics.median(ratios) <= _MAX_MEDIAN_FACE_RATIO:
        return "face"
    return None


def detect_image_box_kind(sizes: np.ndarray, image_size: tuple[int, int]) -> BoxKind | None:
    """Like `detect_box_kind`, but also uses `image_size`, so that a few boxes may suffice."""
    rows = sizes.tolist()  # this runs for every image, and NumPy is slow on so few values
    ratios = _compute_ratios(rows)
    if not len(ratios):
        return None
    median_ratio = statistics.median(ratios)
    if median_ratio > _MIN_STANDING_RATIO:
        return "body"
    is_small = statistics.median(height for _, height in rows) < _MAX_FACE_FRACTION * image_size[1]
    is_square = not _compute_outlier_fraction(ratios) and median_ratio <= _MAX_MEDIAN_FACE_RATIO
    return "face" if len(ratios) > 1 and is_small and is_square else detect_box_kind(rows)


def _compute_ratios(sizes: Iterable[Sequence[float]]) -> list[float]:
    return [height / width for width, height in sizes if width > 0]


def _compute_outlier_fraction(ratios: Sequence[float]) -> float:
    """Returns the fraction of `ratios` that are outside the range of faces."""
    lowest, highest = _FACE_RATIO_RANGE
    return sum(ratio < lowest or ratio > highest for ratio in ratios) / len(ratios)
