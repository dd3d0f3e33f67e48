"""Follows the observed people through the pixels: their ids, their faces and their motion."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_pipelines.boxes import Boxes, BoxKind, clip_boxes, get_box_centers, get_box_sizes
from data_pipelines.errors import PhotoError
from data_pipelines.images.resize import BilinearCropper
from data_pipelines.records import PERSON_FIELDS, Pixels, Record
from data_pipelines.video import decoding
from data_pipelines.video.frame import Frame
from point_jax.cropping.subjects import estimate_face_boxes
from point_jax.results import Scores
from point_jax.video.motion import measure_motion
from point_jax.video.observations import Observation
from point_jax.video.optical_flow import FlowImage, propagate_boxes
from point_jax.video.tracker import Tracker

_MOTION_SECONDS = 0.2
MAX_INTERVAL_SECONDS = 1.0  # of the frames that are retained after a ranked one


class TrackedFrame(NamedTuple):
    """A ranked frame whose people have ids.

    Attributes:
        faces: Each person's face, or None for bodies whose faces the model does not locate.
        frames: This frame, and those until the next ranked one, for up to `MAX_INTERVAL_SECONDS`.
    """

    observation: Observation
    people: Record
    ids: Sequence[str]
    faces: Boxes | None
    motions: Scores
    size: tuple[int, int]
    frames: Sequence[Frame]


class PeopleTracker:
    """Tracks the people of one video.

    It decodes the video again, so that no pixels wait for the detector's and the model's batches.
    """

    def __init__(self, video: Path, box_kind: BoxKind, has_ids: bool, uses_motion: bool) -> None:
        self._video, self._box_kind = video, box_kind
        self._has_ids, self._uses_motion = has_ids, uses_motion
        self._tracker = Tracker()
        self._previous: TrackedFrame | None = None
        self._previous_image = FlowImage(np.zeros((0, 0, 3), np.uint8))

    def track_frames(self, observations: Iterable[Observation]) -> Iterator[TrackedFrame]:
        for observation, reference, frames in _attach_frames(self._video, observations):
            if self._previous and self._previous.observation.shot != observation.shot:
                self._tracker.clear_tracks()
                self._previous = None
            size = frames[0].size
            pixels = frames[0].to_srgb(*size)
            image = FlowImage(pixels)
            people = observation.people or self._propagate_people(image, size)
            people = dataclasses.replace(people, boxes=people.boxes.round(3))
            ids = self._assign_ids(people, pixels, observation.time)
            faces = self._find_faces(observation, people.boxes, ids, image)
            motions = np.zeros(len(ids))
            if ids and self._uses_motion:
                boxes = people.boxes if faces is None else faces
                box_kind: BoxKind = "body" if faces is None else "face"
                motions = measure_motion(pixels, reference.to_srgb(*size), boxes, box_kind)
            people = dataclasses.replace(people, ids=ids)
            self._previous = TrackedFrame(observation, people, ids, faces, motions, size, frames)
            self._previous_image = image
            yield self._previous

    def _propagate_people(self, image: FlowImage, size: tuple[int, int]) -> Record:
        """Returns the previous frame's people at their new positions, except those who left."""
        assert self._previous
        people = self._previous.people
        boxes = clip_boxes(propagate_boxes(self._previous_image, image, people.boxes), *size)
        is_visible = get_box_sizes(boxes).min(axis=1) >= 2
        fields = {
            name: people.get_numeric_field(name)[is_visible]
            for name in PERSON_FIELDS
            if getattr(people, name) is not None
        }
        return Record(b"", boxes[is_visible], **fields)

    def _assign_ids(self, people: Record, pixels: Pixels, time: float) -> list[str]:
        if self._has_ids:
            return [str(track_id) for track_id in people.ids or ()]
        appearance = _extract_appearance(pixels, people.boxes)
        return [str(track_id) for track_id in self._tracker(people.boxes, time, appearance)]

    def _find_faces(
        self, observation: Observation, boxes: Boxes, ids: Sequence[str], image: FlowImage
    ) -> Boxes | None:
        """Returns the located faces, which are propagated between the runs of the model."""
        previous = self._previous
        if self._box_kind == "face":
            return boxes
        if observation.output:
            return observation.output.faces
        if not previous or previous.faces is None:
            return None
        propagated = propagate_boxes(self._previous_image, image, previous.faces)
        faces_by_id = dict(zip(previous.ids, propagated, strict=True))
        estimates = estimate_face_boxes(boxes, "body")
        faces = np.reshape(list(map(faces_by_id.get, ids, estimates)), (-1, 4))
        centers = get_box_centers(faces)
        is_inside = ((boxes[:, :2] <= centers) & (centers <= boxes[:, 2:])).all(
            axis=1, keepdims=True
        )
        return np.where(is_inside, faces, estimates).round(3)


def _attach_frames(
    video: Path, observations: Iterable[Observation]
) -> Iterator[tuple[Observation, Frame, list[Frame]]]:
    """Yields each observation, the earlier frame for measuring its motion, and its interval."""
    frames = _read_intact_frames(video)
    recent: collections.deque[Frame] = collections.deque()
    frame = next(frames, None)
    for observation, following in itertools.pairwise(itertools.chain(observations, [None])):
        assert observation
        interval_frames: list[Frame] = []
        while frame and not (following and frame.index == following.frame_index):
            if frame.time >= observation.time + MAX_INTERVAL_SECONDS:
                break
            recent.append(frame)
            while recent[0].time < min(observation.shot_start, frame.time) or (
                len(recent) > 2 and frame.time - recent[1].time > _MOTION_SECONDS - 1e-3
            ):
                recent.popleft()
            if frame.index == observation.frame_index:
                reference = recent[0]
            if frame.index >= observation.frame_index:
                interval_frames.append(frame)
            frame = next(frames, None)
        if not interval_frames:
            raise PhotoError(f"{video} changed while it was ranked; run the command again.")
        yield observation, reference, interval_frames


def _read_intact_frames(video: Path) -> Iterator[Frame]:
    with contextlib.suppress(PhotoError):  # the observer reports it
        yield from decoding.read_frames(video)


def _extract_appearance(pixels: Pixels, boxes: Boxes) -> np.ndarray:
    """Returns the colors of a coarse grid over each box."""
    crop = BilinearCropper(pixels)
    return np.array([crop(box, 4) for box in boxes], np.float64).reshape(len(boxes), 4 * 4 * 3)
