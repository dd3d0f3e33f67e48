"""The inputs of the one-pass features: the full image in a square frame, and its boxes."""

import dataclasses

import cv2
import numpy as np
from jaxtyping import Float

from data_pipelines.boxes import (
    Boxes,
    BoxKind,
    Mask,
    clip_boxes,
    get_array_namespace,
    get_box_centers,
    get_box_sizes,
    rescale_boxes,
    scale_boxes,
)
from data_pipelines.images.resize import PADDING_COLOR, flip_horizontally, resize_image
from data_pipelines.inputs import Inputs
from data_pipelines.records import Pixels

__all__ = ["FrameTransform"]

# How many times larger the exterior box is than the person's. The factor is small, because the
# receptive field of a trunk's features already reaches well beyond the box.
_EXTERIOR_SCALES = {"face": 3, "body": 2}
_SCALE_JITTER = (0.8, 1.0)


@dataclasses.dataclass(frozen=True)
class FrameTransform:
    """The `Transform` of the one-pass features, which fits the image into a square frame.

    The image keeps its aspect ratio and lies at the top left. `Inputs.image` gets "frame", the
    uint8 pixels, and "photo", the box that the image fills. `Inputs.people` gets "interior", the
    person's box in the frame; "exterior", a larger box around it; and "geometry", numbers that
    describe its position and size. In training, the image is mirrored and shrunk at random.

    Attributes:
        size: The side of the frame, in pixels.
        box_kind: "face" or "body". It decides how large the exterior box is.
    """

    size: int
    box_kind: BoxKind

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        """Returns the factor by which an image of this size is scaled to fit the frame."""
        return self.size / max(width, height)

    def __call__(
        self, pixels: Pixels, boxes: Boxes, rng: np.random.Generator | None = None
    ) -> Inputs:
        """Computes the inputs of one image. The arguments are those of `Transform.__call__`."""
        jitter = 1 if rng is None else rng.uniform(*_SCALE_JITTER)
        width, height = self.get_resized_size(pixels.shape[1], pixels.shape[0], jitter)
        boxes = rescale_boxes(boxes, pixels.shape[1::-1], (width, height))
        pixels = resize_image(pixels, width, height)
        if rng is not None and rng.random() < 0.5:
            pixels, boxes = flip_horizontally(pixels, boxes)

        margins = (0, self.size - height, 0, self.size - width)
        frame = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=PADDING_COLOR)
        return self.build_inputs(frame, boxes, width, height)

    def build_inputs(
        self, frame: Pixels, boxes: Boxes, width: int, height: int, mask: Mask | None = None
    ) -> Inputs:
        """Returns the inputs for a `frame` whose image is `width` × `height`. JAX can trace it."""
        xp = get_array_namespace(boxes)
        exterior = clip_boxes(scale_boxes(boxes, _EXTERIOR_SCALES[self.box_kind]), width, height)
        return Inputs(
            image={"frame": frame, "photo": xp.asarray([0, 0, width, height], np.float32)},
            people={
                "interior": boxes.astype(np.float32),
                "exterior": exterior.astype(np.float32),
                "geometry": compute_box_geometry(boxes, width, height, mask).astype(np.float32),
            },
        )

    def get_resized_size(self, width: int, height: int, jitter: float = 1) -> tuple[int, int]:
        """Returns the width and height that an image has in the frame."""
        scale = self.size / max(width, height) * jitter
        return max(round(width * scale), 1), max(round(height * scale), 1)


def compute_box_geometry(
    boxes: Boxes, width: int, height: int, mask: Mask | None = None
) -> Float[np.ndarray, "people numbers"]:
    """Returns features of each box's position and size, relative to the image and to the group.

    The constants scale all features to a magnitude of about 1. The group consists of the boxes in
    `mask`, by default all.
    """
    xp = get_array_namespace(boxes)
    centers = 2 * get_box_centers(boxes) / xp.asarray([width, height]) - 1
    sizes = xp.log(get_box_sizes(boxes) / xp.maximum(width, height))
    valid = xp.ones((boxes.shape[0], 1), bool) if mask is None else mask[:, None]
    count = xp.maximum(valid.sum(), 1)
    # `jnp.median` cannot be traced with a symbolic number of people.
    median_indices = (count - np.array([1, 0])) // 2
    median = xp.sort(xp.where(valid, sizes, sizes.max()), axis=0)[median_indices].mean(axis=0)
    group_offsets = centers - (centers * valid).sum(axis=0) / count.astype(centers.dtype)
    return xp.hstack(
        [
            2 * centers,
            2 * abs(centers),
            2 * group_offsets,
            2 * abs(group_offsets),
            sizes + 3,
            4 * (sizes - median),
        ]
    )
