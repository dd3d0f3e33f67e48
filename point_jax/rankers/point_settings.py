"""Converts between a POINT model's config, its stored settings, and its variables."""

from collections.abc import Mapping
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from point_jax.config import SETTINGS, ModelSettings
from point_jax.models.build import (
    Variables,
    add_external_trunks,
    build_model,
    get_external_trunk_id,
    init_random_variables,
)
from point_jax.rankers.point_programs import get_trace_key
from point_jax.runtime import trace_cache

CLARITY_KEY = "clarity"  # the key of the clarity weights among a stored model's arrays
# A stored setting: the model's rankings were verified in bfloat16, so a CPU may use it too.
SAFE_IN_BFLOAT16_KEY = "safe_in_bfloat16"


def build_stored_settings(config: ConfigDict) -> dict[str, Any]:
    """Extracts from a training config the settings that `PointRanker.restore` takes."""
    architecture = config.model.to_dict()
    architecture["weights"] = get_external_trunk_id(ModelSettings(**architecture))
    if not architecture["weights"]:  # the trained weights have replaced them
        del architecture["weights"]
    # The loss determines what logits mean: the per-image loss constrains only their differences.
    scores = "softmax" if config.train.loss == "per_image" else "sigmoid"
    return {"architecture": architecture, "scores": scores, "chunk": config.eval.chunk}


def choose_chunk(architecture: ModelSettings, stored_chunk: int, batch_size: int) -> int:
    """Returns `stored_chunk`, raised to what a device of this `batch_size` has memory for."""
    if architecture.own_trunk:  # its memory use is unknown
        return stored_chunk
    return max(stored_chunk, build_model(architecture).features.choose_chunk(batch_size))


def load_full_variables(architecture: ModelSettings, arrays: Mapping[str, Any]) -> Variables:
    """Returns the module's variables from a stored model's arrays, plus any external trunk."""
    model = build_model(architecture)
    trace_key = get_trace_key(architecture, model)
    expected = trace_cache.eval_shape_cached(
        lambda: init_random_variables(model, jax.random.key(0)), trace_key
    )
    variables = {name: tree for name, tree in arrays.items() if name != CLARITY_KEY}
    external_trunk = get_external_trunk_id(architecture)
    if external_trunk:
        variables = add_external_trunks(model, variables, external_trunk, expected)
    actual_shapes, expected_shapes = _get_shapes(variables), _get_shapes(expected)
    for path in sorted(actual_shapes | expected_shapes):
        if actual_shapes.get(path) != expected_shapes.get(path):
            raise ValueError(
                f"parameter {'/'.join(path)} has shape {actual_shapes.get(path)}, but model.json "
                f"expects {expected_shapes.get(path)}"
            )
    return variables


def parse_architecture(settings: Mapping[str, Any]) -> ModelSettings:
    """Returns the validated architecture in a model's stored `settings`."""
    values = {
        name: SETTINGS[f"model.{name}"].parse_value(f"model.{name}", value)
        for name, value in settings["architecture"].items()
    }
    return ModelSettings(**values)


def _get_shapes(variables: Variables) -> dict[tuple[str, ...], tuple[int, ...]]:
    return {path: array.shape for path, array in flatten_dict(variables).items()}
