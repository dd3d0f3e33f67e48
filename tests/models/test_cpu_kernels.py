"""Tests the CPU convolution kernels against PyTorch in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import build_training_model, make_random_batch, make_tiny_config

from point_jax.models import cpu_kernels
from point_jax.models.build import initialize_variables
from point_jax.models.convolution import apply_convolution

pytestmark = pytest.mark.slow


torch = pytest.importorskip("torch")

# One shape for each code path: height, width, input channels, output channels, kernel size, stride.
SHAPES = {
    "product": (5, 6, 7, 3, 1, 1),
    "strided product": (5, 6, 7, 3, 1, 2),
    "product over a large map": (47, 46, 2, 3, 1, 1),
    "narrow": (5, 6, 4, 3, 5, 1),
    "stem": (9, 12, 3, 4, 7, 2),
    "strided": (7, 6, 64, 64, 3, 2),
    "Winograd": (7, 9, 64, 72, 3, 1),
    "Winograd 5×5": (7, 6, 64, 72, 5, 1),
    "Winograd on one cell": (1, 1, 64, 64, 3, 1),
    "large kernel": (5, 4, 512, 64, 3, 1),
}


def make_reference_case(name):
    """Returns the input, kernel and stride, and PyTorch's output and gradients of Σ y² / 2."""
    height, width, in_channels, out_channels, kernel_size, stride = SHAPES[name]
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, height, width, in_channels), np.float32)
    kernel = rng.standard_normal((kernel_size, kernel_size, in_channels, out_channels), np.float32)
    tensors = [
        torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, kernel)
    ]
    y = torch.conv2d(
        tensors[0].permute(0, 3, 1, 2),
        tensors[1].permute(3, 2, 0, 1),
        None,
        stride,
        kernel_size // 2,
    )
    y.backward(y)
    return x, kernel, stride, [y.detach().permute(0, 2, 3, 1), *(tensor.grad for tensor in tensors)]


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    expected = np.asarray(expected)
    return np.abs(np.asarray(actual, np.float64) - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("name", SHAPES)
def test_convolve_and_gradients_match_torch(name):
    x, kernel, stride, expected = make_reference_case(name)

    @jax.jit
    def run_forward_and_backward(x, kernel):
        y, backward = jax.vjp(lambda x, kernel: apply_convolution(x, kernel, stride), x, kernel)
        return y, *backward(y)

    assert max(map(compute_relative_error, run_forward_and_backward(x, kernel), expected)) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 4e-2)])
@pytest.mark.parametrize("name", ["stem", "strided", "Winograd", "large kernel"])
def test_convolve_with_prepared_kernel_matches_torch(name, dtype, tolerance):
    x, kernel, stride, (expected, *_) = make_reference_case(name)
    with jax.default_device(jax.devices("cpu")[0]):
        prepared = cpu_kernels.transform_kernel(kernel.astype(dtype), stride)
        y = cpu_kernels.apply_convolution(x, prepared, len(kernel), stride)
    assert compute_relative_error(y, expected) < tolerance


@pytest.mark.parametrize("features", ["patches", "one_pass"])
def test_cpu_optimization_preserves_logits(features):
    model_values = {"features": features, "trunk_width": 32, "stages": 3, "patch_size": 32}
    model = build_training_model(
        make_tiny_config({"model": model_values | {"location_widths": (2, 3, 4, 5)}})
    )
    variables = initialize_variables(model, "random", seed=0)
    prepared = jax.jit(lambda variables: model.optimize_for_inference(variables, "cpu"))(variables)
    assert any(array.shape[:2] == (6, 6) and array.ndim == 4 for array in jax.tree.leaves(prepared))
    batch = make_random_batch([3, 2], 3, features=features)
    apply_model = jax.jit(model.apply)
    assert (
        compute_relative_error(
            apply_model(prepared, batch)[batch.mask], apply_model(variables, batch)[batch.mask]
        )
        < 1e-4
    )
