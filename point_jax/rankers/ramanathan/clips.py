"""Builds padded, masked arrays of tracks from the features of a clip's frames."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from data_pipelines.boxes import get_box_centers, get_box_sizes, normalize_boxes
from data_pipelines.inputs import stack_padded
from point_jax.rankers.fitted.features import ImageFeatures
from point_jax.video.tracker import Tracker

# The paper's clips are 4 seconds at 6 frames per second. Longer ones are split.
FPS, MAX_FRAMES = 6, 24
POSITION_WIDTH = 6  # the leading features of a person are position; the rest are appearance


class Clip(NamedTuple):
    """One clip, or a batch of them.

    Attributes:
        people: Each track's center, size and last displacement, followed by its appearance.
        mask: Whether the track is visible in the frame.
    """

    scenes: Float[np.ndarray, "*clips frames scene"]
    people: Float[np.ndarray, "*clips frames tracks person"]
    mask: Bool[np.ndarray, "*clips frames tracks"]


def split_into_clips(frames: Iterable[ImageFeatures]) -> Iterator[list[ImageFeatures]]:
    """Groups neighboring frames into clips. An image without a group is a clip of one frame."""
    for group, run in itertools.groupby(frames, lambda frame: frame.record.group):
        while clip := list(itertools.islice(run, MAX_FRAMES if group else 1)):
            yield clip


def build_clip(frames: Sequence[ImageFeatures]) -> tuple[Clip, list[list[int]]]:
    """Returns the clip, and each person's track index in each frame. No frame may be empty."""
    tracker = Tracker()
    tracks = [
        [track_id - 1 for track_id in tracker(frame.record.boxes, index / FPS)]
        for index, frame in enumerate(frames)
    ]
    track_count = 1 + max(map(max, tracks))
    width = POSITION_WIDTH + frames[0].deep["appearance"].shape[1]
    people = np.zeros((len(frames), track_count, width), np.float32)
    mask = np.zeros((len(frames), track_count), bool)
    last_centers = np.full((track_count, 2), np.nan)
    for index, (frame, frame_tracks) in enumerate(zip(frames, tracks, strict=True)):
        boxes = normalize_boxes(frame.record.boxes, frame.size)
        centers = get_box_centers(boxes)
        displacements = np.nan_to_num(centers - last_centers[frame_tracks])
        people[index, frame_tracks] = np.hstack(
            [centers, get_box_sizes(boxes), displacements, frame.deep["appearance"]]
        )
        mask[index, frame_tracks] = True
        last_centers[frame_tracks] = centers
    return Clip(np.stack([frame.scene for frame in frames]), people, mask), tracks


def get_padded_shape(clips: Sequence[Clip]) -> tuple[int, int]:
    """Returns frame and track counts that fit `clips`, rounded up so that few shapes compile."""
    frame_count, track_count = np.max([clip.mask.shape for clip in clips], axis=0).tolist()
    return -(-frame_count // 6) * 6, -(-track_count // 8) * 8


def stack_clips(clips: Sequence[Clip], clip_count: int, frame_count: int, track_count: int) -> Clip:
    return Clip(
        stack_padded([clip.scenes for clip in clips], clip_count, frame_count),
        stack_padded([clip.people for clip in clips], clip_count, frame_count, track_count),
        stack_padded([clip.mask for clip in clips], clip_count, frame_count, track_count),
    )
