"""Builds a model and its variables from the settings."""

import math
from typing import Any

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from data_pipelines.errors import UserError
from data_pipelines.inputs import Batch, stack_padded_by_name
from point_jax.config import ModelSettings
from point_jax.models.features import Features, get_child_variables
from point_jax.models.features.face_locator import FaceLocator
from point_jax.models.features.one_pass import FrameFeatures
from point_jax.models.features.patches import PatchFeatures
from point_jax.models.features.tokens import TokenFeatures
from point_jax.models.point import Point
from point_jax.models.relation import RelationModule
from point_jax.models.trunks.base import TokenTrunk, Trunk, TrunkOptions, build_trunk
from point_jax.runtime import devices

Variables = dict[str, Any]

_STORED_COLLECTIONS = flax.core.DenyList(("intermediates", "losses"))


def build_model(
    settings: ModelSettings, platform: str = "cpu", axis_name: str | None = None
) -> Point:
    """Builds the Flax module.

    Args:
        settings: The architecture, as in `ModelSettings(**config.model)`.
        platform: "cpu", "gpu" or "tpu", which decides what a `dtype` of "auto" means, whether
            attention is fused, and how many images a transformer ranks at once.
        axis_name: The axis of devices over which training shares batch statistics.
    """
    variant: Any = (settings.event, settings.pair, settings.softmax_over)
    relation = settings.own_relation or RelationModule(settings.submodules, *variant)
    # Clones have separate weights.
    return Point(
        features=settings.own_features or _build_features(settings, platform, axis_name),
        relation=tuple(relation.clone() for _ in range(settings.modules)),
        classifier_width=settings.classifier_width,
        axis_name=axis_name,
    )


def resolve_dtype(name: str, platform: str) -> np.dtype:
    """Returns the dtype that the setting `name`, such as "auto", means on `platform`."""
    if name == "auto":
        name = "bfloat16" if devices.has_bfloat16(platform) else "float32"
    return jnp.dtype(name)


def get_abstract_variables(model: Point) -> Variables:
    """Returns the shapes and dtypes of the model's variables."""
    return jax.eval_shape(lambda: init_random_variables(model, jax.random.key(0)))


def initialize_variables(model: Point, weights: str, seed: int) -> Variables:
    """Returns variables to train: the trunks' from `weights`, and the others at random."""
    pretrained = _load_pretrained(model, weights, get_abstract_variables(model))

    @jax.jit  # eliminates the forward pass, and the sampling of pretrained variables
    def sample_variables(key: jax.Array) -> dict[tuple[str, ...], jax.Array]:
        sampled = flatten_dict(init_random_variables(model, key))
        return {path: value for path, value in sampled.items() if path not in pretrained}

    return unflatten_dict(sample_variables(jax.random.key(seed)) | pretrained)


def get_external_trunk_id(settings: ModelSettings) -> str | None:
    """Returns the pinned hub name of a frozen trunk that a model references instead of storing."""
    if settings.features != "tokens" or settings.own_trunk or settings.own_features:
        return None
    features = _build_features(settings, "cpu", None)
    (trunk,) = features.get_trunks().values()
    return trunk.named_weights.get(settings.weights) if features.frozen_as else None


def strip_trunks(model: Point, variables: Variables) -> Variables:
    """Returns `variables` without the trunks', as a model with an external trunk stores them."""
    trunks = {("features", name) for name in model.features.get_trunks()}
    flat = flatten_dict(variables)
    return unflatten_dict({path: value for path, value in flat.items() if path[1:3] not in trunks})


def add_external_trunks(
    model: Point, variables: Variables, weights: str, shapes: Variables
) -> Variables:
    """Adds the external trunk's `weights` to `variables`. `shapes` are those of the full model."""
    try:
        return unflatten_dict(flatten_dict(variables) | _load_pretrained(model, weights, shapes))
    except UserError as error:
        name, _, revision = weights.partition("@")
        raise UserError(
            f"The model's trunk, {name}, could not be downloaded or read. Check the network, or "
            f"run `hf download {name} model.safetensors --revision={revision}` elsewhere, and "
            "point HF_HOME at a copy of that machine's ~/.cache/huggingface."
        ) from error


def _load_pretrained(model: Point, weights: str, shapes: Variables) -> dict[tuple[str, ...], Any]:
    feature_shapes = get_child_variables("features", shapes)
    pretrained = {}
    for trunk in model.features.get_trunks():
        loaded = model.features.load_pretrained(trunk, weights, feature_shapes, "model.weights")
        for (collection, *path), value in loaded.items():
            pretrained[collection, "features", *path] = value
    return pretrained


def _build_features(settings: ModelSettings, platform: str, axis_name: str | None) -> Features:
    options = TrunkOptions(
        settings.trunk,
        settings.trunk_width,
        settings.stages,
        settings.frozen_stages,
        live_norm=settings.batch_norm == "live",
        axis_name=axis_name,
    )
    trunk = settings.own_trunk or build_trunk(options)
    if not (isinstance(trunk, Trunk) and hasattr(trunk, "stride")):
        raise UserError(
            "config.model.own_trunk must be a point_jax.models.trunks.base.Trunk with a stride."
        )
    cues = settings.cues
    dtype = resolve_dtype(settings.dtype, platform)
    trunk = trunk.adapt_to_device(platform, dtype)
    if settings.features == "one_pass":
        return FrameFeatures(
            trunk, settings.frame_size, cues, settings.width, settings.dropout, dtype
        )
    if settings.features == "tokens":
        if not isinstance(trunk, TokenTrunk):
            raise UserError("tokens features need a transformer, such as model.trunk=dinov2_small.")
        locator = FaceLocator(settings.face_locator_width) if settings.face_locator_width else None
        shared = (trunk, settings.frame_size, cues, settings.width, settings.dropout, dtype)
        return TokenFeatures(*shared, platform, settings.centering, locator)
    return PatchFeatures(
        interior_trunk=trunk.clone() if "interior" in cues else None,
        exterior_trunk=trunk.clone() if "exterior" in cues else None,
        scene_trunk=trunk.clone() if settings.event != "none" else None,
        patch_size=settings.patch_size,
        released=settings.preprocessing == "released",
        location_widths=_get_location_widths(settings, trunk.stride) if "location" in cues else (),
        person_widths=settings.person_widths,
        event_width=settings.event_width,
        width=settings.width,
        dropout=settings.dropout,
        dtype=dtype,
    )


def _get_location_widths(settings: ModelSettings, stride: int) -> tuple[int, ...]:
    """Returns one width for each time that a trunk of `stride` halves the patch."""
    halvings = max(round(math.log2(stride)), 1)
    if len(settings.location_widths) < halvings:
        raise UserError(
            f"config.model.location_widths is {settings.location_widths}; it must hold {halvings} "
            f"widths for a trunk of stride {stride}."
        )
    return settings.location_widths[:halvings]


def init_random_variables(model: Point, key: jax.Array) -> Variables:
    """Returns the variables as Flax initializes them."""
    transform = model.features.transform("body")
    image, people = transform(np.zeros((8, 8, 3), np.uint8), np.array([[2.0, 2, 6, 6]]))
    mask = np.ones((1, 1), bool)
    images, people = stack_padded_by_name([image], 1), stack_padded_by_name([people], 1, 1)
    batch = Batch(images, people, mask=mask, labels=mask)
    return dict(model.init(key, batch, mutable=_STORED_COLLECTIONS))
