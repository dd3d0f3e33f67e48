"""Plans the trajectory of a video from its ranked frames."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from data_pipelines.boxes import get_box_centers
from point_jax.cropping.selection import CropBox, fit_aspect_ratio
from point_jax.reframing import camera
from point_jax.reframing.camera import Series, Target
from point_jax.reframing.layout import Layout, Segment, plan_segments
from point_jax.reframing.subjects import FrameFaces, estimate_end_time
from point_jax.reframing.trajectory import Keyframe, Trajectory, fit_even_size

# The height of a split's pane in face heights, from a close-up to the upper body.
_MIN_PANE_FACES, _MAX_PANE_FACES = 2.4, 5.0
_MAX_PANE_ZOOM = 2.5
_PATH_TOLERANCE = 0.5  # pixels


def plan_trajectory(
    frames: Sequence[FrameFaces], regions: Mapping[float, CropBox], ratio: float, layout: Layout
) -> Trajectory:
    """Returns the keyframes for an output of `ratio`. `regions` has each shot's content box."""
    shots = [list(shot) for _, shot in itertools.groupby(frames, lambda frame: frame.shot_start)]
    end_times = [*(shot[0].shot_start for shot in shots[1:]), estimate_end_time(frames)]
    upper: list[Keyframe] = []
    lower: list[Keyframe] = []
    previous_region = None
    for shot, end_time in zip(shots, end_times, strict=True):
        region, start = regions[shot[0].shot_start], shot[0].shot_start
        window_size = fit_even_size(_get_size(region), ratio)
        segments = plan_segments(shot, end_time, window_size, layout)
        if not segments and region != previous_region:  # otherwise, the window holds
            center = np.tile(get_box_centers(np.array([region]))[0], 2)
            segments = [Segment(start, [Target([start], [center])])]
        previous_region = region
        for segment in segments:
            time = float(np.floor(1000 * segment.start + 1e-6)) / 1000 if upper else 0.0
            for keyframes in (upper, lower):  # rounding may have moved the cut onto a keyframe
                while keyframes and keyframes[-1].time >= time:
                    keyframes.pop()
            sizes = [window_size]
            if len(segment.panes) == 2:
                sizes = _choose_pane_sizes(segment.panes, _get_size(region), 2 * ratio)
            elif lower and lower[-1].box:
                lower.append(Keyframe(time, None, True))
            for keyframes, target, size in zip((upper, lower), segment.panes, sizes, strict=False):
                keyframes += _list_keyframes(time, *camera.plan_path(target, size, region), size)
            if not segment.panes:
                upper.append(Keyframe(time, region, True))
    return Trajectory(upper, lower)


def _get_size(region: CropBox) -> tuple[int, int]:
    return region[2] - region[0], region[3] - region[1]


def _choose_pane_sizes(
    panes: Sequence[Target], region_size: tuple[int, int], ratio: float
) -> list[tuple[int, int]]:
    """Zooms each pane of a split until it excludes the other person, within limits."""
    first, second = (np.median(get_box_centers(np.array(pane.boxes)), axis=0) for pane in panes)
    exclusive_height = (np.abs(first - second) / (ratio, 1)).max()
    max_width, max_height = fit_aspect_ratio(region_size, ratio)
    sizes = []
    for pane in panes:
        face = pane.size[1]
        height = np.clip(exclusive_height, _MIN_PANE_FACES * face, _MAX_PANE_FACES * face)
        height = np.clip(height, max_height / _MAX_PANE_ZOOM, max_height)
        sizes.append(fit_aspect_ratio((max_width, max(round(height), 1)), ratio))
    return sizes


def _list_keyframes(
    start: float, times: Series, corners: Float[np.ndarray, "samples 2"], size: tuple[int, int]
) -> list[Keyframe]:
    """Returns a cut at `start`, and the few later keyframes that reproduce a path."""
    times, indices = np.unique(np.r_[start, np.maximum(times.round(3), start)], return_index=True)
    corners = np.vstack([corners[:1], corners])[indices]
    keyframes = []
    for index in sorted(_simplify_path(times, corners)):
        left, top = corners[index].round().astype(int).tolist()
        box = (left, top, left + size[0], top + size[1])
        keyframes.append(Keyframe(float(times[index]), box, index == 0))
    while len(keyframes) > 1 and keyframes[-1].box == keyframes[-2].box:
        keyframes.pop()
    return keyframes


def _simplify_path(times: Series, corners: Float[np.ndarray, "samples 2"]) -> Iterator[int]:
    """Yields the indices between which interpolation is accurate (Douglas–Peucker)."""
    yield 0
    ranges = [(0, len(times) - 1)] if len(times) > 1 else []
    while ranges:
        first, last = ranges.pop()
        fractions = (times[first:last, None] - times[first]) / (times[last] - times[first])
        line = corners[first] + fractions * (corners[last] - corners[first])
        errors = np.abs(corners[first:last] - line).max(axis=1)
        if errors.max() > _PATH_TOLERANCE:
            worst = first + int(errors.argmax())
            ranges += [(first, worst), (worst, last)]
        else:
            yield last
