"""DETR (Carion et al., ECCV 2020), the object detector, with a ResNet-50 trunk."""

import re

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from point_jax.models.attention import (
    apply_layer_norm,
    apply_linear,
    compute_attention,
    split_heads,
)
from point_jax.models.layers import apply_dense
from point_jax.models.trunks.resnet import ResNet
from point_jax.models.trunks.weights import TORCH_NAMES, KeyPath

PERSON_CLASS = 1  # among COCO's classes

_WIDTH, _HEAD_COUNT, _HIDDEN_WIDTH, _LAYER_COUNT = 256, 8, 2048, 6
HEAD_DIM = _WIDTH // _HEAD_COUNT
_QUERY_COUNT, _CLASS_COUNT = 100, 92
_EPSILON = 1e-5

# Maps the first component of a variable's path to its prefix in transformers' checkpoint.
_CHECKPOINT_PREFIXES = {
    "projection": "model.input_projection",
    "queries": "model.query_position_embeddings.weight",
    r"(encoder|decoder)(\d)": r"model.\1.layers.\2",
    "norm": "model.decoder.layernorm",
    "classes": "class_labels_classifier",
    r"box(\d)": r"bbox_predictor.layers.\1",
}

Sequences = Float[Array, "batch tokens width"]


class Attention(nn.Module):
    """Multi-head attention with its four projections."""

    fused: bool

    @nn.compact
    def __call__(
        self, query: Float[Array, "batch queries width"], key: Sequences, value: Sequences
    ) -> Float[Array, "batch queries width"]:
        inputs = {"q_proj": query, "k_proj": key, "v_proj": value}
        query, key, value = (
            split_heads(apply_linear(x, _WIDTH, name), _HEAD_COUNT) for name, x in inputs.items()
        )
        attended = compute_attention(query, key, value, fused=self.fused)
        return apply_linear(attended, _WIDTH, "out_proj")


class Layer(nn.Module):
    """A layer of the encoder or, given the encoder's output as keys and values, of the decoder."""

    fused_attention: bool

    @nn.compact
    def __call__(
        self,
        x: Sequences,
        positions: Float[Array, "1 tokens width"],
        encoded: tuple[Array, Array] | None = None,
    ) -> Sequences:
        y = Attention(self.fused_attention, name="self_attn")(x + positions, x + positions, x)
        x = apply_layer_norm(x + y, _EPSILON, "self_attn_layer_norm")
        if encoded:
            y = Attention(self.fused_attention, name="encoder_attn")(x + positions, *encoded)
            x = apply_layer_norm(x + y, _EPSILON, "encoder_attn_layer_norm")
        y = apply_linear(nn.relu(apply_linear(x, _HIDDEN_WIDTH, "fc1")), _WIDTH, "fc2")
        return apply_layer_norm(x + y, _EPSILON, "final_layer_norm")


class DetrNetwork(nn.Module):
    """The complete detector, which computes in its input's dtype."""

    fused_attention: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width 3"]
    ) -> tuple[Float[Array, "batch queries classes"], Float[Array, "batch queries 4"]]:
        """Returns each query's logits, and its box's center and size as fractions of the image."""
        maps = ResNet("resnet50", name="trunk")(x, jnp.ones(len(x), bool))
        batch, rows, columns, channels = maps.shape
        cells = apply_linear(maps.reshape(batch, rows * columns, channels), _WIDTH, "projection")
        positions = jnp.asarray(_compute_sine_positions(rows, columns), x.dtype)[None]
        for layer in range(_LAYER_COUNT):
            cells = Layer(self.fused_attention, name=f"encoder{layer}")(cells, positions)

        queries = self.param("queries", nn.initializers.normal(), (_WIDTH, _QUERY_COUNT))
        queries = queries.T[None].astype(x.dtype)
        decoded = jnp.zeros((batch, _QUERY_COUNT, _WIDTH), x.dtype)
        for layer in range(_LAYER_COUNT):
            decoder = Layer(self.fused_attention, name=f"decoder{layer}")
            decoded = decoder(decoded, queries, (cells + positions, cells))
        decoded = apply_layer_norm(decoded, _EPSILON, "norm")

        boxes = nn.relu(apply_dense(decoded, _WIDTH, "box0"))
        boxes = nn.relu(apply_dense(boxes, _WIDTH, "box1"))
        logits = apply_dense(decoded, _CLASS_COUNT, "classes")
        return logits, nn.sigmoid(apply_dense(boxes, 4, "box2"))


def get_checkpoint_key(path: KeyPath) -> str:
    """Returns transformers' name for the variable at a path."""
    first, *rest = path
    if first == "trunk":
        return f"model.backbone.conv_encoder.model.{ResNet().weight_key(tuple(rest))}"
    start = next(
        re.sub(pattern, _CHECKPOINT_PREFIXES[pattern], first)
        for pattern in _CHECKPOINT_PREFIXES
        if re.fullmatch(pattern, first)
    )
    return ".".join([start, *(TORCH_NAMES.get(name, name) for name in rest)])


def _compute_sine_positions(rows: int, columns: int) -> Float[np.ndarray, "cells width"]:
    """Encodes each cell's row, and then its column, as pairs of a sine and a cosine."""
    periods = 10_000 ** np.linspace(0, 1, _WIDTH // 4, endpoint=False)
    coordinates = (np.indices((rows, columns)).reshape(2, -1).T + 1) / (rows, columns)
    angles = 2 * np.pi * coordinates[..., None] / periods
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(rows * columns, _WIDTH)
