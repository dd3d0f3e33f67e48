"""`Record`, which every reader yields and every ranker takes."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image

from data_pipelines.boxes import Boxes
from data_pipelines.color_tags import ColorSpace
from data_pipelines.errors import UserError

SPLITS = ("train", "val", "test")
# The optional numeric fields of a person.
PERSON_FIELDS = ("yaw", "confidence")

Pixels = UInt8[np.ndarray, "height width 3"]


class StoredSplits(NamedTuple):
    """The data that restores a run's splits without a search for duplicates.

    Attributes:
        digest: The digest of its annotations, which covers their splits.
        overrides: By name, the split of each image that was moved to join its duplicates.
    """

    digest: str
    overrides: Mapping[str, str]


@dataclasses.dataclass(frozen=True, eq=False)
class DecodedImage:
    """An image that has been decoded, so that a detector, a ranker and the outputs can share it.

    Attributes:
        pixels: The image in RGB, possibly at a reduced scale.
        size: The width and height of the full-size image.
        source: What it was decoded from, in case a larger scale is needed.
        color_space: The color space of `pixels`.
    """

    pixels: Pixels
    size: tuple[int, int]
    source: "ImageSource"
    color_space: ColorSpace = None


ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | DecodedImage


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """An image and the people in it. Every reader yields records, and every ranker takes them.

    Attributes:
        image: The image, as a path, a file's bytes, a PIL image or an RGB uint8 array.
        boxes: A row for each person: the left, top, right and bottom of their box, in pixels.
        name: The image's path within its dataset.
        labels: Whether each person is important, or None if the image is not labelled.
        event: The kind of event that the image shows. Results can be reported for each kind.
        group: The clip, game or album that the image is from. Images of one group are not
            independent, so confidence intervals resample whole groups.
        as_stored: Whether to decode the image as the papers' code does, which ignores the EXIF
            orientation and accepts a truncated JPEG.
        yaw: The direction in which each person faces, in degrees: 0 is towards the camera, and
            90 is towards the right of the image. It is NaN where it is not known.
        confidence: The detector's confidence that each box is a person. It is NaN where it is
            not known.
        ids: A name for each person, such as a track id, which is passed through to the output.
    """

    image: ImageSource
    boxes: Boxes
    name: str = ""
    labels: Bool[np.ndarray, " people"] | None = None
    event: str = ""
    group: str = ""
    as_stored: bool = False
    yaw: Float[np.ndarray, " people"] | None = None
    confidence: Float[np.ndarray, " people"] | None = None
    ids: Sequence[str | None] | None = None

    @property
    def display_name(self) -> str:
        """The name by which messages refer to the image."""
        if self.name:
            return self.name
        source = self.image.source if isinstance(self.image, DecodedImage) else self.image
        return str(source) if isinstance(source, str | os.PathLike) else "the image"

    @property
    def is_important(self) -> Bool[np.ndarray, " people"]:
        """Whether each person is important. Raises `UserError` if the image has no labels."""
        if self.labels is None:
            raise UserError(f"{self.display_name} has no labels; say who is important in it.")
        return self.labels

    def get_numeric_field(self, field: str) -> Float[np.ndarray, " people"]:
        """Returns an optional field as an array.

        Args:
            field: "yaw" or "confidence".

        Returns:
            A number for each person, which is NaN where it is not known.

        Raises:
            UserError: The field does not hold one finite number, or NaN, for each box.
        """
        stored = getattr(self, field)
        try:
            values = np.full(len(self.boxes), np.nan) if stored is None else np.array(stored, float)
            if values.shape == (len(self.boxes),) and not np.isinf(values).any():
                return values
        except (TypeError, ValueError):
            pass
        raise UserError(
            f"{self.display_name}: {field} must be one finite number, or NaN, for each box."
        )

    def select_people(self, selection: np.ndarray) -> Self:
        """Selects some of the people.

        Args:
            selection: The indices of the people to keep, or a boolean mask.

        Returns:
            A record of the same image, with only those people's boxes, labels and other fields.
        """
        fields = {name: getattr(self, name) for name in ("boxes", "labels", "ids", *PERSON_FIELDS)}
        present = {name: values for name, values in fields.items() if values is not None}
        selected = {name: np.asarray(values)[selection] for name, values in present.items()}
        return dataclasses.replace(self, **selected)  # type: ignore[arg-type]
