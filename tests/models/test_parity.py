"""Tests the full model against outputs recorded from the official implementation."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import build_training_model
from reference import seeded_case

from data_pipelines.errors import UserError
from data_pipelines.inputs import Slots, stack_padded
from point_jax.config import default_config, overridden
from point_jax.models.build import get_abstract_variables
from point_jax.store.torch_keys import convert_state_dict

pytestmark = pytest.mark.slow


REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
OFFICIAL_OUTPUTS = json.loads((REFERENCE_DIRECTORY / "official_outputs.json").read_text())
SLOT_COUNT = 8


@pytest.fixture(scope="module")
def model():
    released = {"submodules": 4, "modules": 2, "preprocessing": "released"}
    return build_training_model(overridden(default_config(), {"model": released}))


@pytest.fixture(scope="module")
def shapes(model):
    return get_abstract_variables(model)


@pytest.fixture(scope="module")
def state_dict():
    shapes = json.loads((REFERENCE_DIRECTORY / "official_state_dict_shapes.json").read_text())
    return {
        f"module.{name}": seeded_case.generate_tensor(name, shape) for name, shape in shapes.items()
    }


@pytest.fixture(scope="module", params=["as trained", "folded", "for a CPU"])
def forward(request, model, shapes, state_dict):
    @jax.jit
    def run_forward(variables, slots):
        people, events = model.apply(variables, slots, method="encode")
        mask = slots.person_mask[None]
        return (
            people,
            events[0],
            model.apply(variables, people[None], events, mask, method="relate")[0],
        )

    variables = convert_state_dict(state_dict, shapes, submodule_count=4)
    if request.param != "as trained":
        platform = "cpu" if request.param == "for a CPU" else None
        variables = jax.jit(functools.partial(model.optimize_for_inference, platform=platform))(
            variables
        )
    return functools.partial(run_forward, variables)


def to_pixels(normalized):
    """Inverts torchvision's normalization, so that the model's normalization is tested too."""
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    return (255 * (normalized.transpose(0, 2, 3, 1) * std + mean)).astype(np.float32)


@pytest.mark.parametrize("case", OFFICIAL_OUTPUTS["cases"], ids=lambda case: case["case"])
def test_model_outputs_match_official_implementation(forward, case):
    count = case["people"]
    inputs = seeded_case.generate_inputs(case["case"], count)
    people = {
        "interior": to_pixels(inputs["interior"]),
        "exterior": to_pixels(inputs["exterior"]),
        "cells": inputs["boxes_xyxy"],
    }
    slots = Slots(
        images={"scene": to_pixels(inputs["scene"])},
        people={name: stack_padded(rows, SLOT_COUNT) for name, rows in people.items()},
        image_mask=np.ones(1, bool),
        person_mask=np.arange(SLOT_COUNT) < count,
        image_index=np.zeros(SLOT_COUNT, int),
    )
    features, event, logits = forward(slots)
    assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
    assert_close(event[:8], case["event_feature_first_8"])
    assert_close(features[:count, :8], case["person_feature_first_8"])
    assert_close(logits[:count], case["logits"])


def test_state_dict_conversion_rejects_extra_and_missing_keys(shapes, state_dict):
    with pytest.raises(UserError, match=r"extra\.weight matches no parameter"):
        convert_state_dict(state_dict | {"module.extra.weight": np.zeros(1)}, shapes, 4)
    incomplete = {key: value for key, value in state_dict.items() if key != "module.ROIFc.bias"}
    with pytest.raises(UserError, match=r"no ROIFc\.bias"):
        convert_state_dict(incomplete, shapes, 4)
