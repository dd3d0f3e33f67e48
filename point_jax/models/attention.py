"""Multi-head attention, and the dense layer and layer norm of a pretrained transformer."""

import functools
import logging
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from point_jax.models import cpu_kernels
from point_jax.models.layers import choose_precision

_LOGGER = logging.getLogger(__name__)
_FUSED_TOLERANCE = 0.05  # for results of order 1, in bfloat16


class Linear(nn.Module):
    """A dense layer that computes in its input's dtype."""

    width: int

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.width))
        return apply_affine(x, kernel, self.param("bias", nn.initializers.zeros, (self.width,)))


def apply_linear(
    x: Float[Array, "*batch inputs"], width: int, name: str
) -> Float[Array, "*batch outputs"]:
    return Linear(width, name=name)(x)


@jax.jit  # so that identical layers are traced once
def apply_affine(
    x: Float[Array, "*batch inputs"],
    kernel: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"],
) -> Float[Array, "*batch outputs"]:
    """Returns `x @ kernel + bias` in the dtype of `x`."""
    kernel = kernel.astype(x.dtype)
    bias = jnp.expand_dims(bias, range(x.ndim - 1))
    return jax.lax.platform_dependent(
        cpu=lambda: (cpu_kernels.multiply_matrices(x, kernel) + bias).astype(x.dtype),
        default=lambda: jnp.matmul(x, kernel, precision=choose_precision(x)) + bias.astype(x.dtype),
    )


def apply_layer_norm(
    x: Float[Array, "*batch width"], epsilon: float, name: str
) -> Float[Array, "*batch width"]:
    """Applies a layer norm, whose statistics are float32 regardless of the dtype of `x`."""
    return nn.LayerNorm(epsilon, dtype=x.dtype, use_fast_variance=False, name=name)(x)


def split_heads(
    x: Float[Array, "batch tokens width"], head_count: int
) -> Float[Array, "batch heads tokens head_dim"]:
    return x.reshape(*x.shape[:2], head_count, -1).swapaxes(1, 2)


def compute_attention_logits(
    query: Float[Array, "*heads queries head_dim"],
    key: Float[Array, "*heads keys head_dim"],
    mask: Bool[Array, "*heads keys"],
) -> Float[Array, "*heads queries keys"]:
    """Returns q · k / √d in float32, and a very low number for the keys that are padding."""
    logits = jnp.einsum(
        "...qd,...kd->...qk",
        query / math.sqrt(query.shape[-1]),
        key,
        precision=choose_precision(query),
        preferred_element_type=jnp.float32,
    )
    return jnp.where(mask[..., None, :], logits, -1e30)


@jax.jit  # the ONNX export matches this function by name
def compute_row_softmax(x: Float[Array, "*rows columns"]) -> Float[Array, "*rows columns"]:
    return nn.softmax(x)


@functools.partial(jax.jit, static_argnames="fused")
def compute_attention(
    query: Float[Array, "batch heads queries head_dim"],
    key: Float[Array, "batch heads keys head_dim"],
    value: Float[Array, "batch heads keys head_dim"],
    mask: Bool[Array, "batch heads keys"] | None = None,
    fused: bool = False,
) -> Float[Array, "batch queries width"]:
    """Returns softmax(q · k / √d) · v over the unmasked keys, with the heads side by side.

    With `fused`, cuDNN computes it without writing the attention matrices to memory. The masked
    keys must then come last, and be the same in every head, and a gradient needs even lengths.
    """
    if fused:
        lengths = None if mask is None else mask[:, 0].sum(axis=-1, dtype=jnp.int32)
        arrays = (array.swapaxes(1, 2) for array in (query, key, value))
        result = jax.nn.dot_product_attention(
            *arrays, key_value_seq_lengths=lengths, implementation="cudnn"
        )
        return result.reshape(*result.shape[:2], -1)
    mask = jnp.ones(key.shape[:3], bool) if mask is None else mask

    def attend_batched(query: Array, key: Array, value: Array, mask: Array) -> Array:
        logits = compute_attention_logits(query, key, mask)
        weights = compute_row_softmax(logits).astype(value.dtype)
        summed = jnp.matmul(
            weights, value, precision=choose_precision(value), preferred_element_type=jnp.float32
        )
        return summed.astype(value.dtype)

    def attend_per_head(*arrays: Array) -> Array:
        heads = (array.reshape(-1, *array.shape[2:]) for array in arrays)
        return cpu_kernels.map_over_batch(cpu_kernels.attend_head, *heads).reshape(query.shape)

    result = jax.lax.platform_dependent(
        query, key, value, mask, cpu=attend_per_head, default=attend_batched
    )
    return result.swapaxes(1, 2).reshape(query.shape[0], query.shape[2], -1)


def can_fuse_attention(platform: str, dtype: DTypeLike, head_dim: int) -> bool:
    """Returns whether `compute_attention` may be `fused` on this process's devices."""
    is_supported = platform == "gpu" and jnp.dtype(dtype) == jnp.bfloat16
    return is_supported and _verify_fused_attention(head_dim)


@functools.cache
def _verify_fused_attention(head_dim: int) -> bool:
    """Compares fused and plain attention, and their gradients, on inputs padded as in DINOv2."""
    if jax.default_backend() != "gpu":
        return False
    rng = np.random.default_rng(0)
    *arrays, dy = rng.standard_normal((4, 2, 2, 66, head_dim)).astype(jnp.bfloat16)
    mask = np.broadcast_to(np.arange(66) < np.array([65, 33])[:, None, None], (2, 2, 66))

    @functools.partial(jax.jit, static_argnames="fused")
    def compute_with_gradients(arrays: list[Array], dy: Array, mask: Array, fused: bool) -> Array:
        y, backward = jax.vjp(
            lambda *arrays: compute_attention(*arrays, mask, fused=fused), *arrays
        )
        dquery, *others = backward(dy.reshape(y.shape))
        unmasked = (jnp.where(mask[..., None], gradient, 0) for gradient in others)
        return jnp.stack([y.reshape(dy.shape), dquery, *unmasked]).astype(jnp.float32)

    try:
        actual, expected = (
            compute_with_gradients(arrays, dy, mask, fused) for fused in (True, False)
        )
        np.testing.assert_allclose(actual, expected, _FUSED_TOLERANCE, _FUSED_TOLERANCE, False)
    except Exception as error:  # JAX, XLA and cuDNN each raise their own types
        cause = " ".join(str(error).split())[:200]
        _LOGGER.warning("Using plain attention, as the fused form failed its check: %s", cause)
        return False
    return True
