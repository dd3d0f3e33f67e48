"""Tests the benchmark harness, and that the PyTorch reference models match the JAX models."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import build_training_model, make_noise_image, require_hub_weights

from benchmarks import cases, synthetic_images
from benchmarks.harness import WorkerPool, WorkerSpec
from benchmarks.workloads import make_random_config
from data_pipelines.errors import UserError
from data_pipelines.inputs import Batch
from point_jax.config import overridden
from point_jax.models.build import get_abstract_variables
from point_jax.models.trunks.vit import Dinov2

pytestmark = pytest.mark.slow


torch = pytest.importorskip("torch")


def generate_random_variables(model):
    """Returns variables with no zeros or ones, so that every variable affects the output."""
    rng = np.random.default_rng(0)

    def sample_leaf(path, shape):
        values = rng.standard_normal(shape.shape, np.float32)
        if shape.ndim > 1:
            return values / np.float32(np.prod(shape.shape[:-1]) ** 0.5)
        return values / 10 + (path[-1].key in ("scale", "var"))

    return jax.tree.map_with_path(sample_leaf, get_abstract_variables(model))


@pytest.mark.parametrize("name", ["ncaa", "fast", "dino"])
def test_torch_reference_models_match_jax_logits(name):
    from benchmarks.torch_reference import build_reference_model

    config = make_random_config(name)
    model = build_training_model(
        overridden(config, {} if name == "ncaa" else {"model.frame_size": 112})
    )
    variables = generate_random_variables(model)
    boxes = np.array([[5.0, 9, 30, 70], [50, 20, 110, 85]])
    inputs = model.features.transform("body")(make_noise_image(90, 120), boxes)
    images, people = jax.tree.map(lambda x: x[None], tuple(inputs))
    mask = np.ones((1, 2), bool)
    actual = jax.jit(model.apply)(variables, Batch(images, people, mask, mask))
    reference_model = build_reference_model(config.model.features, variables, inputs.image)
    with torch.no_grad():
        expected = reference_model(*jax.tree.map(torch.tensor, (images, people))).numpy()
    assert np.ptp(expected, axis=1).min() > 1e-3 * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_worker_pool_isolates_startup_failure(tmp_path):
    case = cases.Case("input", "fast", image_count=3)
    synthetic_images.write_noise_image(case, tmp_path)
    valid_entry, invalid_entry = (
        WorkerSpec(entry_case, "ours", "auto", str(tmp_path))
        for entry_case in (case, cases.Case("nothing"))
    )
    with WorkerPool() as pool:
        pool.start_workers([(invalid_entry, sys.executable), (valid_entry, sys.executable)])
        with pytest.raises(UserError, match="has no attribute 'build_nothing_job'"):
            pool.acquire_worker(invalid_entry)
        assert pool.acquire_worker(valid_entry).run_trial() > 0


def test_benchmark_lists_valid_cases_for_unknown_case():
    command = [sys.executable, "-m", "benchmarks.run", "--cases=nothing"]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert process.returncode
    assert "paper-step" in process.stderr


def test_host_benchmark_times_rank_many_and_predict():
    require_hub_weights(Dinov2().named_weights["dinov2"])
    flags = ["--photos=3", "--runs=1", "--cases=rank_many,jsonl"]
    command = [sys.executable, "-m", "benchmarks.host", *flags]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    rows = [line.split("|")[2:5] for line in table.splitlines()[2:]]
    assert [case.strip() for case, _, _ in rows] == ["`rank_many`", "`jsonl`"]
    assert all(0 < float(main_ms) < float(total_ms) for _, main_ms, total_ms in rows)
