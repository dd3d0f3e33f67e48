"""The arrays that pass from the host to a feature extractor.

The extractor's transform chooses their names and shapes. All other code only pads and stacks them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Int

from data_pipelines.boxes import Boxes
from data_pipelines.records import Pixels

if TYPE_CHECKING:
    from jax import Array

__all__ = ["Batch", "Inputs", "Slots", "Transform"]

Arrays = dict[str, Any]
ENCODED = "encoded"  # the key of inputs that a frozen feature extractor has already computed


class Inputs(NamedTuple):
    """The arrays that a `Transform` makes of one image.

    Attributes:
        image: Named arrays that describe the entire image, such as a resized copy of it.
        people: Named arrays with a row for each person, such as their patches.
    """

    image: Arrays
    people: Arrays

    @property
    def person_count(self) -> int:
        """The number of people in the image."""
        return next(iter(self.people.values())).shape[0]


@runtime_checkable
class Transform(Protocol):
    """Converts an image and its boxes into the arrays that a feature extractor takes.

    A transform runs on the host, in NumPy. It receives every person in the image, even when
    training then samples only a few. If a person's inputs do not depend on the other people, set
    the attribute `sees_group = False`, and training passes only the sampled people.
    """

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        """Returns the resolution that the transform needs, so that a JPEG can be decoded smaller.

        Args:
            boxes: The people's boxes, in pixels of the full-size image.
            width: The width of the full-size image.
            height: Its height.

        Returns:
            The largest factor by which the transform scales any part of the image. It is below 1
            if every part is shrunk. Return 1 to always get the image at full size.
        """
        ...

    def __call__(
        self, pixels: Pixels, boxes: Boxes, rng: np.random.Generator | None = None
    ) -> Inputs:
        """Computes the inputs of one image.

        Args:
            pixels: The image, as an RGB uint8 array.
            boxes: The left, top, right and bottom of each person, at the scale of `pixels`.
            rng: The source of random augmentation in training, or None for no augmentation.

        Returns:
            The arrays of the image and of its people. Their shapes must be the same for every
            image, apart from the number of people.
        """
        ...


class Slots(NamedTuple):
    """The input of a feature extractor: a flat list of images and a flat list of people.

    Both lists are padded to a fixed length, so that JAX compiles few shapes. All arrays may have
    a leading axis of devices.

    Attributes:
        images: The arrays of `Inputs.image`, stacked to a row for each image slot.
        people: The arrays of `Inputs.people`, joined to a row for each person slot.
        image_mask: True for the slots that hold an image, and false for padding.
        person_mask: True for the slots that hold a person, and false for padding.
        image_index: For each person slot, the image slot of that person's image.
    """

    images: Arrays
    people: Arrays
    image_mask: Bool[np.ndarray | Array, "*devices images"]
    person_mask: Bool[np.ndarray | Array, "*devices slots"]
    image_index: Int[np.ndarray | Array, "*devices slots"]


class ChunkShape(NamedTuple):
    """The numbers of image slots and person slots that one device encodes at once."""

    images: int
    people: int


class Batch(NamedTuple):
    """The input of the full model: several images, each padded to the same number of people.

    All arrays may have a leading axis of devices.

    Attributes:
        images: The arrays of `Inputs.image`, stacked to the shape (images, ...).
        people: The arrays of `Inputs.people`, stacked to the shape (images, people, ...).
        mask: True for valid people, and false for padding.
        labels: True for the people who are labelled important.
    """

    images: Arrays
    people: Arrays
    mask: Bool[np.ndarray | Array, "*devices images people"]
    labels: Bool[np.ndarray | Array, "*devices images people"]


def stack_padded(arrays: Sequence[np.ndarray], *leading_shape: int) -> np.ndarray:
    """Stacks `arrays`, and zero-pads the first axes of the result to `leading_shape`."""
    trailing_shape = arrays[0].shape[len(leading_shape) - 1 :]
    stacked = np.zeros((*leading_shape, *trailing_shape), arrays[0].dtype)
    for row, array in enumerate(arrays):
        valid_region = tuple(slice(length) for length in array.shape)
        stacked[row, ...][valid_region] = array
    return stacked


def stack_padded_by_name(rows: Sequence[Arrays], *leading_shape: int) -> Arrays:
    """Applies `stack_padded` to the arrays of each name."""
    return {name: stack_padded([row[name] for row in rows], *leading_shape) for name in rows[0]}
