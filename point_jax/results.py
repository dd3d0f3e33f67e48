"""The results of ranking an image or a video frame, with methods to plot and crop them."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from data_pipelines import images
from data_pipelines.boxes import Boxes, BoxKind, get_box_sizes
from data_pipelines.errors import UserError
from data_pipelines.formats.box_kinds import resolve_box_kind
from data_pipelines.images import drawing
from data_pipelines.records import ImageSource, Record
from data_pipelines.utils import paths
from point_jax.cropping import encoding, selection
from point_jax.cropping.specs import Aspect, Size, parse_crop_spec
from point_jax.cropping.subjects import Subjects, compute_focal_point

__all__ = ["FrameRanking", "Ranking"]

Scores = Float[np.ndarray, " people"]


@dataclasses.dataclass(frozen=True, eq=False)
class Ranking:
    """The result for one image. People are in the order in which they were given.

    Attributes:
        boxes: Left, top, right and bottom of each person in pixels, clipped to the image.
        scores: Higher is more important. POINT's scores are probabilities.
        logits: The scores before the activation. They determine the order, as scores can saturate.
        size: The image's width and height.
        relation: For POINT, the last module's relation weight from each person (row) to each
            (column), averaged over its submodules. A weight says how strongly a message is passed
            on, not whether that raises or lowers a score.
        clarity: How likely it is, from 0 to 1, that the image has a main person. It is None for
            a model that has not been fitted for this.
        image: The image as it was given, for `plot` and `crop`. It is not copied.
        box_kind: Whether the boxes are of faces or of bodies, if the model specifies it.
        faces: Each person's face box, if the model ranks faces or locates them, as `bodies` does.
        confidence: The detector's confidence in each person, if there is one.
        indices: Each person's row in the given detections, some of which `min_confidence` or
            `person_class` may have excluded. It is None for plain boxes and detected people.
    """

    boxes: Boxes
    scores: Scores
    logits: Scores
    size: tuple[int, int] = (0, 0)
    relation: Float[np.ndarray, "people people"] | None = None
    clarity: float | None = None
    image: ImageSource | None = dataclasses.field(default=None, repr=False)
    box_kind: BoxKind | None = None
    faces: Boxes | None = None
    confidence: Scores | None = None
    indices: Int[np.ndarray, " people"] | None = None
    _as_stored: bool = dataclasses.field(default=False, repr=False)

    @property
    def order(self) -> Int[np.ndarray, " people"]:
        """The people's indices, the most important first."""
        return np.argsort(-self.logits, kind="stable")

    @property
    def ranks(self) -> Int[np.ndarray, " people"]:
        """Each person's rank, where 1 is the most important."""
        return np.argsort(self.order) + 1

    @property
    def focal_point(self) -> tuple[float, float]:
        """The center of the main person's face, as fractions of the image's width and height.

        If nobody is in the image, it is the image's center.
        """
        return compute_focal_point(self.size, self._to_subjects())

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields that `predict` writes for an image, as JSON-serializable values."""
        people: list[dict[str, Any]] = [{"box": box} for box in self.boxes.round(3).tolist()]
        _add_known_values(people, "confidence", self.confidence)
        faces = [] if self.faces is None else self.faces.round(3).tolist()
        for person, face in zip(people, faces, strict=False):
            person["face"] = face
        scores, ranks = self.scores.tolist(), self.ranks.tolist()
        for person, score, rank in zip(people, scores, ranks, strict=True):
            person |= {"score": float(score), "rank": rank}
        fields = {"width": self.size[0], "height": self.size[1], "people": people}
        if self.clarity is not None:
            fields["clarity"] = self.clarity
        return fields | {"focal_point": list(self.focal_point)}

    def plot(self, size: int = 1024) -> Image.Image:
        """Draws the ranked people on the image. A notebook displays a ranking this way.

        Args:
            size: The longer side of the result, in pixels.

        Returns:
            A new PIL image, with the first person in pink.

        Raises:
            UserError: The ranking has no image, or the file has changed since it was ranked.
        """
        thumbnail, boxes = drawing.make_thumbnail(self._to_record(), (size, size))
        drawing.draw_ranked_boxes(thumbnail, boxes[self.order], format_captions(self))
        return thumbnail

    def crop_box(
        self, aspect: Aspect | None = None, *, size: Size | None = None, framing: str = "largest"
    ) -> selection.CropBox:
        """Selects a crop that frames the main person.

        Args:
            aspect: The crop's width and height, as in `"9:16"`, `(9, 16)` or `9 / 16`. The default
                is that of `size`, or else 1:1.
            size: The size in pixels that it will be resized to. A zoomed crop is no smaller, unless
                the image is.
            framing: `"largest"` for the largest crop that fits, or `"upper_body"` or `"head"` to
                zoom to the main person.

        Returns:
            The crop's left, top, right and bottom, in pixels.

        Raises:
            UserError: An argument is invalid, or `size` does not have the ratio of `aspect`.
        """
        spec = parse_crop_spec(aspect, size, framing)
        return selection.select_crop_box(self.size, spec, self._to_subjects())

    def crop(
        self, aspect: Aspect | None = None, *, size: Size | None = None, framing: str = "largest"
    ) -> Image.Image:
        """Extracts `crop_box` from the image. It warns if `size` enlarges the crop.

        Args:
            aspect: The crop's width and height, as in `"9:16"`, `(9, 16)` or `9 / 16`. The default
                is that of `size`, or else 1:1.
            size: The result's size in pixels, as in `"1200x630"` or `(1200, 630)`. By default, it
                has the image's resolution.
            framing: `"largest"` for the largest crop that fits, or `"upper_body"` or `"head"` to
                zoom to the main person.

        Returns:
            An EXIF-transposed PIL image in RGB. Its `info` has any color profile and credits, which
            `save` writes, and no GPS data. An image whose tags specify another color space is
            converted to sRGB.

        Raises:
            UserError: An argument is invalid, the ranking has no image, or the file has changed.
        """
        record, spec = self._to_record(), parse_crop_spec(aspect, size, framing)
        crop_box = selection.select_crop_box(self.size, spec, self._to_subjects())
        region = encoding.CropRegion(crop_box, spec.size)
        if region.scale > 1:
            warnings.warn(
                f"The crop of {record.display_name} is enlarged {region.scale:.2f} times, as the "
                f"image has too few pixels for a size of {size}.",
                stacklevel=2,
            )
        (crop,) = encoding.extract_crops(record, [region], to_8_bit=True)
        return encoding.convert_crop_to_rgb(crop)

    def _repr_jpeg_(self) -> bytes | None:
        if self.image is None:
            return None
        return encoding.encode_crop(encoding.Crop(self.plot(640)), ".jpg")

    def _to_subjects(self) -> Subjects:
        box_kind = resolve_box_kind([self.box_kind], get_box_sizes(self.boxes))
        order = self.order
        faces = None if self.faces is None else self.faces[order]
        return Subjects(self.boxes[order], self.scores[order], box_kind, self.clarity, faces)

    def _to_record(self) -> Record:
        if self.image is None:
            raise UserError("This ranking holds no image; take it from `rank` or `rank_many`.")
        record = Record(self.image, self.boxes, as_stored=self._as_stored)
        if images.size_of(record) != self.size:
            raise UserError(
                f"{record.display_name} has changed since it was ranked; rank it again."
            )
        return record


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FrameRanking(Ranking):
    """The `Ranking` of one frame of a video. Its scores sum to 1, and its `image` is the video.

    It holds no pixels, so `plot` and `crop` decode the frame again.

    Attributes:
        frame: The frame's index, from 0.
        time: The seconds since the first frame.
        shot: The index of the shot, from 0. Each cut starts a new one.
        shot_start: The time at which the shot began.
        ids: The id of each person's track.
        still_scores: Each person's softmax probability from the most recent run of the model.
        motions: Each person's recent motion, in gray levels.
        speaking: Each person's probability of speaking, until the next ranked frame. It is NaN for
            a person who is skipped, such as the only one in view, and None if no audio is used.
    """

    frame: int
    time: float
    shot: int
    shot_start: float
    ids: Sequence[str]
    still_scores: Scores
    motions: Scores
    speaking: Scores | None = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields that `predict` writes for a frame, as JSON-serializable values."""
        fields = super().to_dict()
        still_scores = self.still_scores.tolist()
        for person, track_id, score in zip(fields["people"], self.ids, still_scores, strict=True):
            person |= {"id": track_id, "still_score": score}
        _add_known_values(fields["people"], "speaking", self.speaking)
        return {"frame": self.frame, "time": self.time, "shot": self.shot} | fields

    def _to_record(self) -> Record:
        from data_pipelines.video import decoding  # late, as images do not need PyAV

        frame = decoding.read_frame_at(paths.parse_path(str(self.image)), self.time)
        return Record(frame.pixels, self.boxes)


def _add_known_values(people: Sequence[dict[str, Any]], key: str, values: Scores | None) -> None:
    for person, value in zip(people, [] if values is None else values.tolist(), strict=False):
        if not math.isnan(value):
            person[key] = value


def format_captions(ranking: Ranking) -> list[str]:
    """Returns each person's rank as text, in the order of rank. The first also has their score."""
    first = [f"1: {score:.2f}" for score in ranking.scores[ranking.order[:1]]]
    return first + [str(rank) for rank in range(2, len(ranking.boxes) + 1)]
