"""Tests PersonRank's power iteration against a direct solve and against networkx."""

import networkx
import numpy as np
import pytest

from point_jax.rankers.personrank.iteration import Graph, iterate_scores, run_power_iteration


def solve_linear_system(graph, alpha):
    messages, node_count = graph.messages, len(graph.messages)
    transitions = np.array(
        [row / row.sum() if row.any() else np.ones(node_count) / node_count for row in messages]
    )
    prior = np.full(node_count, (1 - alpha) / node_count) + alpha * graph.regional
    return np.linalg.solve(np.eye(node_count) - alpha * transitions.T, prior)


def make_random_graph(node_count, rng, hyper_edges=True):
    """Returns a sparse graph that includes dangling nodes, which have no outgoing weight."""
    messages = rng.random((node_count, node_count)) * (rng.random((node_count, node_count)) < 0.4)
    messages[rng.random(node_count) < 0.3] = 0
    return Graph(messages, rng.normal(size=node_count) if hyper_edges else 0.0)


@pytest.mark.parametrize("alpha", [0.01, 0.85, 0.99])
def test_power_iteration_matches_direct_solve(alpha):
    rng = np.random.default_rng(0)
    graphs = [
        make_random_graph(node_count, rng)
        for node_count in [1, 2, 1000, 8, 9, *rng.integers(3, 17, 300)]
    ]
    for graph, scores in zip(graphs, run_power_iteration(graphs, alpha), strict=True):
        expected = solve_linear_system(graph, alpha)
        np.testing.assert_allclose(scores, expected, atol=2e-4 * np.abs(expected).sum())


def test_power_iteration_without_hyper_edges_matches_pagerank():
    rng = np.random.default_rng(1)
    graphs = [make_random_graph(node_count, rng, hyper_edges=False) for node_count in range(1, 17)]
    for graph, scores in zip(graphs, run_power_iteration(graphs, 0.85), strict=True):
        reference_graph = networkx.from_numpy_array(graph.messages, create_using=networkx.DiGraph)
        expected = networkx.pagerank(reference_graph, 0.85, tol=1e-12, max_iter=1000)
        np.testing.assert_allclose(scores, list(expected.values()), atol=1e-5)


@pytest.mark.parametrize("weight", [0, 0.3])
@pytest.mark.parametrize("node_count", [1, 7])
def test_power_iteration_scores_identical_nodes_equally(node_count, weight):
    (scores,) = run_power_iteration([Graph(np.full((node_count, node_count), weight))], 0.85)
    np.testing.assert_allclose(scores, 1 / node_count, rtol=1e-5)
    assert len(set(scores)) == 1


def test_batched_power_iteration_ignores_padding_values():
    rng = np.random.default_rng(2)
    messages, regional = rng.random((3, 4, 6, 6), "f"), rng.normal(size=(3, 4, 6))
    mask = rng.permuted(np.arange(6) < np.array([6, 3, 0]).reshape(3, 1, 1), axis=2).repeat(4, 1)
    messages[~(mask[..., None] & mask[..., None, :])], regional[~mask] = np.nan, np.inf
    scores = np.asarray(iterate_scores(messages, regional, mask)[0])
    assert not scores[~mask].any()
    for index in np.ndindex(2, 4):
        is_valid = mask[index]
        graph = Graph(messages[index][is_valid][:, is_valid], regional[index][is_valid])
        np.testing.assert_allclose(
            scores[index][is_valid], solve_linear_system(graph, 0.85), atol=1e-4
        )


def test_power_iteration_stops_at_tolerance_or_max_iterations():
    ring, prior, mask = np.roll(np.eye(5), 1, axis=1), np.arange(5.0), np.ones(5, bool)
    loose_iterations, tight_iterations = (
        iterate_scores(ring, prior, mask, tolerance=tolerance)[1] for tolerance in (1e-2, 1e-5)
    )
    assert 1 < loose_iterations < tight_iterations < 100
    assert iterate_scores(ring, prior, mask, max_iterations=3)[1] == 3
