"""Locates each body's face from a transformer's tokens. All coordinates are in patches."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from point_jax.models.layers import HIGHEST_PRECISION, apply_dense
from point_jax.models.patch_grid import compute_cell_indices, compute_cell_mask

_PAIR_WIDTH, _EMBEDDING_WIDTH = 32, 16
_SHARPNESS = 50  # makes a softmax select the maximum, with operations that ONNX exports have


class FaceCandidates(NamedTuple):
    """The faces that the tokens propose, each as its center and the logarithm of its size.

    Attributes:
        token_logits: Whether each token lies on a face.
        token_faces: The face that each token would belong to.
        logits: Whether each token's face is each person's.
        faces: Each token's face, adjusted to each person's box.
    """

    token_logits: Float[Array, "images cells"]
    token_faces: Float[Array, "images cells 4"]
    logits: Float[Array, "slots cells"]
    faces: Float[Array, "slots cells 4"]


class FaceLocator(nn.Module):
    """Each token proposes a face, and each pair of a body and a proposal is scored."""

    width: int

    @nn.compact
    def __call__(
        self,
        cells: Float[Array, "images cells channels"],
        grid: Int[Array, "images 2"],
        bodies: Float[Array, "slots 4"],
        image_index: Int[Array, " slots"],
    ) -> FaceCandidates:
        image_count, cell_count = cells.shape[:2]
        hidden = nn.relu(apply_dense(cells, self.width, "token_hidden"))
        outputs = apply_dense(hidden, 5 + _EMBEDDING_WIDTH, "token_output")
        centers = compute_cell_centers(grid, cell_count)
        token_faces = jnp.concatenate([centers + outputs[..., 1:3], outputs[..., 3:5]], axis=-1)
        is_valid = compute_cell_mask(grid, cell_count)

        by_image = jnp.concatenate([token_faces, outputs, centers, is_valid[..., None]], axis=-1)
        selector = nn.one_hot(image_index, image_count)
        by_slot = jnp.einsum("si,icw->scw", selector, by_image, precision=HIGHEST_PRECISION)
        proposals, heat, embeddings = by_slot[..., :4], by_slot[..., 4:5], by_slot[..., 9:-3]
        corner = bodies[:, None, :2]
        size = jnp.maximum(bodies[:, None, 2:] - corner, 0.1)
        position = jnp.clip((proposals[..., :2] - corner) / size, -1, 2)

        # A body's embedding is that of the tokens near its center, which rarely show anyone else.
        distances = jnp.square((by_slot[..., -3:-1] - corner) / size - 0.5).sum(axis=-1)
        pooling = nn.softmax(jnp.where(by_slot[..., -1] > 0, -8 * distances, -1e9))
        body_embedding = (pooling[..., None] * embeddings).sum(axis=1, keepdims=True)
        log_size = jnp.broadcast_to(jnp.log(size), position.shape)
        top_offset = (proposals[..., 1:2] - corner[..., 1:]) * jnp.exp(-proposals[..., 3:])
        pair_features = [
            4 * position - 2,
            jnp.abs(4 * position[..., :1] - 2),
            jnp.clip(top_offset, -3, 6),
            log_size,
            log_size - proposals[..., 2:],
            heat / 4,
            jnp.square(embeddings - body_embedding).mean(axis=-1, keepdims=True),
        ]
        pair_hidden = apply_dense(jnp.concatenate(pair_features, -1), _PAIR_WIDTH, "pair_hidden")
        pairs = apply_dense(nn.relu(pair_hidden), 6, "pair_output")

        # A face that is smaller than a patch is better estimated from the body's box.
        side = jnp.log(0.4 * size.min(axis=-1, keepdims=True))
        typical_center = corner + size * jnp.asarray([[[0.5, 0.15]]])
        estimates = [typical_center + 0.1 * size * pairs[..., 2:4], side + pairs[..., 4:] / 2]
        gate = nn.sigmoid(pairs[..., 1:2])
        faces = gate * proposals + (1 - gate) * jnp.concatenate(estimates, axis=-1)
        outside = jnp.maximum(jnp.abs(position - 0.5) - 0.5, 0).sum(axis=-1)
        logits = heat[..., 0] + 4 * pairs[..., 0] - 20 * outside
        logits = jnp.where(by_slot[..., -1] > 0, logits, -1e4)
        return FaceCandidates(outputs[..., 0], token_faces, logits, faces)


def select_faces(
    candidates: FaceCandidates, bodies: Float[Array, "slots 4"]
) -> Float[Array, "slots 4"]:
    """Returns the corners of each face, as fractions of its body's box.

    It averages the candidates near the best one, as the mean of two faces would be neither.
    """

    def average_faces(logits: Float[Array, "slots cells"]) -> Float[Array, "slots 1 4"]:
        return (nn.softmax(logits)[..., None] * candidates.faces).sum(axis=1, keepdims=True)

    best = average_faces(_SHARPNESS * candidates.logits)
    offsets = (candidates.faces[..., :2] - best[..., :2]) * jnp.exp(-best[..., 2:])
    face = average_faces(candidates.logits - 2 * jnp.square(offsets).sum(axis=-1))[:, 0]
    corner, size = bodies[:, :2], jnp.maximum(bodies[:, 2:] - bodies[:, :2], 0.1)
    center, half_size = (
        jnp.clip((face[:, :2] - corner) / size, 0, 1),
        jnp.exp(face[:, 2:]) / size / 2,
    )
    return jnp.clip(jnp.hstack([center - half_size, center + half_size]), 0, 1)


def compute_cell_centers(
    grid: Int[Array, "images 2"], cell_count: int
) -> Float[Array, "images cells 2"]:
    row, column = compute_cell_indices(grid, cell_count)
    return jnp.stack([column, row], axis=-1) + 0.5
