"""Extracts the fixed features on which the fitted methods operate."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from data_pipelines import images
from data_pipelines.boxes import Boxes, BoxKind, get_box_centers, get_box_sizes, normalize_boxes
from data_pipelines.errors import UserError
from data_pipelines.images.resize import BilinearCropper
from data_pipelines.inputs import Inputs
from data_pipelines.records import PERSON_FIELDS, Record
from data_pipelines.utils.prefetch import map_in_threads
from point_jax.models.build import Variables
from point_jax.rankers.encoding import EncodedImage, encode_images
from point_jax.rankers.fitted import deep, measures

__all__ = ["ImageFeatures"]

Rows = Float[np.ndarray, "people width"]

# The paper says only that there are seven, for saliency, location and density.
SPATIAL_MEASURES = ("scale", "aspect", "sharpness", "to_centre", "aside", "down", "density")


@dataclasses.dataclass(frozen=True)
class ImageFeatures:
    """The features of an image's people, without its pixels.

    Attributes:
        record: The people, with clipped boxes.
        size: The image's width and height.
        measures: Each person's geometric measures and optional fields, by name.
        deep: Each person's backbone features, by cue.
        spatial: The names of the measures that make up the spatial cue.
        scene: The backbone's feature of the full image, if it was requested.
    """

    record: Record
    size: tuple[int, int]
    measures: dict[str, Float[np.ndarray, " people"]] = dataclasses.field(default_factory=dict)
    deep: dict[str, Rows] = dataclasses.field(default_factory=dict)
    spatial: Sequence[str] = SPATIAL_MEASURES
    scene: Float[np.ndarray, " width"] = dataclasses.field(default_factory=lambda: np.zeros(0))

    def __len__(self) -> int:
        return len(self.record.boxes)

    def get_cue_features(self, name: str) -> Rows:
        """Returns the feature φ of one of PersonRank's four cues."""
        if name == "spatial":
            return self.stack_measures(self.spatial)
        return self._compute_attention_features() if name == "attention" else self.deep[name]

    def stack_measures(self, names: Sequence[str]) -> Rows:
        return np.column_stack([self.measures[name] for name in names])

    def _compute_attention_features(self) -> Rows:
        """Returns the position (x, 1/height) and the gaze, which is zero without a yaw.

        The depth grows away from the camera, so a yaw of 0 points down that axis.
        """
        boxes = normalize_boxes(self.record.boxes, self.size)
        yaw = np.radians(self.measures["yaw"])
        gaze = np.nan_to_num([np.sin(yaw), -np.cos(yaw)])
        x, depth = get_box_centers(boxes)[:, 0], 1 / get_box_sizes(boxes)[:, 1]
        return np.column_stack([x, depth, *gaze])


class FeatureExtractor:
    """Measures each person's geometry, and extracts the deep cues among `cues`.

    Attributes:
        settings: The backbone of the deep cues.
        weights: Its variables. They are empty if no cue is deep.
        spatial: The measures that make up the spatial cue.
    """

    def __init__(
        self,
        settings: deep.DeepSettings,
        box_kind: BoxKind,
        cues: Sequence[str],
        weights: Variables,
        spatial: Sequence[str] = SPATIAL_MEASURES,
    ) -> None:
        self.spatial = spatial
        self.settings = settings
        self.box_kind = box_kind
        self.weights = weights
        self._cues = deep.select_deep_cues(cues)
        if self._cues:
            features = deep.build_features(settings, self._cues, deep.SCENE in cues)
            self._transform = features.transform(box_kind)
            self._encode = deep.build_encoder(features, weights)
            self._shapes = features.list_chunk_shapes(settings.chunk)

    @classmethod
    def from_config(cls, config: ConfigDict, box_kind: BoxKind, cues: Sequence[str] = ()) -> Self:
        """Returns an extractor with the backbone and the weights that `config.personrank` names."""
        settings = deep.DeepSettings.from_config(config)
        weights = {}
        if deep_cues := deep.select_deep_cues(cues):
            weights = deep.initialize_weights(deep.build_features(settings, deep_cues), config)
        return cls(settings, box_kind, cues, weights)

    def __call__(
        self, records: Iterable[Record | UserError]
    ) -> Iterator[ImageFeatures | UserError]:
        prepared = map_in_threads(self._prepare_image, records)
        if not self._cues:
            return (item if isinstance(item, UserError) else item[0] for item in prepared)
        encoded = encode_images(prepared, self._encode, self._shapes)
        return map(self._attach_deep_cues, itertools.chain.from_iterable(encoded))

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        deep_scale = self._transform.scale_needed(boxes, width, height) if self._cues else 0
        return max(measures.get_required_scale(boxes, width, height), deep_scale)

    def _prepare_image(self, record: Record) -> tuple[ImageFeatures, Inputs | None]:
        loaded = images.load_image(record, self.scale_needed)
        clipped = dataclasses.replace(record, image=b"", boxes=loaded.full_boxes)
        if not len(loaded.boxes):
            return ImageFeatures(clipped, loaded.size), None
        fields = {field: record.get_numeric_field(field) for field in PERSON_FIELDS}
        measured = measures.compute_measures(loaded, BilinearCropper(loaded.pixels))
        inputs = self._transform(loaded.pixels, loaded.boxes) if self._cues else None
        return ImageFeatures(clipped, loaded.size, measured | fields, spatial=self.spatial), inputs

    def _attach_deep_cues(
        self, encoded: EncodedImage[ImageFeatures] | UserError
    ) -> ImageFeatures | UserError:
        if isinstance(encoded, UserError):
            return encoded
        if encoded.person_count:
            parts = np.split(encoded.people.copy(), len(self._cues), axis=1)
            encoded.metadata.deep.update(zip(self._cues, parts, strict=True))
            return dataclasses.replace(encoded.metadata, scene=encoded.event)
        return encoded.metadata
