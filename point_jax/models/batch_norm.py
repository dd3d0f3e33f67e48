"""Batch normalization with batch statistics, and its gradient, in few passes over the input.

Automatic differentiation would store the normalized input and the ReLU's input too. These rules
store only the input, and read it once for the sums and once for the result, in each direction.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

NORM_EPSILON = 1e-5
_MIN_SEGMENT_CELLS = 196

Rows = Float[Array, "rows *cells channels"]
Pooled = Float[Array, "rows *pooled_cells channels"]
Segments = Float[Array, "segments segment_cells channels"]
Channels = Float[Array, " channels"]
RowMask = Bool[Array, " rows"]


class Moments(NamedTuple):
    """The mean and the biased variance of each channel, over `size` unmasked values."""

    mean: Channels
    variance: Channels
    size: Float[Array, ""]


class _Affine(NamedTuple):
    """The result is `x * gain + shift`. Each vector has the rank of `x`."""

    mean: Array
    gain: Array
    shift: Array


_Residuals = tuple[Rows, Pooled | None, RowMask, _Affine, Channels, Float[Array, ""]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def normalize_batch(
    x: Rows,
    pooled: Pooled | None,
    mask: RowMask,
    scale: Channels,
    bias: Channels,
    relu: bool,
    axis_name: str | None,
) -> tuple[Array, Moments]:
    """Normalizes `x`, or else `pooled`, by the moments of `x`'s unmasked rows on all devices.

    Returns:
        The result in the dtype of `x`, after a ReLU if `relu`, and the moments, which have no
        gradient. Masked rows are zero, or they could grow layer by layer and overflow.
    """
    return _compute_forward(x, pooled, mask, scale, bias, relu, axis_name)[0]


def _compute_forward(
    x: Array,
    pooled: Array | None,
    mask: Array,
    scale: Array,
    bias: Array,
    relu: bool,
    axis_name: str | None,
) -> tuple[tuple[Array, Moments], _Residuals]:
    values = x.astype(jnp.float32)
    local_count = mask.sum(dtype=jnp.float32) * math.prod(x.shape[1:-1])
    sums = *_sum_powers(values, mask), local_count
    total, squares, count = jax.lax.psum(sums, axis_name) if axis_name else sums
    mean = total / count
    variance = jnp.maximum(squares / count - jnp.square(mean), 0)
    inverse_std = jax.lax.rsqrt(variance + NORM_EPSILON)
    gain = scale * inverse_std
    affine = _Affine(*_broadcast_channels(x, mean, gain, bias - mean * gain))
    y = (x if pooled is None else pooled) * affine.gain + affine.shift
    y = _mask_rows(jnp.maximum(y, 0) if relu else y, mask).astype(x.dtype)
    return (y, Moments(mean, variance, count)), (x, pooled, mask, affine, inverse_std, count)


def _compute_backward(
    relu: bool, axis_name: str | None, residuals: _Residuals, cotangents: tuple[Array, Moments]
) -> tuple[Array, Array | None, None, Array, Array]:
    x, pooled, mask, affine, inverse_std, count = residuals

    def recompute_terms(inputs: Array, dy: Array, affine: _Affine) -> tuple[Array, Array]:
        inputs, dy = inputs.astype(jnp.float32), dy.astype(jnp.float32)
        return inputs, jnp.where(inputs * affine.gain + affine.shift > 0, dy, 0) if relu else dy

    # Each barrier makes XLA recompute the terms in that pass, instead of storing them in float32.
    x, pooled, affine = jax.lax.optimization_barrier((x, pooled, affine))
    inputs = x if pooled is None else pooled
    values, dy = recompute_terms(inputs, cotangents[0], affine)
    sums = _sum_gradients(dy, values, affine.mean, mask)
    total, product = jax.lax.psum(sums, axis_name) if axis_name else sums
    offset, slope = _broadcast_channels(x, total / count, product / count * jnp.square(inverse_std))
    values, dy = recompute_terms(*jax.lax.optimization_barrier((inputs, cotangents[0], affine)))

    def scale_gradient(term: Array) -> Array:
        return _mask_rows(term * affine.gain, mask).astype(x.dtype)

    if pooled is None:
        dx, dpooled = scale_gradient(dy - offset - (values - affine.mean) * slope), None
    else:
        dx, dpooled = scale_gradient(-offset - (x - affine.mean) * slope), scale_gradient(dy)
    return dx, dpooled, None, sums[1] * inverse_std, sums[0]


normalize_batch.defvjp(_compute_forward, _compute_backward)


@jax.jit  # so that layers of one shape are traced once
def _sum_powers(x: Rows, mask: RowMask) -> tuple[Channels, Channels]:
    """Returns the sums of `x` and `x²`."""

    def sum_segments(segment_count: int) -> tuple[Array, Array]:
        segments = _split_rows(x, segment_count)
        return _sum_unmasked(segments, mask), _sum_unmasked(jnp.square(segments), mask)

    return jax.lax.platform_dependent(
        cpu=lambda: sum_segments(1), default=lambda: sum_segments(_count_segments(x))
    )


@jax.jit
def _sum_gradients(dy: Rows, x: Rows, mean: Array, mask: RowMask) -> tuple[Channels, Channels]:
    """Returns the sums of `dy` and `dy * (x - mean)`."""

    def sum_segments(factor: Array, segment_count: int) -> tuple[Array, Array]:
        segments, factors = (_split_rows(array, segment_count) for array in (dy, factor))
        return _sum_unmasked(segments, mask), _sum_unmasked(segments * factors, mask)

    def sum_uncentered() -> tuple[Array, Array]:
        """Centers after summing, as a CPU sums `dy * x` much faster than `dy * (x - mean)`."""
        total, product = sum_segments(x, 1)
        return total, product - mean.ravel() * total

    return jax.lax.platform_dependent(
        cpu=sum_uncentered, default=lambda: sum_segments(x - mean, _count_segments(x))
    )


def _count_segments(x: Rows) -> int:
    """Returns how many partial sums each row gets.

    On a GPU, XLA would store the float32 terms of a few long sums, instead of fusing them.
    """
    cell_count = math.prod(x.shape[1:-1])
    candidates = range(max(cell_count // _MIN_SEGMENT_CELLS, 1), 0, -1)
    return next(count for count in candidates if cell_count % count == 0)


def _split_rows(x: Rows, segment_count: int) -> Segments:
    return x.reshape(x.shape[0] * segment_count, -1, x.shape[-1])


def _sum_unmasked(segments: Segments, mask: RowMask) -> Channels:
    return segments.sum(1).sum(0, where=mask.repeat(len(segments) // len(mask))[:, None])


def _mask_rows(x: Rows, mask: RowMask) -> Rows:
    return jnp.where(jnp.expand_dims(mask, range(1, x.ndim)), x, 0)


def _broadcast_channels(x: Rows, *vectors: Channels) -> list[Array]:
    return [jnp.expand_dims(vector, range(x.ndim - 1)) for vector in vectors]
