"""Crops the tracked faces at 25 frames a second, and detects their speech in windows of 2 s."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from data_pipelines import mfcc
from data_pipelines.boxes import get_box_sizes, rescale_boxes
from data_pipelines.records import Pixels
from data_pipelines.utils.prefetch import map_batches
from data_pipelines.video.soundtrack import SoundtrackReader
from point_jax.models.lr_asd import FRAME_RATE, PATCH_SIZE
from point_jax.results import Scores
from point_jax.video.speaker import MAX_FACE_COUNT, WINDOW_FRAMES, SpeakerDetector
from point_jax.video.tracker import interpolate_boxes
from point_jax.video.tracking import TrackedFrame

# The authors' crop: its side and its offset below the face's center, in the face's longer sides.
_CROP_SIDE, _CROP_OFFSET, _PADDING_LEVEL = 0.7, 0.2, 110
_MIN_FACE_PIXELS = 16  # a smaller face's lips are under 2 pixels high
_MIN_TRACK_TICKS = 10  # two syllables; a shorter track is mostly a false detection
_MAX_FRAME_SIDE = 1920

Patch = UInt8[np.ndarray, "side side"]


class _Interval(NamedTuple):
    """A ranked frame, with the `ticks` of 1/25 s until the next, and each track's patch at each."""

    tracked: TrackedFrame
    ticks: range
    patches: dict[str, list[Patch]]


def add_speech(
    video: Path, detector: SpeakerDetector, frames: Iterable[TrackedFrame]
) -> Iterator[tuple[TrackedFrame, Scores]]:
    """Yields each frame with its people's probabilities of speaking, or NaN if they are skipped."""
    soundtrack = SoundtrackReader(video, mfcc.SAMPLE_RATE)

    def score_frames(window: list[_Interval]) -> list[tuple[TrackedFrame, Scores]]:
        cached = [interval.tracked.observation.cached for interval in window]
        if all(cached):
            results = [result.speaking for result in cached if result]
        else:
            results = _score_window(detector, soundtrack, window)
        return list(zip((interval.tracked for interval in window), results, strict=True))

    pairs = itertools.pairwise(itertools.chain(frames, [None]))
    windows = _split_into_windows(itertools.starmap(_crop_interval, pairs))
    return itertools.chain.from_iterable(map_batches(score_frames, windows))


def _crop_interval(tracked: TrackedFrame, following: TrackedFrame | None) -> _Interval:
    """Crops the faces of `tracked`, as they move toward those of `following`."""
    observation, frames = tracked.observation, tracked.frames
    if following and following.observation.shot != observation.shot:
        frames = [frame for frame in frames if frame.time < following.observation.shot_start]
        following = None
    end_time = frames[-1].time + frames[-1].duration
    if following and following.observation.frame_index == frames[-1].index + 1:
        end_time = following.observation.time
    start = round(observation.time * FRAME_RATE)
    ticks = range(start, np.clip(round(end_time * FRAME_RATE), start + 1, start + WINDOW_FRAMES))
    patches: dict[str, list[Patch]] = {}
    if tracked.faces is not None and len(tracked.ids) > 1:
        sides = get_box_sizes(tracked.faces).max(axis=1)
        largest = np.argsort(-sides, kind="stable")[:MAX_FACE_COUNT]
        selected = largest[sides[largest] >= _MIN_FACE_PIXELS]
        scale = min(_MAX_FRAME_SIDE / max(tracked.size), 1)
        width, height = (max(round(scale * side), 1) for side in tracked.size)
        for tick in ticks if len(selected) else ():
            frame = min(frames, key=lambda frame: abs(frame.time - tick / FRAME_RATE))
            faces = tracked.faces
            if following and following.faces is not None:
                fraction = (frame.time - observation.time) / (
                    following.observation.time - observation.time
                )
                faces = interpolate_boxes(
                    faces, tracked.ids, following.faces, following.ids, fraction
                )
            faces = rescale_boxes(faces, tracked.size, (width, height))
            pixels = frame.convert_pixels(width, height, "rgb24")
            for person in selected:
                patches.setdefault(tracked.ids[person], []).append(
                    crop_mouth(pixels, faces[person])
                )
    return _Interval(tracked._replace(frames=()), ticks, patches)


def crop_mouth(pixels: Pixels, face: Float[np.ndarray, "4"]) -> Patch:
    """Returns the network's input for one `face` box."""
    side = (face[2:] - face[:2]).max()
    scale = _CROP_SIDE * side / PATCH_SIZE
    center = (face[:2] + face[2:]) / 2 + (0, _CROP_OFFSET * side)
    left, top = center - scale * (PATCH_SIZE - 1) / 2 - 0.5
    patch = cv2.warpAffine(
        pixels,
        np.array([[scale, 0, left], [0, scale, top]]),
        (PATCH_SIZE, PATCH_SIZE),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderValue=(_PADDING_LEVEL,) * 3,
    )
    return cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY)


def _split_into_windows(intervals: Iterable[_Interval]) -> Iterator[list[_Interval]]:
    """Groups the consecutive intervals of a shot that fit into `WINDOW_FRAMES`."""
    window: list[_Interval] = []
    for interval in intervals:
        if window and (
            interval.ticks.stop > window[0].ticks.start + WINDOW_FRAMES
            or interval.tracked.observation.shot != window[0].tracked.observation.shot
        ):
            yield window
            window = []
        window.append(interval)
    if window:
        yield window


def _score_window(
    detector: SpeakerDetector, soundtrack: SoundtrackReader, window: Sequence[_Interval]
) -> list[Scores]:
    """Returns each interval's mean probability of each person."""
    lengths = collections.Counter(
        track_id for interval in window for track_id in interval.patches for _ in interval.ticks
    )
    min_length = min(_MIN_TRACK_TICKS, max(lengths.values(), default=0))
    track_ids = [track_id for track_id, length in lengths.items() if length >= min_length]
    rows = {track_id: row for row, track_id in enumerate(track_ids if len(track_ids) > 1 else ())}
    start = window[0].ticks.start
    spans = [slice(item.ticks.start - start, item.ticks.stop - start) for item in window]
    mask = np.zeros((len(rows), WINDOW_FRAMES), bool)
    patches = np.zeros((*mask.shape, PATCH_SIZE, PATCH_SIZE), np.uint8)
    for interval, span in zip(window, spans, strict=True):
        for track_id in interval.patches.keys() & rows:
            patches[rows[track_id], span], mask[rows[track_id], span] = (
                interval.patches[track_id],
                True,
            )
    probabilities = detector.detect_speech(soundtrack, start, patches, mask) if rows else mask
    return [
        np.array(
            [
                probabilities[rows[track_id], span].mean()
                if track_id in rows and track_id in interval.patches
                else np.nan
                for track_id in interval.tracked.ids
            ]
        )
        for interval, span in zip(window, spans, strict=True)
    ]
