"""The inputs of the token features: an image as a list of patches, and each person's regions."""

import dataclasses
import math

import numpy as np
from jaxtyping import Float

from data_pipelines.boxes import (
    Boxes,
    BoxKind,
    Mask,
    clip_boxes,
    get_array_namespace,
    get_box_sizes,
    rescale_boxes,
    scale_boxes,
)
from data_pipelines.frames import compute_box_geometry
from data_pipelines.images.resize import resize_image
from data_pipelines.inputs import Inputs
from data_pipelines.records import Pixels

_FLIP_INVARIANT_COLUMNS = np.delete(np.arange(12), [0, 4])  # of `compute_box_geometry`
_MIN_REGION_SIZE = 0.1  # in patches


@dataclasses.dataclass(frozen=True)
class PatchListTransform:
    """The `Transform` of the token features. Images of every shape give arrays of one shape.

    The image is resized to as many patches as a square of `size` pixels has, so there is little
    padding. `Inputs.image` gets "patches", row by row, and "grid", their rows and columns.
    `Inputs.people` gets "regions", three boxes in units of patches, and "geometry". There is no
    augmentation, so that a frozen trunk's output can be cached.

    Attributes:
        size: The side of a square of the resized image's area, in pixels.
        stride: The side of a patch, in pixels.
        box_kind: "face" or "body". It determines the regions.
    """

    size: int
    stride: int
    box_kind: BoxKind

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        return self.size / math.sqrt(width * height)

    def __call__(
        self, pixels: Pixels, boxes: Boxes, rng: np.random.Generator | None = None
    ) -> Inputs:
        height, width = pixels.shape[:2]
        frame = resize_image(pixels, *self.get_resized_size(width, height))
        return self.build_inputs(frame, boxes, width, height)

    @property
    def patch_count(self) -> int:
        return (self.size // self.stride) ** 2

    def get_resized_size(self, width: int, height: int) -> tuple[int, int]:
        """Returns the width and height to which an image is resized."""
        rows = min(max(round(math.sqrt(self.patch_count * height / width)), 1), self.patch_count)
        return self.patch_count // rows * self.stride, rows * self.stride

    def build_inputs(
        self, frame: Pixels, boxes: Boxes, width: int, height: int, mask: Mask | None = None
    ) -> Inputs:
        """Returns the inputs for a `frame` resized from `width` × `height`. JAX can trace it."""
        xp = get_array_namespace(boxes)
        side = self.stride
        rows, columns = frame.shape[0] // side, frame.shape[1] // side
        grid = frame.reshape(rows, side, columns, side, 3).swapaxes(1, 2)
        padding = xp.zeros((self.patch_count - rows * columns, side, side, 3), np.uint8)
        patches = xp.concatenate([grid.reshape(-1, side, side, 3), padding])

        grid_size = xp.asarray([columns, rows])
        regions = clip_boxes(_compute_regions(boxes, self.box_kind), width, height)
        regions = rescale_boxes(regions, (width, height), grid_size)
        # The torso of a face at the image's edge lies outside it, and takes the nearest patches.
        starts = xp.minimum(regions[..., :2], grid_size - _MIN_REGION_SIZE)
        ends = xp.maximum(regions[..., 2:], starts + _MIN_REGION_SIZE)
        return Inputs(
            image={"patches": patches, "grid": xp.asarray([rows, columns], np.int32)},
            people={
                "regions": xp.concatenate([starts, ends], axis=-1, dtype=np.float32),
                "geometry": _compute_geometry(boxes, width, height, mask).astype(np.float32),
            },
        )


def _compute_regions(boxes: Boxes, box_kind: BoxKind) -> Float[np.ndarray, "people 3 4"]:
    """Returns each box, its surroundings, and the torso below a face or the top of a body."""
    xp = get_array_namespace(boxes)
    left, top, right, bottom = boxes.T
    width, height = get_box_sizes(boxes).T
    if box_kind == "face":
        context = scale_boxes(boxes, 3)
        part = [left - width, bottom, right + width, bottom + 3 * height]
    else:
        context = scale_boxes(boxes, 1.6)
        part = [left, top, right, top + xp.minimum(0.8 * width, 0.5 * height)]
    return xp.stack([boxes, context, xp.stack(part, axis=1)], axis=1)


def _compute_geometry(
    boxes: Boxes, width: int, height: int, mask: Mask | None
) -> Float[np.ndarray, "people 12"]:
    """Returns the flip-invariant box geometry, and each box's size relative to the largest."""
    xp = get_array_namespace(boxes)
    side = xp.sqrt(get_box_sizes(boxes).prod(axis=1, keepdims=True))
    relative_size = side / side.max()
    flip_invariant = compute_box_geometry(boxes, width, height, mask)[:, _FLIP_INVARIANT_COLUMNS]
    return xp.hstack([flip_invariant, 3 * relative_size, 3 * relative_size**2])
