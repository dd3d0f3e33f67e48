"""Ranks images with POINT: people are encoded in fixed chunks, then related in padded sets."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from data_pipelines import images
from data_pipelines.boxes import Boxes, BoxKind, convert_from_box_fractions
from data_pipelines.datasets.feature_cache import FeatureCache
from data_pipelines.errors import UserError
from data_pipelines.inputs import Batch, Inputs, Slots, stack_padded
from data_pipelines.packing import dispatch_by_shape
from data_pipelines.records import ImageSource, Record
from data_pipelines.utils.prefetch import map_batches, map_in_threads
from point_jax.config import ModelSettings
from point_jax.models.build import Variables, build_model
from point_jax.probabilities import ACTIVATIONS, compute_confidence_penalties
from point_jax.rankers import clarity
from point_jax.rankers.base import RANKERS, Ranker, RankerContext
from point_jax.rankers.encoding import EncodedImage, encode_images
from point_jax.rankers.point_programs import (
    build_ranking_functions,
    encode_slots,
    get_sown_relations,
    get_trace_key,
)
from point_jax.rankers.point_settings import (
    CLARITY_KEY,
    SAFE_IN_BFLOAT16_KEY,
    build_stored_settings,
    choose_chunk,
    load_full_variables,
    parse_architecture,
)
from point_jax.results import Ranking, Scores
from point_jax.runtime import devices, parallel

__all__ = ["PointRanker"]

# Maps a padded set size to its batch size. `relate` is compiled only for these shapes.
SET_SHAPES = {16: 8, 64: 2, 256: 1, 1024: 1}
_MASKED_LOGIT = -1e4


class _ImageInfo(NamedTuple):
    display_name: str
    boxes: Boxes
    size: tuple[int, int]
    confidence: Scores | None


class _RelationOutput(NamedTuple):
    log_odds: Float[Array, "sets people"]
    relation: Float[Array, "sets people people"] | None


@RANKERS.register("point")
class PointRanker(Ranker):
    """Ranks with POINT or the one-pass model, and exposes the model for inspection.

    Attributes:
        module: The Flax module. `module.apply(variables, batch)` returns logits of shape
            `[images, people, 2]`, of which the second is for "important".
        transform: Computes the module's inputs from an image and its boxes.
        variables: The trained variables.
        confidence_weight: The weight of the logarithm of a box's confidence in its logit.
    """

    setting_prefixes = ("model", "train")

    def __init__(
        self,
        architecture: ModelSettings,
        variables: Variables,
        box_kind: BoxKind,
        scores: str = "sigmoid",
        chunk: int = 32,
        clarity_weights: clarity.Weights | None = None,
        feature_cache: FeatureCache | None = None,
        context: RankerContext | None = None,
    ) -> None:
        """With `feature_cache`, it ranks only the cached images, and needs no trunk."""
        super().__init__(context)
        if architecture.detector:
            self.detectors = self.detectors.copy_with_default(architecture.detector)
        self.confidence_weight = architecture.confidence_weight
        self.locates_faces = bool(architecture.face_locator_width)
        self._clarity_weights = clarity_weights
        self._feature_cache = feature_cache
        self.module = build_model(architecture, jax.default_backend())
        self._trained_variables = variables
        self.box_kind = box_kind
        self.transform = self.module.features.transform(box_kind)
        self._shapes = self.module.features.list_chunk_shapes(chunk)
        if devices.choose_batch_size() > 1:
            self.batch_size = self._shapes[-1].images * parallel.get_local_device_count()
        self._probabilities = ACTIVATIONS[scores]
        trace_key = get_trace_key(architecture, self.module)
        try:
            optimize, self._encode, self._relate = build_ranking_functions(self.module, trace_key)
        except TypeError:  # a custom module with a list or an array as a field is unhashable
            build_uncached = build_ranking_functions.__wrapped__
            optimize, self._encode, self._relate = build_uncached(self.module, trace_key)
        self._variables = optimize(parallel.replicate_tree(variables))

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: dict[str, Any], box_kind: BoxKind
    ) -> Self:
        architecture = parse_architecture(settings)
        is_safe = architecture.dtype == "auto" and settings.get(SAFE_IN_BFLOAT16_KEY)
        if is_safe and jax.default_backend() == "cpu" and devices.has_cpu_bfloat16():
            architecture = dataclasses.replace(architecture, dtype="bfloat16")
        variables = load_full_variables(architecture, arrays)
        chunk = settings.get("chunk_override") or choose_chunk(
            architecture, settings["chunk"], devices.choose_batch_size()
        )
        scores = settings["scores"]
        return cls(
            architecture,
            variables,
            box_kind,
            scores,
            chunk,
            arrays.get(CLARITY_KEY),
            context=settings.get("context"),
        )

    @classmethod
    def from_config(
        cls,
        config: ConfigDict,
        variables: Variables,
        box_kind: BoxKind,
        feature_cache: FeatureCache | None = None,
        context: RankerContext | None = None,
    ) -> Self:
        """Returns the ranker of a model that is trained with `config`."""
        settings = build_stored_settings(config)
        return cls(
            parse_architecture(settings),
            variables,
            box_kind,
            settings["scores"],
            settings["chunk"],
            feature_cache=feature_cache,
            context=context,
        )

    @functools.cached_property
    def variables(self) -> Variables:
        """The trained variables. Ranking itself uses an optimized copy."""
        return jax.device_put(self._trained_variables)

    def score_image(
        self, variables: Variables, inputs: Inputs, mask: Bool[Array, " people"]
    ) -> dict[str, Array]:
        """Returns the `scores`, the `logits`, and any `clarity` and `faces`, as a pure function.

        People outside `mask` get a score of 0, and do not affect the others. The faces are in
        fractions of the people's boxes.
        """
        count = inputs.person_count
        all_valid = jnp.ones(count, bool)
        image = jax.tree.map(lambda array: array[None], inputs.image)
        slots = Slots(image, inputs.people, jnp.ones(1, bool), all_valid, jnp.zeros(count, int))
        encoded: Any = encode_slots(self.module, variables, slots)
        people, events, faces = encoded
        class_logits: Any = self.module.apply(
            variables, people[None], events, mask[None], method="relate"
        )
        logits: Any = jnp.where(mask, class_logits[0, :, 1] - class_logits[0, :, 0], _MASKED_LOGIT)
        scores = jnp.where(mask, self._probabilities(logits), 0)
        results: dict[str, Any] = {"scores": scores, "logits": logits}
        if faces is not None and self.box_kind == "body":
            results["faces"] = faces
        if self._clarity_weights:
            clarity_inputs = clarity.ClarityInputs(logits, people, events[0], cast(Any, mask))
            clarity_value = clarity.predict_clarity(clarity_inputs, self._clarity_weights)
            results[CLARITY_KEY] = clarity_value * mask.any()
        return results

    def batch(self, image: ImageSource, boxes: ArrayLike) -> Batch:
        """Computes the module's input for one image, as ranking would.

        Args:
            image: A path, a file's bytes, a PIL image or an RGB uint8 array.
            boxes: Left, top, right and bottom of each person, in pixels.

        Returns:
            A batch of one image. Its pixels are floats from 0 to 255, so that they have gradients.

        Raises:
            UserError: The image or a box is invalid, or there are no boxes.
        """
        _, inputs = self._prepare_image(Record(image, boxes))  # type: ignore[arg-type]
        if inputs is None:
            raise UserError("A batch needs at least one box.")

        def add_batch_axis(array: np.ndarray) -> np.ndarray:
            return array[None].astype(np.float32 if array.dtype == np.uint8 else array.dtype)

        all_valid = np.ones((1, inputs.person_count), bool)
        image_inputs, people = jax.tree.map(add_batch_axis, tuple(inputs))
        return Batch(image_inputs, people, mask=all_valid, labels=~all_valid)

    def relations(self, batch: Batch) -> Float[np.ndarray, "images modules r people people"]:
        """Computes the relation weights of every module and submodule.

        Args:
            batch: The result of the method `batch`.

        Returns:
            The weight from each person (next to last axis) to each (last axis).

        Raises:
            UserError: The model has no module that sows `relation`.
        """
        _, sown = self.module.apply(self.variables, batch, mutable="intermediates")
        relations = get_sown_relations(self.module, sown)
        if not relations:
            raise UserError("This model has no relation module that sows `relation`.")
        return np.stack(relations, axis=1)

    def rank_each(self, records: Iterable[Record | UserError]) -> Iterator[Ranking | UserError]:
        for rankings in map_batches(self._dispatch_relation, self.encode_records(records)):
            yield from rankings

    def encode_records(
        self, records: Iterable[Record | UserError]
    ) -> Iterator[list[EncodedImage[_ImageInfo] | UserError]]:
        """Yields the images' features before the relation modules, in groups."""
        encode = functools.partial(self._encode, self._variables)
        prepared = map_in_threads(self._prepare_image, records, self.batch_size)
        return encode_images(prepared, encode, self._shapes)

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        return self.transform.scale_needed(boxes, width, height)

    def _prepare_image(self, record: Record) -> tuple[_ImageInfo, Inputs | None]:
        if self._feature_cache:
            full_boxes, size = record.boxes, images.size_of(record)
            inputs = self._feature_cache.read_features(record) if len(full_boxes) else None
        else:
            pixels, boxes, full_boxes, size, _ = images.load_image(record, self.scale_needed)
            inputs = self.transform(pixels, boxes) if len(boxes) else None
        confidence = record.get_numeric_field("confidence") if self.confidence_weight else None
        return _ImageInfo(record.display_name, full_boxes, size, confidence), inputs

    def _dispatch_relation(
        self, batch: Sequence[EncodedImage[_ImageInfo] | UserError]
    ) -> Iterator[Ranking | UserError]:
        """Dispatches the relation modules on `batch`. Iterating the result blocks on the device."""

        def get_set_size(item: EncodedImage[_ImageInfo] | UserError) -> int | None:
            if isinstance(item, UserError) or not item.person_count:
                return None
            return min(size for size in SET_SHAPES if size >= item.person_count)

        def dispatch_sets(size: int, items: list[EncodedImage[_ImageInfo]]) -> _RelationOutput:
            set_count = SET_SHAPES[size]
            people = stack_padded([item.people for item in items], set_count, size)
            events = stack_padded([item.event for item in items], set_count)
            masks = [np.ones(item.person_count, bool) for item in items]
            mask = stack_padded(masks, set_count, size)
            return _RelationOutput(*self._relate(self._variables, people, events, mask))

        outputs = dispatch_by_shape(batch, get_set_size, SET_SHAPES.__getitem__, dispatch_sets)
        return (
            item if isinstance(item, UserError) else self._to_ranking(item, outputs.get(index))
            for index, item in enumerate(batch)
        )

    def _to_ranking(
        self, encoded: EncodedImage[_ImageInfo], output: tuple[_RelationOutput, int] | None
    ) -> Ranking | UserError:
        info = encoded.metadata
        clarity_value = 0.0 if self._clarity_weights else None
        faces = info.boxes if self.box_kind == "face" else None
        if output is None:  # the image has no people
            empty = np.zeros(0), np.zeros(0, np.float32)
            faces = info.boxes if self.locates_faces else faces
            return Ranking(info.boxes, *empty, info.size, clarity=clarity_value, faces=faces)
        if faces is None and encoded.faces is not None:
            faces = convert_from_box_fractions(encoded.faces, info.boxes)
        related, row = output
        log_odds = np.asarray(related.log_odds)  # JAX caches the host copy
        count = len(info.boxes)
        log_odds = log_odds[row, :count]
        if not np.isfinite(log_odds).all():
            return UserError(
                f"The model's scores for {info.display_name} are not finite: its training "
                "diverged. Train it again with a lower config.train.learning_rate."
            )
        if info.confidence is not None:
            penalties = self.confidence_weight * compute_confidence_penalties(info.confidence)
            log_odds = log_odds - penalties.astype(np.float32)
        logits64 = log_odds.astype(np.float64)
        scores = self._probabilities(logits64)
        relation = None
        if related.relation is not None:
            relation = np.asarray(related.relation)[row, :count, :count].copy()
        if self._clarity_weights:
            clarity_inputs = clarity.ClarityInputs(logits64, encoded.people, encoded.event)
            clarity_value = float(clarity.predict_clarity(clarity_inputs, self._clarity_weights))
        return Ranking(
            info.boxes, scores, log_odds, info.size, relation, clarity_value, faces=faces
        )
