"""Builds the compiled programs with which a POINT model ranks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jaxtyping import Array, Bool, Float

from data_pipelines.inputs import Slots
from point_jax.config import ModelSettings
from point_jax.models.build import Variables
from point_jax.models.point import Point
from point_jax.runtime import parallel, trace_cache


def get_sown_relations(model: Point, sown: Mapping[str, Any]) -> list[Array]:
    by_module = sown.get("intermediates", {})
    modules = (by_module.get(f"relation_{index}", {}) for index in range(len(model.relation)))
    return [module["relation"][0] for module in modules if "relation" in module]


def encode_slots(
    model: Point, variables: Variables, slots: Slots
) -> tuple[Float[Array, "slots width"], Float[Array, "images scene"], Array | None]:
    """Returns `Point.encode`'s features, and any located faces as fractions of their boxes."""
    features, sown = model.apply(variables, slots, method="encode", mutable="intermediates")
    (faces,) = sown.get("intermediates", {}).get("features", {}).get("located_faces", [None])
    return (*features, faces)  # type: ignore[misc]


def get_trace_key(architecture: ModelSettings, model: Point) -> str | None:
    """Returns the model's key in the trace cache, or None if its traces cannot be cached.

    The cache would miss edits to custom code, and `jax.export` cannot serialize fused attention.
    """
    custom_modules = (architecture.own_features, architecture.own_trunk, architecture.own_relation)
    trunks = model.features.get_trunks().values()
    is_built_in = all(type(trunk).__module__.startswith("point_jax.") for trunk in trunks)
    is_fused = any(getattr(trunk, "fused_attention", False) for trunk in trunks)
    return repr(model) if is_built_in and not is_fused and not any(custom_modules) else None


@functools.lru_cache(maxsize=8)
def build_ranking_functions(
    model: Point, trace_key: str | None, target_devices: tuple[Any, ...] | None = None
) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """Returns the jitted functions that optimize the variables, encode people, and relate them.

    Rankers of one architecture share these, so that a run's validations compile once.
    `target_devices` defaults to those of this process.
    """

    def relate_people(
        variables: Variables,
        people: Float[Array, "sets people width"],
        events: Float[Array, "sets scene"],
        mask: Bool[Array, "sets people"],
    ) -> tuple[Array, Array | None]:
        logits, sown = model.apply(
            variables, people, events, mask, method="relate", mutable="intermediates"
        )
        relations = get_sown_relations(model, sown)
        last = relations[-1].mean(axis=1) if relations else None
        return logits[..., 1] - logits[..., 0], last

    def cache_step(step: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return trace_cache.cache_trace(function, trace_key and f"{step} of {trace_key}")

    prepare = functools.partial(model.optimize_for_inference, platform=jax.default_backend())
    encode = functools.partial(encode_slots, model)
    return (
        jax.jit(cache_step("preparing", prepare)),
        parallel.map_forward(cache_step("encoding", encode), target_devices),
        jax.jit(cache_step("relating", relate_people)),
    )
