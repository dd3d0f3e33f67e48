"""DINOv2 (Oquab et al., 2023): a self-supervised vision transformer."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from data_pipelines.errors import UserError
from point_jax.models.attention import (
    apply_affine,
    apply_layer_norm,
    apply_linear,
    can_fuse_attention,
    compute_attention,
    compute_attention_logits,
    split_heads,
)
from point_jax.models.layers import HIGHEST_PRECISION
from point_jax.models.patch_grid import compute_cell_indices, compute_cell_mask
from point_jax.models.trunks.base import TRUNKS, Tokens, TokenTrunk, Trunk, TrunkOptions
from point_jax.models.trunks.weights import TORCH_NAMES, KeyPath

_HEAD_COUNTS = {"dinov2_small": 6, "dinov2_base": 12}
_PRETRAINED = {
    "dinov2_small": "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "dinov2_base": "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415",
}
_STAGE_COUNT, _BLOCKS_PER_STAGE = 4, 3
_POSITION_GRID_SIZE = 37  # the rows and the columns of the position embedding
_EPSILON = 1e-6

# Maps the components of a variable's path to those of its key in transformers' checkpoint.
_CHECKPOINT_KEYS = {
    "patch_kernel": "embeddings.patch_embeddings.projection.weight",
    "patch_bias": "embeddings.patch_embeddings.projection.bias",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "norm": "layernorm",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "output": "attention.output.dense",
    "gain1": "layer_scale1.lambda1",
    "expand": "mlp.fc1",
    "contract": "mlp.fc2",
    "gain2": "layer_scale2.lambda1",
}


class Block(nn.Module):
    """A transformer block. It also returns the class token's attention to every token.

    Its products are in `dtype`. The tokens stay float32, as rounding errors would accumulate.
    """

    heads: int
    dtype: DTypeLike
    fused_attention: bool

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens width"], mask: Bool[Array, "batch heads tokens"]
    ) -> tuple[Float[Array, "batch tokens width"], Float[Array, "batch heads tokens"]]:
        width = x.shape[-1]

        def create_gain(name: str) -> Array:
            return self.param(name, nn.initializers.ones, (width,))[None, None]

        y = apply_layer_norm(x, _EPSILON, "norm1").astype(self.dtype)
        query, key, value = (
            split_heads(apply_linear(y, width, name), self.heads)
            for name in ("query", "key", "value")
        )
        attended = compute_attention(query, key, value, mask, self.fused_attention)
        x += create_gain("gain1") * apply_linear(attended, width, "output")
        y = apply_layer_norm(x, _EPSILON, "norm2").astype(self.dtype)
        y = apply_linear(y, 4 * width, "expand")
        x += create_gain("gain2") * apply_linear(_apply_gelu(y), width, "contract")
        return x, nn.softmax(compute_attention_logits(query[:, :, :1], key, mask)[:, :, 0])


@TRUNKS.register(*_HEAD_COUNTS)
class Dinov2(TokenTrunk):
    """DINOv2-small or DINOv2-base, which computes in its input's dtype.

    Attributes:
        variant: "dinov2_small" or "dinov2_base".
        head_width: The channels of each attention head.
        stages: How many of its four stages, of three blocks each, are built.
        frozen_stages: This many leading stages, and the embedding with them, are not trained.
        fused_attention: Whether cuDNN computes the attention. `adapt_to_device` sets it.
    """

    variant: str = "dinov2_small"
    head_width: int = 64
    stages: int = _STAGE_COUNT
    frozen_stages: int = 0
    # Stored models identify a trunk by its repr and its fields, so both must leave this out.
    fused_attention: bool = dataclasses.field(
        default=False, repr=False, kw_only=True, metadata={"depends_on_device": True}
    )

    stride = 14

    @nn.compact
    def compute_tokens(
        self, patches: Float[Array, "batch cells 14 14 3"], grid: Int[Array, "batch 2"]
    ) -> Tokens:
        heads = _HEAD_COUNTS[self.variant]
        width = heads * self.head_width
        initializer = nn.initializers.normal(0.02)
        kernel = self.param("patch_kernel", initializer, (*patches.shape[2:], width))
        bias = self.param("patch_bias", nn.initializers.zeros, (width,))
        class_token = self.param("class_token", initializer, (1, 1, width))
        positions = self.param("positions", initializer, (1, 1 + _POSITION_GRID_SIZE**2, width))

        batch, cell_count = patches.shape[:2]
        is_valid = compute_cell_mask(grid, cell_count)
        flat = jnp.where(is_valid[..., None], patches.reshape(batch, cell_count, -1), 0)
        x = apply_affine(flat, kernel.reshape(-1, width), bias)
        x += _resize_positions(positions[0, 1:], grid, cell_count)
        first = jnp.tile(class_token + positions[:, :1], (batch, 1, 1))
        x = jnp.concatenate([first, x], axis=1)

        mask = jnp.pad(is_valid, [(0, 0), (1, 0)], constant_values=True)[:, None].repeat(heads, 1)
        # The gradient of fused attention needs an even number of tokens.
        if self.fused_attention and cell_count % 2 == 0:
            x, mask = jnp.pad(x, [(0, 0), (0, 1), (0, 0)]), jnp.pad(mask, [(0, 0), (0, 0), (0, 1)])
        outputs, attention = [], []
        for block in range(self.stages * _BLOCKS_PER_STAGE):
            layer = Block(heads, patches.dtype, self.fused_attention, name=f"block{block}")
            x, weights = layer(x, mask)
            outputs.append(x)
            attention.append(weights[..., 1 : 1 + cell_count])
        x = apply_layer_norm(x[:, : 1 + cell_count], _EPSILON, "norm")
        intermediate = outputs[3 * len(outputs) // 4 - 1][:, : 1 + cell_count]
        return Tokens(x[:, 1:], intermediate[:, 1:], x[:, 0], jnp.stack(attention, axis=1))

    @property
    def named_weights(self) -> Mapping[str, str]:  # type: ignore[override]
        pinned = _PRETRAINED[self.variant]
        return {"dinov2": pinned, pinned.partition("@")[0]: pinned, pinned: pinned}

    @classmethod
    def from_options(cls, options: TrunkOptions) -> Trunk:
        if options.stages > _STAGE_COUNT:
            raise UserError(f"DINOv2 has at most 4 stages, but `stages` is {options.stages}.")
        return cls(options.name, options.width, options.stages, options.frozen_stages)

    @property
    def is_fully_frozen(self) -> bool:  # type: ignore[override]
        return self.frozen_stages == self.stages

    @nn.nowrap
    def is_frozen(self, path: KeyPath) -> bool:
        if path[0] == "norm":
            return self.is_fully_frozen
        block = int(path[0].removeprefix("block")) if path[0].startswith("block") else 0
        return block < self.frozen_stages * _BLOCKS_PER_STAGE

    @nn.nowrap
    def weight_key(self, path: KeyPath) -> str:
        """Returns transformers' name for the variable."""
        key = ".".join((_CHECKPOINT_KEYS | TORCH_NAMES).get(name, name) for name in path)
        return re.sub("^block", "encoder.layer.", key)

    @nn.nowrap
    def adapt_to_device(self, platform: str, dtype: DTypeLike) -> Trunk:
        """Uses fused attention if it passes its check on the device."""
        return self.clone(fused_attention=can_fuse_attention(platform, dtype, self.head_width))

    @nn.nowrap
    def for_ranking(self, variables: dict[str, Any], dtype: DTypeLike) -> dict[str, Any]:
        """Casts the matrices to `dtype`."""
        return jax.tree.map(lambda x: x.astype(dtype) if x.ndim == 2 else x, variables)


def _apply_gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Computes GELU as PyTorch does. JAX's uses erfc, which takes twice as long."""
    x32 = x.astype(jnp.float32)
    return (x32 / 2 * (1 + jax.lax.erf(x32 * 2**-0.5))).astype(x.dtype)


def _resize_positions(
    positions: Float[Array, "trained width"], grid: Int[Array, "batch 2"], cell_count: int
) -> Float[Array, "batch cells width"]:
    """Resizes the position embedding to each image's grid, which may differ within a batch."""
    rows, columns = jnp.split(jnp.maximum(grid, 1), 2, axis=1)
    row, column = compute_cell_indices(grid, cell_count)
    row_weights = _compute_bicubic_weights(row, rows)[..., :, None]
    column_weights = _compute_bicubic_weights(column, columns)[..., None, :]
    weights = (row_weights * column_weights).reshape(grid.shape[0], cell_count, -1)
    return jnp.matmul(weights, positions, precision=HIGHEST_PRECISION)


def _compute_bicubic_weights(
    index: Int[Array, "batch cells"], length: Int[Array, "batch 1"]
) -> Float[Array, "batch cells side"]:
    """Returns each trained row's weight in row `index` of `length`, as in PyTorch's bicubic."""
    coordinate = ((index + 0.5) * _POSITION_GRID_SIZE / length - 0.5)[..., None]
    taps = jnp.floor(coordinate) + jnp.arange(-1, 3)[None, None]
    d = jnp.abs(taps - coordinate)
    a = -0.75
    weights = jnp.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)
    source_indices = jnp.clip(taps, 0, _POSITION_GRID_SIZE - 1).astype(int)
    sources = nn.one_hot(source_indices, _POSITION_GRID_SIZE)
    return (weights[..., None] * sources).sum(axis=-2)
