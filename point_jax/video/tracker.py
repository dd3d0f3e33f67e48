"""Tracks people across frames, by predicted position and by appearance."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from data_pipelines.boxes import Boxes, get_box_centers, get_box_sizes
from point_jax.detectors import matching

MAX_OCCLUSION_SECONDS = 2.0
_MAX_COST = 2.5  # in sizes of the person, about the farthest that anyone moves between frames
_MAX_EXTRAPOLATION_SECONDS = 1.0  # an occluded person's velocity is extrapolated for this long
_APPEARANCE_SCALE = 30  # gray levels per unit of cost


@dataclasses.dataclass
class _Track:
    box: Float[np.ndarray, "4"]
    appearance: Float[np.ndarray, " numbers"]
    time: float
    velocity: Float[np.ndarray, "2"] = dataclasses.field(default_factory=lambda: np.zeros(2))

    def predict_box(self, time: float) -> Float[np.ndarray, "4"]:
        elapsed = min(time - self.time, _MAX_EXTRAPOLATION_SECONDS)
        return self.box + np.tile(self.velocity, 2) * elapsed

    def update_state(self, box: np.ndarray, appearance: np.ndarray, time: float) -> None:
        start, end = get_box_centers(np.stack([self.box, box]))
        self.velocity = (self.velocity + (end - start) / max(time - self.time, 1e-3)) / 2
        self.appearance = self.appearance + 0.3 * (appearance - self.appearance)
        self.box, self.time = box, time


def interpolate_boxes(
    boxes: Boxes, ids: Sequence[str], next_boxes: Boxes, next_ids: Sequence[str], fraction: float
) -> Boxes:
    """Moves `boxes` by `fraction` toward the next box of the same id, if there is one."""
    targets = map(dict(zip(next_ids, next_boxes, strict=True)).get, ids, boxes)
    return boxes + fraction * (np.reshape(list(targets), (-1, 4)) - boxes)


class Tracker:
    """Assigns track ids from 1. An id is never reused."""

    def __init__(self) -> None:
        self._tracks: dict[int, _Track] = {}
        self._next_ids = itertools.count(1)
        self._last_time = 0.0

    def clear_tracks(self) -> None:
        """Ends all tracks, as at the start of a new shot."""
        self._tracks.clear()

    def __call__(
        self,
        boxes: Boxes,
        time: float,
        appearance: Float[np.ndarray, "people numbers"] | None = None,
    ) -> list[int]:
        """Returns the track id of each box in the next frame. `appearance` has color values."""
        appearance = np.zeros((len(boxes), 1)) if appearance is None else appearance
        self._tracks = {
            track_id: track
            for track_id, track in self._tracks.items()
            if self._last_time - track.time < MAX_OCCLUSION_SECONDS + 1e-3
        }
        track_ids = {}
        if self._tracks and len(boxes):
            active_ids = list(self._tracks)
            affinity = np.maximum(_MAX_COST - self._compute_costs(boxes, appearance, time), 0) ** 2
            matches = np.transpose(matching.solve_assignment(affinity))
            track_ids = {row: active_ids[column] for row, column in matches}
        for row, box in enumerate(boxes):
            if row in track_ids:
                self._tracks[track_ids[row]].update_state(box, appearance[row], time)
            else:
                track_ids[row] = next(self._next_ids)
                self._tracks[track_ids[row]] = _Track(box, appearance[row], time)
        self._last_time = time
        return [track_ids[row] for row in range(len(boxes))]

    def _compute_costs(
        self, boxes: Boxes, appearance: np.ndarray, time: float
    ) -> Float[np.ndarray, "people tracks"]:
        tracks = self._tracks.values()
        predicted = np.stack([track.predict_box(time) for track in tracks])
        size, predicted_size = (
            np.sqrt(get_box_sizes(group).prod(axis=1)) for group in (boxes, predicted)
        )
        offsets = get_box_centers(boxes)[:, None] - get_box_centers(predicted)[None]
        distance = np.linalg.norm(offsets, axis=-1)
        size_change = np.abs(np.log(size[:, None] / predicted_size[None]))
        track_appearance = np.stack([track.appearance for track in tracks])
        color_change = np.abs(appearance[:, None] - track_appearance[None]).mean(axis=-1)
        occluded_seconds = np.array([self._last_time - track.time for track in tracks])
        costs = distance / predicted_size[None] + size_change + color_change / _APPEARANCE_SCALE
        return costs + occluded_seconds[None] / MAX_OCCLUSION_SECONDS / 4
