"""Tests model variants: subsets of cues, and the number of relation modules."""

import jax
import numpy as np
import pytest
from helpers import build_training_model, make_random_batch, make_tiny_config
from test_relation import compute_reference_relation

from point_jax.models.build import initialize_variables
from point_jax.models.relation import RelationModule

pytestmark = pytest.mark.slow


INPUT_KEY_BY_CUE = {
    "patches": {"interior": "interior", "exterior": "exterior", "location": "cells"},
    "one_pass": {"interior": "interior", "exterior": "exterior", "location": "geometry"},
}


def build_initialized_model(values):
    config = make_tiny_config(values)
    model = build_training_model(config)
    return model, jax.device_get(initialize_variables(model, config.model.weights, seed=0))


@pytest.mark.parametrize(
    ("features", "cues"),
    [
        ("patches", ("interior",)),
        ("patches", ("interior", "location")),
        ("patches", ("location",)),
        ("one_pass", ("exterior", "location")),
        ("one_pass", ("interior",)),
    ],
)
def test_model_depends_only_on_configured_cues(features, cues):
    model, variables = build_initialized_model(
        {"model.features": features, "model.cues": cues, "model.event": "none"}
    )
    batch, other = (make_random_batch([3], 4, seed, features) for seed in (0, 1))
    forward = jax.jit(model.apply)
    logits = forward(variables, batch)
    for cue, name in INPUT_KEY_BY_CUE[features].items():
        changed = batch._replace(people=batch.people | {name: other.people[name]})
        assert np.array_equal(forward(variables, changed), logits) == (cue not in cues), cue
    trunks = {name for name in variables["params"]["features"] if name.endswith("_trunk")}
    expected = {f"{cue}_trunk" for cue in cues if cue != "location"}
    assert trunks == (expected if features == "patches" else {"frame_trunk"})


@pytest.mark.parametrize("modules", [0, 3])
def test_model_with_zero_or_stacked_modules_matches_equations(modules):
    options = {"event": "link", "pair": "dot_product", "softmax_over": "senders"}
    model, variables = build_initialized_model({"model": options | {"modules": modules}})
    rng = np.random.default_rng(0)
    people, event = rng.normal(size=(1, 5, 8)).astype("f"), rng.normal(size=(1, 8)).astype("f")
    logits = jax.jit(model.apply, static_argnames="method")(
        variables, people, event, np.arange(5)[None] < 4, method="relate"
    )

    params, activations = variables["params"], people[0, :4]
    for module in range(modules):
        activations = compute_reference_relation(
            RelationModule(2, **options), params[f"relation_{module}"], activations, event[0]
        )
    # Batch norm at initialization.
    for layer, gain in (
        ("hidden", (1 + 1e-5) ** -0.5),
        ("logits", 1),
    ):
        activations = gain * (
            activations @ params["classifier"][layer]["kernel"]
            + params["classifier"][layer]["bias"]
        )
    np.testing.assert_allclose(logits[0, :4], activations, atol=1e-4)
