"""Moves boxes from one frame to the next, by the median optical flow inside each."""

import dataclasses
import functools

import cv2
import numpy as np
from jaxtyping import UInt8

from data_pipelines.boxes import Boxes, get_box_sizes
from data_pipelines.images.resize import resize_image
from data_pipelines.records import Pixels

_LONGER_SIDE = 640
# The points to track, in fractions of a box. Its margins are mostly background.
_GRID = np.stack(np.meshgrid(*[np.linspace(0.25, 0.75, 5)] * 2), axis=-1).reshape(1, -1, 2)


@dataclasses.dataclass(frozen=True)
class FlowImage:
    """A frame's pixels, with a small grayscale copy that is computed at most once."""

    pixels: Pixels

    @functools.cached_property
    def grayscale(self) -> UInt8[np.ndarray, "rows columns"]:
        size = np.array(self.pixels.shape[1::-1])
        scaled_size = np.maximum(size * min(_LONGER_SIDE / size.max(), 1), 1).round().astype(int)
        return cv2.cvtColor(resize_image(self.pixels, *scaled_size.tolist()), cv2.COLOR_RGB2GRAY)


def propagate_boxes(previous: FlowImage, current: FlowImage, boxes: Boxes) -> Boxes:
    """Translates `boxes` of `previous` to `current`. A box without texture stays where it is."""
    if not len(boxes) or previous.pixels.shape != current.pixels.shape:
        return boxes
    source, target = previous.grayscale, current.grayscale
    scale = np.divide(target.shape[::-1], current.pixels.shape[1::-1])
    points = (boxes[:, None, :2] + _GRID * get_box_sizes(boxes)[:, None]) * scale
    starts = points.reshape(-1, 2).astype(np.float32)
    ends, is_found, _ = cv2.calcOpticalFlowPyrLK(source, target, starts, starts.copy())
    flows = (ends - starts).reshape(points.shape) / scale
    shifts = [
        np.median(flow[is_valid], axis=0) if is_valid.any() else np.zeros(2)
        for flow, is_valid in zip(flows, is_found.reshape(len(boxes), -1) > 0, strict=True)
    ]
    return boxes + np.tile(shifts, 2)
