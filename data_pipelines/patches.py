"""The inputs of the paper's features: the scene, and two patches for each person."""

import dataclasses

import numpy as np
from jaxtyping import Int

from data_pipelines.boxes import (
    Boxes,
    BoxKind,
    clip_boxes,
    get_array_namespace,
    get_box_centers,
    get_box_sizes,
)
from data_pipelines.images.resize import BilinearCropper, NearestCropper, flip_horizontally
from data_pipelines.inputs import Inputs
from data_pipelines.records import Pixels

__all__ = ["PatchTransform"]

_PAPER_EXTERIOR = {"face": (-4, -2, 4, 6), "body": (-3, -3, 3, 3)}
_RELEASED_EXTERIOR = {"face": (-3, -2, 3, 6), "body": (-1, -1, 1, 1)}

# The range of the fraction of a patch's area that a training crop retains.
_INTERIOR_CROP_AREAS = (0.9, 1.0)
_EXTERIOR_CROP_AREAS = (0.8, 0.85)


@dataclasses.dataclass(frozen=True)
class PatchTransform:
    """The paper's `Transform`, which crops square uint8 patches from an image.

    `Inputs.image` gets "scene", the entire image resized to a patch. `Inputs.people` gets
    "interior", the person's box; "exterior", the region around it; and "cells", the box's corners
    on a grid of `size` × `size`, from which the model draws its location heat map. In training,
    the image is mirrored at random and the people's patches are cropped at random.

    Attributes:
        size: The side of every patch, in pixels.
        box_kind: "face" or "body". It decides how far the exterior patch reaches.
        released: Whether to follow the authors' released code where it differs from the paper.
            That code crops a smaller exterior patch, and resizes by nearest neighbor.
    """

    size: int
    box_kind: BoxKind
    released: bool = False

    sees_group = False

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        """Returns the factor by which the shortest side of any box is scaled to fill a patch."""
        if self.released:  # nearest neighbor picks single pixels of the full-size image
            return 1
        return self.size / np.min(get_box_sizes(boxes), initial=min(width, height))

    def __call__(
        self, pixels: Pixels, boxes: Boxes, rng: np.random.Generator | None = None
    ) -> Inputs:
        """Crops the patches of one image. The arguments are those of `Transform.__call__`."""
        height, width = pixels.shape[:2]
        if rng is not None and rng.random() < 0.5:
            pixels, boxes = flip_horizontally(pixels, boxes)
        interior, exterior = boxes, self.compute_exterior_boxes(boxes, width, height)
        if rng is not None:
            interior = _sample_crops(interior, _INTERIOR_CROP_AREAS, rng)
            exterior = _sample_crops(exterior, _EXTERIOR_CROP_AREAS, rng)

        crop = NearestCropper(pixels) if self.released else BilinearCropper(pixels)
        return Inputs(
            image={"scene": crop(np.array([0.0, 0, width, height]), self.size)},
            people={
                "interior": np.stack([crop(region, self.size) for region in interior]),
                "exterior": np.stack([crop(region, self.size) for region in exterior]),
                "cells": self.compute_grid_cells(boxes, width, height),
            },
        )

    def compute_exterior_boxes(self, boxes: Boxes, width: int, height: int) -> Boxes:
        """Returns the region of each person's exterior patch, in an image of this size."""
        centers, sizes = np.tile(get_box_centers(boxes), 2), np.tile(get_box_sizes(boxes), 2)
        regions = centers + sizes * self.exterior_offsets
        return clip_boxes(regions, width, height) if self.released else regions

    @property
    def exterior_offsets(self) -> tuple[int, int, int, int]:
        """The exterior patch's four sides, from the box's center and in units of its size."""
        return (_RELEASED_EXTERIOR if self.released else _PAPER_EXTERIOR)[self.box_kind]

    def compute_grid_cells(
        self, boxes: Boxes, width: int, height: int
    ) -> Int[np.ndarray, "people 4"]:
        """Returns the corners of each box, in cells of the location heat map. JAX can trace it."""
        xp = get_array_namespace(boxes)
        image_size = xp.asarray([width, height, width, height])
        if self.released:  # the cells whose center the box covers, as in nearest-neighbor resizing
            return xp.ceil(xp.floor(boxes) * self.size / image_size - 0.5).astype(np.int32)
        # Every cell that the box touches, so that even a small box covers one.
        on_grid = boxes * self.size / image_size
        return xp.hstack([xp.floor(on_grid[:, :2]), xp.ceil(on_grid[:, 2:])]).astype(np.int32)


def _sample_crops(regions: Boxes, areas: tuple[float, float], rng: np.random.Generator) -> Boxes:
    region_sizes = get_box_sizes(regions)
    crop_sizes = region_sizes * np.sqrt(rng.uniform(*areas, (len(regions), 1)))
    corners = regions[:, :2] + rng.random(region_sizes.shape) * (region_sizes - crop_sizes)
    return np.hstack([corners, corners + crop_sizes])
