"""CPU implementations of the layers. No other platform runs this module.

On a CPU, XLA's matrix products are far faster than its convolutions, so most of these are products.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Maps = Float[Array, "batch height width channels"]
Outputs = Float[Array, "batch new_height new_width outputs"]
Kernel = Float[Array, "size size channels outputs"]
Channels = Float[Array, " channels"]
Transformed = Float[Array, "6 6 _ _"]

# Winograd's F(4×4, 3×3) (Lavin and Gray, 2016) makes 4×4 outputs of a 6×6 tile d and a kernel g as
#     Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A,
# with a quarter of the products. It evaluates polynomials at these points, and at infinity. They
# lose less precision than the usual 0, ±1, ±2. With the same tiles, a 5×5 kernel gives 2×2 outputs.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
_TILE = 6
_MIN_CHANNELS = 64  # with fewer, the transforms cost more than they save
_FRAMES_PER_CHUNK = 2


# Makes XLA store an array, where it would otherwise compute it again for each use.
_materialize = jax.lax.optimization_barrier


def _build_evaluation_matrix(coefficient_count: int) -> Float[np.ndarray, "6 coefficients"]:
    vandermonde = np.vander(_POINTS, coefficient_count, increasing=True)
    return np.vstack([vandermonde, np.eye(coefficient_count)[-1]])


# A and G, by the kernel's size.
_A = {size: _build_evaluation_matrix(_TILE + 1 - size) for size in (3, 5)}
_G = {size: _build_evaluation_matrix(size) for size in (3, 5)}
_B = np.linalg.inv(_build_evaluation_matrix(_TILE)).round(12)


def multiply_matrices(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "*batch outputs"]:
    """Computes `x @ kernel` as a 2-D product with a float32 result, which is XLA's fast path."""
    rows = x.reshape(-1, x.shape[-1]).astype(kernel.dtype)
    return jnp.dot(rows, kernel, preferred_element_type=jnp.float32).reshape(*x.shape[:-1], -1)


@functools.partial(jax.jit, static_argnames="stride")
def transform_kernel(kernel: Kernel, stride: int) -> Kernel | Transformed:
    """Returns the kernel as `apply_convolution` takes it. Inference computes this only once."""
    if not _should_use_winograd(kernel, stride):
        return kernel
    if _is_large(kernel.shape[2]):
        kernel = kernel.mT
    flat = _materialize(kernel.ravel()).reshape(kernel.shape)  # or XLA would transpose each term
    return _transform_both_axes(_G[len(kernel)], flat.astype(jnp.float32)).astype(kernel.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))  # so that identical layers are traced once
def apply_convolution(x: Maps, kernel: Kernel | Transformed, size: int, stride: int) -> Outputs:
    """Convolves with the result of `transform_kernel`, in its dtype. The output is float32."""
    channels = x.shape[-1]
    if len(kernel) != size:
        return _convolve_winograd(x, kernel, size)
    is_wide_bfloat16 = kernel.dtype == jnp.bfloat16 and channels >= _MIN_CHANNELS
    if size == 1 or _is_large(channels) or is_wide_bfloat16:
        windows = _extract_windows(x.astype(kernel.dtype), size, stride)
        return multiply_matrices(windows, kernel.reshape(-1, kernel.shape[-1]))
    return jax.lax.conv_general_dilated(
        x.astype(jnp.float32),
        kernel.astype(jnp.float32),
        (stride, stride),
        [(size // 2,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def convolve_frames(x: Maps, kernel: Kernel) -> Outputs:
    """Convolves many small maps by Winograd's algorithm, in chunks that stay in the cache."""
    transformed = _materialize(_transform_both_axes(_G[len(kernel)], kernel))
    chunks = x.reshape(-1, math.gcd(x.shape[0], _FRAMES_PER_CHUNK), *x.shape[1:])
    y = map_over_batch(lambda chunk: _convolve_winograd(chunk, transformed, len(kernel)), chunks)
    return y.reshape(*x.shape[:-1], -1)


def convolve_forward(x: Maps, kernel: Kernel, stride: int) -> Outputs:
    """Convolves in training, where a large kernel is not worth transforming at every step."""
    operand = kernel if _is_large(x.shape[-1]) else transform_kernel(kernel, stride)
    return apply_convolution(x, operand, len(kernel), stride).astype(x.dtype)


@functools.partial(jax.jit, static_argnames="stride")
def convolve_backward(x: Maps, kernel: Kernel, dy: Outputs, stride: int) -> tuple[Maps, Kernel]:
    """Returns the gradients of `convolve_forward`'s input and kernel."""
    # Without this, XLA stores the forward pass's tiles and windows, which are far larger than x.
    x, kernel, dy = _materialize((x, kernel, dy))
    is_large = _is_large(x.shape[-1])
    windows, scatter_windows = jax.vjp(lambda x: _extract_windows(x, len(kernel), stride), x)
    if stride == 1 and len(kernel) > 1 and not is_large:
        dx = convolve_forward(dy, kernel[::-1, ::-1].mT, stride)
    else:
        dwindows = multiply_matrices(dy, kernel.reshape(-1, kernel.shape[-1]).T)
        (dx,) = scatter_windows(dwindows.astype(x.dtype))
    if _should_use_winograd(kernel, stride) and not is_large:
        dkernel = _compute_winograd_kernel_gradient(x, dy, len(kernel))
    else:
        dkernel = _sum_outer_products(windows, dy).reshape(kernel.shape)
    return dx, dkernel.astype(kernel.dtype)


def _sum_outer_products(x: Maps, dy: Outputs) -> Float[Array, "channels outputs"]:
    """Sums large maps image by image, as XLA would not parallelize one long sum."""
    part_count = len(x) if x.shape[1] * x.shape[2] > 2048 else 1
    x, dy = (array.reshape(part_count, -1, array.shape[-1]) for array in (x, dy))
    sums = jax.lax.dot_general(x, dy, (((1,), (1,)), ((0,), (0,))), None, jnp.float32)
    return _materialize(sums).sum(axis=0)


def _should_use_winograd(kernel: Kernel, stride: int) -> bool:
    return len(kernel) in _G and stride == 1 and min(kernel.shape[2:]) >= _MIN_CHANNELS


def _is_large(channels: int) -> bool:
    """Returns whether a kernel should be the left operand, as XLA copies the right at each call."""
    return channels >= 512


def _convolve_winograd(x: Maps, kernel: Transformed, size: int) -> Outputs:
    batch, height, width, channels = x.shape
    tiles = _transform_tiles(x, _B.T, size)
    rows, matrices = _flatten_tiles(tiles).astype(kernel.dtype), _flatten_tiles(kernel)
    if _is_large(channels):
        over_channels = (((2,), (2,)), ((0,), (0,)))
        y = jax.lax.dot_general(matrices, rows, over_channels, preferred_element_type=jnp.float32)
        y = _materialize(y).mT
    else:
        y = jnp.matmul(rows, matrices, preferred_element_type=jnp.float32)
    y = y.reshape(*tiles.shape[:-1], -1)
    y = _materialize(jnp.stack(_combine_linearly(_A[size].T, list(y)), axis=3))
    y = jnp.stack(_combine_linearly(_A[size].T, list(y)), axis=4)
    return y.reshape(batch, y.shape[1] * y.shape[2], -1, y.shape[-1])[:, :height, :width]


def _compute_winograd_kernel_gradient(x: Maps, dy: Outputs, size: int) -> Kernel:
    tiles = _flatten_tiles(_transform_tiles(x, _B.T, size))
    gradient = tiles.mT @ _flatten_tiles(_transform_tiles(dy, _A[size], size))
    return _transform_both_axes(_G[size].T, gradient.reshape(_TILE, _TILE, *gradient.shape[1:]))


def _transform_both_axes(
    matrix: np.ndarray, x: Float[Array, "n n *rest"]
) -> Float[Array, "m m *rest"]:
    """Returns M x Mᵀ."""
    for _ in range(2):
        x = _materialize(jnp.stack(_combine_linearly(matrix, list(x)), axis=1))
    return x


def _transform_tiles(
    x: Maps, matrix: np.ndarray, size: int
) -> Float[Array, "6 6 batch rows columns channels"]:
    """Returns M d Mᵀ of each tile d. Tiles of inputs overlap, as they are wider than the step."""
    step = _TILE + 1 - size
    margin = (matrix.shape[1] - step) // 2
    padding = [(margin, margin + -side % step) for side in x.shape[1:3]]
    x = jnp.pad(x.astype(jnp.float32), [(0, 0), *padding, (0, 0)])

    def transform_axis(axis: int, x: Array) -> list[Array]:
        span = x.shape[axis] - matrix.shape[1] + 1
        starts = range(matrix.shape[1])
        lines = [jax.lax.slice_in_dim(x, i, i + span, step, axis) for i in starts]
        return _combine_linearly(matrix, lines)

    x = _materialize(jnp.stack(transform_axis(1, x)))
    return jnp.stack(transform_axis(3, x), axis=1)


def _combine_linearly(matrix: np.ndarray, arrays: Sequence[Array]) -> list[Array]:
    """Returns `matrix @ arrays`, unrolled so that zero coefficients are skipped."""
    terms = ([w * x for w, x in zip(row, arrays, strict=True) if w] for row in matrix.tolist())
    return [functools.reduce(jnp.add, row) for row in terms]


def _flatten_tiles(x: Float[Array, "6 6 ..."]) -> Float[Array, "36 rows last"]:
    return x.reshape(_TILE**2, -1, x.shape[-1])


def _extract_windows(x: Maps, size: int, stride: int) -> Float[Array, "batch rows columns window"]:
    """Returns the inputs of each output position, concatenated along the last axis (im2col)."""
    if size == 1:
        return x[:, ::stride, ::stride]
    _, height, width, _ = x.shape
    x = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    for axis, side in ((2, width), (1, height)):
        shifts = [jax.lax.slice_in_dim(x, i, i + side, stride, axis) for i in range(size)]
        x = _materialize(jnp.concatenate(shifts, axis=-1))
    return x


def apply_normalization(
    x: Float[Array, "rows cells channels"], mean: Channels, gain: Channels, bias: Channels
) -> Float[Array, "rows cells channels"]:
    """Returns (x − mean) · gain + bias, in a form whose gradient needs no second copy of x."""
    return x * gain[None, None] + (bias - mean * gain)[None, None]


def attend_head(
    query: Float[Array, "queries head_dim"],
    key: Float[Array, "keys head_dim"],
    value: Float[Array, "keys head_dim"],
    mask: Bool[Array, " keys"],
) -> Float[Array, "queries head_dim"]:
    """Returns softmax(q · k / √d) · v over the unmasked keys.

    It adds the mask and normalizes last, as XLA then fuses the softmax into the two products.
    """
    penalties = _materialize(jnp.where(mask, 0, -1e30))
    logits = multiply_matrices(query / query.shape[-1] ** 0.5, key.T) + penalties[None]
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=1, keepdims=True)))
    summed = multiply_matrices(weights, value)
    return (summed / weights.sum(axis=1, keepdims=True)).astype(value.dtype)


def map_over_batch(function: Callable[..., Array], *arrays: Array) -> Array:
    """Applies `function` to each row of `arrays` sequentially, for CPU cache locality."""
    if arrays[0].shape[0] == 1:
        return function(*(array[0] for array in arrays))[None]
    return jax.lax.map(lambda row: function(*row), arrays)
