"""Max pooling at stride 2, with a gradient that reads only the index of each maximum.

The gradient of `reduce_window` is a scatter, which is slow on every platform.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Inputs = Float[Array, "batch height width channels"]
Outputs = Float[Array, "batch half_height half_width channels"]
Indices = Int[Array, "batch half_height half_width channels"]


def max_pool(x: Inputs, window: int, padding: tuple[int, int] = (0, 0)) -> Outputs:
    """Pools square windows at stride 2. As in PyTorch, a tie's first cell gets the gradient."""
    return _pool_windows(jnp.asarray(x), window, padding, x.shape[1:3])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _pool_windows(
    x: Inputs, window: int, padding: tuple[int, int], size: tuple[int, int]
) -> Outputs:
    padded = _pad_cells(x, padding)
    for axis in (1, 2):
        padded = functools.reduce(jnp.maximum, _slice_windows(padded, window, axis))
    return padded


def _compute_forward(
    x: Inputs, window: int, padding: tuple[int, int], size: tuple[int, int]
) -> tuple[Outputs, Indices]:
    rows = _slice_windows(_pad_cells(x, padding), window, 1)
    y, *others = (cell for row in rows for cell in _slice_windows(row, window, 2))
    indices = jnp.zeros(y.shape, jnp.int8)
    for index, cell in enumerate(others, 1):
        y, indices = jnp.maximum(y, cell), jnp.where(cell > y, index, indices)
    return y, jax.lax.optimization_barrier(indices)  # or XLA would keep the slices instead


def _compute_backward(
    window: int, padding: tuple[int, int], size: tuple[int, int], indices: Indices, dy: Outputs
) -> tuple[Inputs]:
    """Computes the even and the odd rows and columns apart, and then interleaves them."""
    half_sizes = [(side + 1) // 2 for side in size]
    phases = [jnp.zeros((dy.shape[0], *half_sizes, dy.shape[3]), dy.dtype)] * 4
    for index, cell in enumerate(itertools.product(range(window), repeat=2)):
        shifts, parities = zip(*(divmod(offset - padding[0], 2) for offset in cell), strict=True)
        margins = [
            (shift, half_size - length - shift, 0)
            for shift, half_size, length in zip(shifts, half_sizes, dy.shape[1:3], strict=True)
        ]
        term = jnp.where(indices == index, dy, 0)
        term = jax.lax.pad(term, jnp.zeros((), dy.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
        phases[2 * parities[0] + parities[1]] += term
    rows = [jnp.stack(phases[first : first + 2], axis=3) for first in (0, 2)]
    dx = jnp.stack(rows, axis=2).reshape(dy.shape[0], 2 * half_sizes[0], 2 * half_sizes[1], -1)
    return (dx[:, : size[0], : size[1]],)


_pool_windows.defvjp(_compute_forward, _compute_backward)


def _pad_cells(x: Array, padding: tuple[int, int]) -> Array:
    return jnp.pad(x, [(0, 0), padding, padding, (0, 0)], constant_values=-jnp.inf)


def _slice_windows(x: Array, window: int, axis: int) -> list[Array]:
    """Returns, for each offset along `axis`, that cell of every window."""
    span = x.shape[axis] - window + 1
    return [jax.lax.slice_in_dim(x, offset, offset + span, 2, axis) for offset in range(window)]
