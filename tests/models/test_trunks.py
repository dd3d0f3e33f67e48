"""Tests the trunks (backbones) and their weight loading against torchvision."""

import re

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from helpers import build_training_model, make_tiny_config

from data_pipelines.errors import UserError
from point_jax.models.build import initialize_variables
from point_jax.models.layers import MaskedBatchNorm
from point_jax.models.pooling import max_pool
from point_jax.models.trunks.resnet import ResNet
from point_jax.models.trunks.weights import convert_parameter

pytestmark = pytest.mark.slow


torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")


def get_state_arrays(network):
    return {key: value.numpy().copy() for key, value in network.state_dict().items()}


def convert_to_flax(state, shapes):
    flat = flatten_dict(shapes)
    return unflatten_dict(
        {
            path: convert_parameter(state, [ResNet().weight_key(path[1:])], leaf.shape)
            for path, leaf in flat.items()
        }
    )


@pytest.mark.parametrize(("variant", "stages"), [("resnet18", 4), ("resnet50", 2)])
def test_resnet_training_mode_matches_torchvision_on_unmasked_rows(variant, stages):
    torch.manual_seed(0)
    network = getattr(torchvision.models, variant)()
    x = np.random.default_rng(0).normal(size=(6, 72, 72, 3)).astype(np.float32)
    mask = np.array([1, 1, 0, 1, 1, 0], bool)
    trunk = ResNet(variant, stages=stages)
    shapes = jax.eval_shape(trunk.init, jax.random.key(0), x, mask)
    variables = convert_to_flax(get_state_arrays(network), shapes)

    layers = torch.nn.Sequential(*list(network.children())[: 4 + stages])
    expected = layers(torch.tensor(x[mask]).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).detach()
    apply_trunk = jax.jit(lambda *arguments: trunk.apply(*arguments, True, mutable="batch_stats"))
    actual, updated = apply_trunk(variables, x, mask)

    np.testing.assert_allclose(actual[mask], expected, atol=1e-3)
    statistics = convert_to_flax(get_state_arrays(network), shapes)["batch_stats"]
    for path, value in flatten_dict(updated["batch_stats"]).items():
        np.testing.assert_allclose(value, flatten_dict(statistics)[path], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("size", "window", "padding"), [(6, 2, 0), (7, 3, 0), (6, 3, 1), (7, 3, 1)]
)
def test_max_pool_and_gradient_match_torch(size, window, padding):
    x = np.random.default_rng(0).normal(size=(2, size, size, 3)).astype(np.float32)
    torch_input = torch.tensor(x, requires_grad=True)
    expected = torch.max_pool2d(torch_input.permute(0, 3, 1, 2), window, 2, padding).permute(
        0, 2, 3, 1
    )
    expected.backward(expected)
    actual, backward = jax.vjp(lambda x: max_pool(x, window, (padding, padding)), x)
    np.testing.assert_array_equal(actual, expected.detach())
    np.testing.assert_allclose(backward(actual)[0], torch_input.grad, atol=1e-6)


@pytest.fixture(scope="module")
def weights_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    safetensors.numpy.save_file(get_state_arrays(torchvision.models.resnet18()), file)
    return file


def load_initial_variables(weights, trunk="resnet18"):
    config = make_tiny_config(
        {"model": {"trunk_width": 64, "trunk": trunk, "weights": str(weights)}}
    )
    return initialize_variables(build_training_model(config), config.model.weights, seed=0)


def test_hub_weights_initialize_all_three_trunks(weights_file, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(weights_file))
    features = load_initial_variables("nobody/no-such-model")["params"]["features"]
    expected = safetensors.numpy.load_file(weights_file)["layer1.1.conv2.weight"]
    for trunk in ("interior_trunk", "exterior_trunk", "scene_trunk"):
        kernel = features[trunk]["stage1_block1"]["unit2"]["conv"]["kernel"]
        np.testing.assert_array_equal(kernel, expected.transpose(2, 3, 1, 0))


def test_download_error_suggests_local_weights_flag(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(UserError, match=r"nobody/no-such-model.*--config\.model\.weights=FILE"):
        load_initial_variables("nobody/no-such-model")


def test_weights_loading_error_names_invalid_file(weights_file, tmp_path):
    with pytest.raises(UserError, match=r"resnet18\.safetensors does not hold this ResNet"):
        load_initial_variables(weights_file, trunk="resnet50")
    truncated_file = tmp_path / "short.safetensors"
    truncated_file.write_bytes(weights_file.read_bytes()[:100_000])
    with pytest.raises(UserError, match=r"short\.safetensors does not hold"):
        load_initial_variables(truncated_file)
    with pytest.raises(UserError, match="is not a file"):
        load_initial_variables("weights/missing.safetensors")


@pytest.mark.parametrize(
    ("weights", "revision"), [("imagenet", "[0-9a-f]{40}"), ("some/model@abc123", "abc123")]
)
def test_weights_download_uses_pinned_revision(
    weights, revision, weights_file, monkeypatch, offline
):
    requested_revisions = []

    def record_download(name, file, revision):
        requested_revisions.append(revision)
        return str(weights_file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", record_download)
    load_initial_variables(weights)
    assert re.fullmatch(revision, *set(requested_revisions))


@pytest.mark.parametrize(
    ("window", "padding", "side"), [(3, 1, 8), (3, 0, 7), (2, 0, 5), (1, 0, 1)]
)
def test_max_pool_gradient_breaks_ties_as_torch_does(window, padding, side):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (2, side, side + 1, 3)).astype(np.float32)
    reference = torch.tensor(x, requires_grad=True)
    expected = torch.max_pool2d(reference.permute(0, 3, 1, 2), window, 2, padding).permute(
        0, 2, 3, 1
    )
    dy = rng.standard_normal(expected.shape, np.float32)
    expected.backward(torch.tensor(dy))
    _, backward = jax.vjp(lambda x: max_pool(x, window, (padding, padding)), x)
    np.testing.assert_allclose(backward(jnp.asarray(dy))[0], reference.grad, atol=1e-6)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(
    ("shape", "has_pooling"), [((6, 3), False), ((4, 5, 8, 3), True), ((4, 28, 29, 3), False)]
)
def test_masked_batch_norm_and_gradients_match_torch(shape, has_pooling, relu):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.normal(1, 2, shape), np.float32)
    pool = (lambda x: max_pool(x, 3, (1, 1))) if has_pooling else None
    mask = jnp.arange(len(x)) != 1
    params = {"scale": jnp.array([2, -1, 0.5]), "bias": jnp.array([0.3, 0.1, -0.2])}
    stats = {"mean": np.zeros(3, np.float32), "var": np.ones(3, np.float32)}

    def apply_norm(x, params):
        variables = {"params": params, "batch_stats": stats}
        return MaskedBatchNorm(True).apply(variables, x, mask, relu, pool, mutable="batch_stats")

    y, backward, updated = jax.vjp(apply_norm, x, params, has_aux=True)
    dy = jnp.asarray(rng.normal(1, 2, y.shape), np.float32)
    dx, dparams = backward(dy)

    inputs = [torch.tensor(np.array(a), requires_grad=True) for a in (x[mask], *params.values())]
    running = [torch.tensor(array) for array in stats.values()]
    expected = torch.nn.functional.batch_norm(inputs[0].movedim(-1, 1), *running, *inputs[1:], True)
    expected = torch.max_pool2d(expected, 3, 2, 1) if has_pooling else expected
    expected = (expected.relu() if relu else expected).movedim(1, -1)
    expected.backward(torch.tensor(np.array(dy[mask])))
    actual = [
        y[mask],
        dx[mask],
        dparams["scale"],
        dparams["bias"],
        *updated["batch_stats"].values(),
    ]
    references = [expected.detach(), *(tensor.grad for tensor in inputs), *running]
    for array, reference in zip(actual, references, strict=True):
        np.testing.assert_allclose(array, reference, rtol=1e-4, atol=1e-4)
    assert not y[~mask].any()
    assert not dx[~mask].any()
