"""Samples the frames of a video that are ranked, and detects the cuts between its shots."""

import collections
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from data_pipelines.video.frame import Frame

_THUMBNAIL_SIZE = (32, 18)  # the size at which frames are compared
# A cut's minimum difference in gray levels, and its minimum ratio to that of neighboring frames.
_MIN_DIFFERENCE, _MIN_DIFFERENCE_RATIO = 12, 2.5
_FLASH_FRAMES = 6  # a change that reverts within this many frames is not a cut

Thumbnail = Int[np.ndarray, "rows columns 3"]


class Sample(NamedTuple):
    """A frame to rank.

    Attributes:
        shot: The number of its shot, from 0.
        shot_start: The time at which that shot began.
    """

    frame: Frame
    thumbnail: Thumbnail
    shot: int
    shot_start: float


def sample_frames(
    frames: Iterable[Frame], fps: float, frame_indices: Container[int] | None = None
) -> Iterator[Sample]:
    """Yields the first frame of every 1/`fps` seconds, among `frame_indices` if they are given."""
    shot, shot_start, last_tick = 0, 0.0, -1
    for frame, thumbnail, is_cut in _detect_cuts(frames):
        if is_cut:
            shot, shot_start = shot + 1, frame.time
        tick = frame.index if fps == math.inf else math.floor((frame.time + 1e-3) * fps)
        if tick > last_tick and (frame_indices is None or frame.index in frame_indices):
            last_tick = tick
            yield Sample(frame, thumbnail, shot, shot_start)


def has_changed(first: Thumbnail, second: Thumbnail) -> bool:
    """Returns whether two frames differ by as much as those on either side of a cut."""
    return _compute_difference(first, second) >= _MIN_DIFFERENCE


def _detect_cuts(frames: Iterable[Frame]) -> Iterator[tuple[Frame, Thumbnail, bool]]:
    """Yields each frame and whether it follows a cut, with a lookahead of `_FLASH_FRAMES`."""
    before: collections.deque[Thumbnail] = collections.deque(maxlen=_FLASH_FRAMES)
    pending: collections.deque[tuple[Frame, Thumbnail]] = collections.deque()

    def pop_frame() -> tuple[Frame, Thumbnail, bool]:
        is_cut = bool(before) and _is_cut(list(before), [thumbnail for _, thumbnail in pending])
        frame, thumbnail = pending.popleft()
        before.append(thumbnail)
        return frame, thumbnail, is_cut

    for frame in frames:
        pending.append((frame, frame.to_srgb(*_THUMBNAIL_SIZE).astype(np.int16)))
        if len(pending) == _FLASH_FRAMES:
            yield pop_frame()
    while pending:
        yield pop_frame()


def _is_cut(before: Sequence[Thumbnail], after: Sequence[Thumbnail]) -> bool:
    """A cut is a large change that lasts, unlike a flash, and is sudden, unlike a pan."""
    difference = _compute_difference(before[-1], after[0])
    if difference < _MIN_DIFFERENCE:
        return False
    neighbor_differences = [
        _compute_difference(*pair) for side in (before, after) for pair in itertools.pairwise(side)
    ]
    baseline = np.quantile(neighbor_differences, 0.75) if neighbor_differences else 0
    if difference < _MIN_DIFFERENCE_RATIO * baseline:
        return False
    return all(itertools.starmap(has_changed, itertools.product(before, after)))


def _compute_difference(first: Thumbnail, second: Thumbnail) -> float:
    """Returns the difference, in gray levels, that at least a third of the pixels exceed."""
    return float(np.quantile(np.abs(first - second).mean(axis=-1), 2 / 3))
