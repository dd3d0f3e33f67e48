"""Divides a shot into segments between cuts, each with the faces that its panes follow."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipelines.boxes import get_box_centers, get_box_sizes, scale_boxes
from point_jax.reframing import camera
from point_jax.reframing.camera import Target
from point_jax.reframing.subjects import (
    MIN_SEGMENT_SECONDS,
    FrameFaces,
    fill_occlusions,
    select_subjects,
)

Layout = Literal["single", "split"]

_MAX_EMPTY_SECONDS = 1.0


class Segment(NamedTuple):
    """A span from `start` with a target for each pane. With no panes, it shows the full frame."""

    start: float
    panes: list[Target]


class _Run(NamedTuple):
    """The frames from index `start` to `stop`, which show the same tracks."""

    start: int
    stop: int
    track_ids: frozenset[str]


def plan_segments(
    shot: Sequence[FrameFaces], end_time: float, window_size: tuple[int, int], layout: Layout
) -> list[Segment]:
    """Returns the segments of `shot`, which lasts until `end_time`. It may have none."""
    times = [shot[0].shot_start, *(frame.time for frame in shot[1:]), end_time]
    visible_ids: list[frozenset[str]] = [frozenset()] * len(shot)
    filled = fill_occlusions(shot)
    if any(frame.faces for frame in shot):
        subjects = select_subjects(shot)
        if layout == "split":
            visible_ids = _select_pairs(filled, subjects, times)
        else:
            visible_ids = _group_neighbors(filled, subjects, times, window_size)
    elif end_time - times[0] <= _MAX_EMPTY_SECONDS:
        return []
    for run in _list_runs([frozenset(["anyone"] if frame.faces else []) for frame in shot]):
        if not run.track_ids and times[run.stop] - times[run.start] > _MAX_EMPTY_SECONDS + 1e-3:
            visible_ids[run.start : run.stop] = [frozenset()] * (run.stop - run.start)

    segments: list[Segment] = []
    for run in _list_runs(visible_ids):
        frames = filled[run.start : run.stop]
        groups = (
            [[track_id] for track_id in run.track_ids]
            if layout == "split"
            else [list(run.track_ids)]
        )
        panes = [_build_target(frames, group) for group in groups if group]
        if not all(pane.times for pane in panes):  # one of its people is absent throughout
            continue
        panes.sort(key=lambda pane: np.median(get_box_centers(np.array(pane.boxes))[:, 0]))
        if segments and _is_continuation(segments[-1].panes, panes, window_size):
            for previous, pane in zip(segments[-1].panes, panes, strict=True):
                previous.times.extend(pane.times)
                previous.boxes.extend(pane.boxes)
        else:
            segments.append(Segment(times[run.start if segments else 0], panes))
    return segments


def _list_runs(visible_ids: Sequence[frozenset[str]]) -> Iterator[_Run]:
    start = 0
    for track_ids, frames in itertools.groupby(visible_ids):
        stop = start + len(list(frames))
        yield _Run(start, stop, track_ids)
        start = stop


def _group_neighbors(
    shot: Sequence[FrameFaces],
    subjects: Sequence[str],
    times: Sequence[float],
    window_size: tuple[int, int],
) -> list[frozenset[str]]:
    """Returns each frame's tracks. Consecutive subjects share a window while their faces fit."""
    alone = [frozenset([subject]) for subject in subjects]

    def list_shared(run: _Run) -> list[bool]:
        frames = shot[run.start : run.stop]
        return [_can_share_window(frame, run.track_ids, window_size) for frame in frames]

    groups: list[_Run] = []
    for run in _list_runs(alone):
        if groups:
            merged = _Run(groups[-1].start, run.stop, groups[-1].track_ids | run.track_ids)
            start = run.start if merged.track_ids == groups[-1].track_ids else merged.start
            if np.mean(list_shared(merged._replace(start=start))) > 0.5:
                groups[-1] = merged
                continue
        groups.append(run)

    track_ids = [
        group.track_ids if is_shared else alone[index]
        for group in groups
        for index, is_shared in enumerate(list_shared(group), group.start)
    ]
    _merge_brief_runs(track_ids, subjects, times)
    return [
        frozenset([frame.override]) if frame.override else frame_ids
        for frame, frame_ids in zip(shot, track_ids, strict=True)
    ]


def _can_share_window(
    frame: FrameFaces, track_ids: frozenset[str], window_size: tuple[int, int]
) -> bool:
    """Returns whether the tracks' heads fit in the window, and their faces with a dead zone."""
    if len(track_ids) == 1 or not track_ids <= frame.faces.keys():
        return False
    faces = np.array([frame.faces[track_id] for track_id in track_ids])
    unions = np.array(
        [_compute_union_box(scale_boxes(faces, scale)) for scale in (camera.HEAD_SCALE, 1)]
    )
    limits = np.outer((1, 1 - 2 * camera.MIN_DEAD_ZONE), window_size)
    return bool((get_box_sizes(unions) <= limits).all())


def _select_pairs(
    shot: Sequence[FrameFaces], subjects: Sequence[str], times: Sequence[float]
) -> list[frozenset[str]]:
    """Returns each frame's subject, with any other track that is the subject the longest."""
    subject_counts = collections.Counter(subjects)
    rank_sums: dict[str, float] = collections.defaultdict(float)  # of reciprocal ranks, for ties
    for frame in shot:
        for rank, track_id in enumerate(frame.faces, 1):
            rank_sums[track_id] += 1 / rank
    pairs = []
    for subject, frame in zip(subjects, shot, strict=True):
        others = (track_id for track_id in frame.faces if track_id != subject)
        partner = max(
            others,
            key=lambda track_id: (subject_counts[track_id], rank_sums[track_id]),
            default=subject,
        )
        pairs.append(frozenset([subject, partner]))
    _merge_brief_runs(pairs, subjects, times)
    return pairs


def _merge_brief_runs(
    track_ids: list[frozenset[str]], subjects: Sequence[str], times: Sequence[float]
) -> None:
    """Replaces, in place, each brief run by a neighbor that also includes its subjects."""
    runs = list(_list_runs(track_ids))
    for index, run in enumerate(runs):
        neighbor = track_ids[run.start - 1] if index else runs[min(1, len(runs) - 1)].track_ids
        is_brief = times[run.stop] - times[run.start] < MIN_SEGMENT_SECONDS
        if is_brief and neighbor.issuperset(subjects[run.start : run.stop]):
            track_ids[run.start : run.stop] = [neighbor] * (run.stop - run.start)


def _build_target(frames: Sequence[FrameFaces], track_ids: Sequence[str]) -> Target:
    """Returns the box around the tracks' faces, in the frames that have all of them."""
    complete = [frame for frame in frames if frame.faces.keys() >= set(track_ids)]
    faces = (np.array([frame.faces[track_id] for track_id in track_ids]) for frame in complete)
    return Target([frame.time for frame in complete], list(map(_compute_union_box, faces)))


def _is_continuation(
    previous: Sequence[Target], panes: Sequence[Target], window_size: tuple[int, int]
) -> bool:
    """Returns whether each pane's face stays within its dead zone, as when only an id changes."""

    def is_near(before: Target, after: Target) -> bool:
        centers = get_box_centers(np.array([before.boxes[-1], after.boxes[0]]))
        return math.dist(*centers) < camera.compute_dead_zones(after, window_size).min()

    return len(previous) == len(panes) and all(map(is_near, previous, panes))


def _compute_union_box(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, "4"]:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])
