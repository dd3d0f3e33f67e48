"""Indexes a padded list of patches, whose first rows × columns entries are an image's grid."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def compute_cell_mask(grid: Int[Array, "images 2"], cell_count: int) -> Bool[Array, "images cells"]:
    return jnp.arange(cell_count)[None] < grid.prod(axis=1, keepdims=True)


def compute_cell_indices(
    grid: Int[Array, "images 2"], cell_count: int
) -> tuple[Int[Array, "images cells"], Int[Array, "images cells"]]:
    """Returns each cell's row and column."""
    return jnp.divmod(jnp.arange(cell_count)[None], jnp.maximum(grid[:, 1:], 1))
