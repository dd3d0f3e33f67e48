"""Tests the relation module and its variants against a loop implementation of the equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from point_jax.models.relation import RelationModule, compute_importance_relation


def compute_reference_relation(module, params, features, event_feature):
    """Computes the module's output for one image's valid people, pair by pair, in float64."""
    params = jax.tree.map(np.float64, params)
    count, width = features.shape
    head_dim = width // module.submodules
    result = features.astype(np.float64)
    for head in range(module.submodules if count else 0):
        head_slice = slice(head * head_dim, (head + 1) * head_dim)

        def apply_linear(name, x, columns=head_slice):
            return x @ params[name]["kernel"][:, columns] + params[name]["bias"][columns]

        interaction = np.zeros((count, count))
        for j, i in np.ndindex(count, count):
            query, key = apply_linear("query", features[i]), apply_linear("key", features[j])
            if module.pair == "additive":
                pair = params["pair_kernel"][head] @ (query + key) + params["pair_bias"][head]
            else:
                pair = query @ key / np.sqrt(head_dim)
            prior = (
                max(apply_linear("prior", features[j] + event_feature, head), 0)
                if module.event == "prior"
                else 1
            )
            interaction[j, i] = max(pair, 0) * prior
        relation = scipy.special.softmax(interaction, axis=int(module.softmax_over == "receivers"))
        for j, i in np.ndindex(count, count):
            result[i, head_slice] += relation[j, i] * apply_linear("value", features[j])
        for i in range(count if module.event == "link" else 0):
            result[i, head_slice] += max(
                apply_linear("prior", features[i] + event_feature, head), 0
            ) * apply_linear("event_value", event_feature)
    return result


@pytest.mark.parametrize(
    "options",
    [
        {"submodules": 1},
        {"submodules": 4},
        {"submodules": 16},
        {"event": "none"},
        {"event": "link"},
        {"softmax_over": "senders"},
        {"pair": "dot_product"},
        {"event": "link", "softmax_over": "senders", "pair": "dot_product"},
    ],
    ids=str,
)
def test_relation_module_matches_equations_with_non_finite_padding(options):
    rng = np.random.default_rng(0)
    people = rng.normal(0, 3, (5, 6, 16)).astype(np.float32)
    event = rng.normal(0, 3, (5, 16)).astype(np.float32)
    mask = rng.permuted(np.arange(6) < np.array([[6], [4], [2], [1], [0]]), axis=1)
    people[~mask], event[4] = np.nan, np.inf
    module = RelationModule(**options)
    variables = jax.jit(module.init)(jax.random.key(0), people, event, mask)

    related = np.asarray(jax.jit(module.apply)(variables, people, event, mask))

    for image, valid_mask in enumerate(mask):
        expected = compute_reference_relation(
            module, variables["params"], people[image, valid_mask], event[image]
        )
        np.testing.assert_allclose(related[image, valid_mask], expected, atol=1e-4)
    assert not related[~mask].any()
    gradient = jax.jit(jax.grad(lambda *arguments: module.apply(*arguments).sum()))
    gradients = gradient(variables, people, event, mask)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize(
    ("softmax_over", "expected_weight"), [("receivers", 0.09), ("senders", 0.6354)]
)
def test_importance_relation_matches_paper_figure_4(softmax_over, expected_weight):
    interaction = np.full((1, 1, 4, 4), 9, np.float32)  # the last person is padding
    interaction[..., 1, :3] = [1.5, 2.5, 3.5]
    interaction[..., :3, 0] = [0.3, 1.5, 0.2]
    relation = compute_importance_relation(
        jnp.array(interaction), jnp.arange(4)[None] < 3, softmax_over
    )
    assert relation[0, 0, 1, 0] == pytest.approx(expected_weight, abs=1e-4)
