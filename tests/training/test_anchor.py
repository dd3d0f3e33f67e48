"""Tests the penalty toward a parent's weights, and the comparison with the parent."""

import dataclasses

import numpy as np
import optax
import pytest

from point_jax import metrics
from point_jax.config import TrainSettings
from point_jax.training.anchor import compute_anchor
from point_jax.training.optimizer import build_optimizer


def test_anchored_sgd_converges_to_penalized_minimum():
    initial, target = np.array([1.0, -2.0], np.float32), np.array([5.0, 2.0], np.float32)
    settings = dataclasses.replace(TrainSettings(), anchor=3.0, weight_decay=0.0)
    optimizer = build_optimizer(settings, lambda _: 0.1, lambda _: "new")
    params = {"weight": initial}
    state = optimizer.init(params)
    for _ in range(40):
        updates, state = optimizer.update({"weight": params["weight"] - target}, state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(params["weight"], (target + 3 * initial) / 4, atol=1e-3)


def test_anchor_grows_with_agreement_and_shrinks_with_images():
    assert compute_anchor(-1, 30) == compute_anchor(0, 30) < compute_anchor(0.6, 30)
    assert compute_anchor(1, 30) == 1000 * compute_anchor(0, 30)
    assert compute_anchor(1, 10_000) == pytest.approx(compute_anchor(0, 10_000), rel=0.1)


@pytest.mark.parametrize(
    ("ranks", "parent_ranks", "gain", "verdict"),
    [
        ([1] * 8, [2] * 6 + [1] * 2, 56.25, "beats"),
        ([2] * 8, [1] * 8, -75, "is worse than"),
        ([1, 2] * 4, [2, 1] * 4, 0, "is not clearly better or worse than"),
        ([1], [2], 75, "is not clearly better or worse than"),
    ],
)
def test_verdict_follows_paired_interval(ranks, parent_ranks, gain, verdict):
    def make_results(ranks):
        unlabelled = metrics.ImageResult(np.zeros(0, bool), 0)
        return [unlabelled, *(metrics.ImageResult(np.arange(1, 4) == rank, 1) for rank in ranks)]

    comparison = metrics.compare_results(make_results(ranks), make_results(parent_ranks))
    assert comparison["gain"] == pytest.approx(gain)
    line = metrics.format_parent_comparison(comparison | {"model": "bodies"})
    assert line.startswith(f"The model {verdict} its parent, bodies")
