"""Layers that are initialized as PyTorch's are, and a batch norm that ignores padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from point_jax.models import cpu_kernels
from point_jax.models.batch_norm import NORM_EPSILON, normalize_batch

__all__ = ["MaskedBatchNorm"]

# Float32 products would otherwise be rounded to fewer bits on TPUs and recent GPUs.
HIGHEST_PRECISION = jax.lax.Precision.HIGHEST

kaiming_fan_out = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


def choose_precision(x: Array) -> jax.lax.Precision | None:
    """Returns the precision that keeps float32 exact on every device, and bfloat16 fast."""
    return HIGHEST_PRECISION if x.dtype == jnp.float32 else None


def make_torch_initializer(fan_in: int) -> nn.initializers.Initializer:
    """Returns PyTorch's default initializer of weights and biases: uniform in ±1/√fan_in."""

    def sample_uniform(
        key: Array, shape: Sequence[int], dtype: Any = jnp.float32, *_: Any
    ) -> Array:
        return jax.random.uniform(key, shape, dtype, -1, 1) / math.sqrt(fan_in)

    return sample_uniform  # type: ignore[return-value]


def apply_dense(
    x: Float[Array, "*batch inputs"], width: int, name: str
) -> Float[Array, "*batch outputs"]:
    """Applies a dense layer in float32, regardless of the dtype of `x`."""
    initializer = make_torch_initializer(x.shape[-1])
    return nn.Dense(
        width,
        dtype=jnp.float32,
        precision=HIGHEST_PRECISION,
        kernel_init=initializer,
        bias_init=initializer,
        name=name,
    )(x)


@jax.custom_vjp
def apply_relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Applies a ReLU whose gradient reads its output, which the next layer stores anyway."""
    return nn.relu(x)


def _compute_relu_forward(x: Array) -> tuple[Array, Array]:
    y = apply_relu(x)
    return y, y


def _compute_relu_backward(y: Array, dy: Array) -> tuple[Array]:
    y = jax.lax.optimization_barrier(y)  # or XLA would store the comparison's result
    return (jnp.where(y > 0, dy, 0),)


apply_relu.defvjp(_compute_relu_forward, _compute_relu_backward)


def apply_activation(x: Array, relu: bool, max_pool: Callable[[Array], Array] | None) -> Array:
    """Applies any `max_pool`, and then a ReLU if `relu`."""
    x = max_pool(x) if max_pool else x
    return apply_relu(x) if relu else x


class MaskedBatchNorm(nn.Module):
    """Batch norm over the unmasked rows of all devices, with PyTorch's running statistics.

    Flax's `BatchNorm` averages the devices' means without weights, which is wrong if the devices
    have different amounts of padding. This one reduces sums and counts, and then divides.

    Attributes:
        live: Whether to use and record batch statistics, instead of the stored ones.
        axis_name: The device axis over which batch statistics are reduced.
        momentum: The decay of the running statistics.
    """

    live: bool
    axis_name: str | None = None
    momentum: float = 0.9

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "rows ..."],
        mask: Bool[Array, " rows"],
        relu: bool = False,
        max_pool: Callable[[Array], Array] | None = None,
    ) -> Array:
        """Normalizes `x`. Applying a `max_pool` and a `relu` here saves passes in training."""
        channels = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        stored_mean = self.variable("batch_stats", "mean", jnp.zeros, (channels,))
        stored_var = self.variable("batch_stats", "var", jnp.ones, (channels,))
        if self.live:
            pooled = None
            if max_pool:  # the norm is monotonic, so the pooling can come first
                signs = jnp.expand_dims(jnp.where(scale < 0, -1, 1), range(x.ndim - 1))
                pooled = signs * max_pool(signs * x)
            y, moments = normalize_batch(x, pooled, mask, scale, bias, relu, self.axis_name)
            mean, var, count = moments
            unbiased = var * count / jnp.maximum(count - 1, 1)
            stored_mean.value += (1 - self.momentum) * (mean - stored_mean.value)
            stored_var.value += (1 - self.momentum) * (unbiased - stored_var.value)
            return y
        rows = x.astype(jnp.float32).reshape(x.shape[0], -1, channels)
        gain = scale * jax.lax.rsqrt(stored_var.value + NORM_EPSILON)
        y = _apply_normalization(rows, stored_mean.value, gain, bias)
        return apply_activation(y.reshape(x.shape).astype(x.dtype), relu, max_pool)


@jax.jit  # so that identical layers are traced once
def _apply_normalization(
    x: Float[Array, "rows cells channels"], mean: Array, gain: Array, bias: Array
) -> Array:
    return jax.lax.platform_dependent(
        cpu=lambda: cpu_kernels.apply_normalization(x, mean, gain, bias),
        default=lambda: (x - mean[None, None]) * gain[None, None] + bias[None, None],
    )
