"""RoIAlign (He et al., 2017), for boxes on a batch of feature maps."""

import itertools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def apply_roi_align(
    maps: Float[Array, "images height width channels"],
    boxes: Float[Array, "boxes 4"],
    image_index: Int[Array, " boxes"],
    bins: int,
    samples: int = 2,
) -> Float[Array, "boxes bins bins channels"]:
    """Returns the mean of `samples`² bilinear samples in each bin of each box, in float32.

    Boxes are left, top, right, bottom, in cells; cell i spans i to i + 1. Samples beyond the
    map take its border's value.
    """
    _, height, width, channels = maps.shape
    fractions = (jnp.arange(bins * samples)[None] + 0.5) / (bins * samples)

    def find_neighbors(start: Array, stop: Array, cell_count: int) -> list[tuple[Array, Array]]:
        """Returns the cell on either side of each sample along one axis, with its weight."""
        positions = start[:, None] + (stop - start)[:, None] * fractions
        coordinate = jnp.clip(positions - 0.5, 0, cell_count - 1)
        low = coordinate.astype(jnp.int32)
        high = jnp.minimum(low + 1, cell_count - 1)
        return [(low, 1 - (coordinate - low)), (high, coordinate - low)]

    y_neighbors = find_neighbors(boxes[:, 1], boxes[:, 3], height)
    x_neighbors = find_neighbors(boxes[:, 0], boxes[:, 2], width)
    sampled = sum(
        maps[image_index[:, None, None], y[:, :, None], x[:, None, :]]
        * (y_weight[:, :, None, None] * x_weight[:, None, :, None])
        for (y, y_weight), (x, x_weight) in itertools.product(y_neighbors, x_neighbors)
    )
    return jnp.reshape(sampled, (-1, bins, samples, bins, samples, channels)).mean(axis=(2, 4))
