"""Tests that the programs of every shipped config lower for a TPU. No TPU is required."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import build_training_model, make_random_batch, make_tiny_config

from benchmarks import programs
from point_jax.config import ModelSettings, overridden, validate_config
from point_jax.configs import read_config
from point_jax.models import cpu_kernels
from point_jax.models.build import get_abstract_variables
from point_jax.models.convolution import apply_convolution

pytestmark = pytest.mark.slow


CPU_KERNELS_FILE = Path(cpu_kernels.__file__).name
CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
# ms.py and ncaa.py have the same architecture as pod.py.
CONFIGS = sorted(
    set(CONFIG_DIRECTORY.glob("*.py")) - {CONFIG_DIRECTORY / "ms.py", CONFIG_DIRECTORY / "ncaa.py"}
)


def lower_function_for_tpu(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))
    return lowered.as_text(debug_info=True)


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_train_and_inference_programs_lower_for_tpu(file):
    config = overridden(read_config(file), {"model.weights": "random"})
    validate_config(config)
    architecture, devices = ModelSettings(**config.model), jax.devices()

    def lower_program_for_tpu(program):
        return lower_function_for_tpu(program.function, *program.arguments)

    train_program = programs.build_train_program(config, "tpu", devices, config.data.people or 20)
    train_hlo = lower_program_for_tpu(train_program)
    assert "all_reduce" in train_hlo
    assert ("bf16" in train_hlo) == (config.model.features != "tokens")  # token features are cached
    assert CPU_KERNELS_FILE not in train_hlo

    encode_program = programs.build_encode_program(architecture, "tpu", devices, config.eval.chunk)
    assert "bf16" in lower_program_for_tpu(encode_program)
    assert "bf16" not in lower_program_for_tpu(
        programs.build_relate_program(architecture, "tpu", devices)
    )


@pytest.mark.parametrize("features", ["patches", "one_pass"])
def test_float32_model_uses_highest_precision_on_tpu(features):
    changes = {"features": features, "dtype": "float32", "trunk": "resnet50"}
    model = build_training_model(make_tiny_config({"model": changes}))
    batch = make_random_batch([3], 3, features=features)
    gradient = jax.grad(lambda variables: model.apply(variables, batch).sum())
    hlo_lines = lower_function_for_tpu(gradient, get_abstract_variables(model)).splitlines()
    matmul_lines = [line for line in hlo_lines if re.search(r"stablehlo\.(convolution|dot)", line)]
    assert len(matmul_lines) > 20
    assert all(line.count("HIGHEST") == 2 for line in matmul_lines)


def test_cpu_kernels_appear_only_in_programs_for_cpu():
    model = build_training_model(make_tiny_config())
    traced = jax.jit(model.apply).trace(get_abstract_variables(model), make_random_batch([3], 3))
    for platform in ("cpu", "tpu"):
        hlo = traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)
        assert (CPU_KERNELS_FILE in hlo) == (platform == "cpu")


def test_convolve_lowers_to_platform_specific_operation():
    traced = jax.jit(apply_convolution).trace(
        np.zeros((1, 4, 4, 2), "f"), np.zeros((1, 1, 2, 3), "f")
    )
    for platform in ("cpu", "cuda", "tpu"):
        hlo = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.convolution" in hlo) == (platform != "cpu")
        assert ("stablehlo.dot_general" in hlo) == (platform == "cpu")
