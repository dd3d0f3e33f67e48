"""One-pass features: one trunk pass per image serves all its people. Not the paper's model."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from data_pipelines.boxes import BoxKind
from data_pipelines.frames import FrameTransform
from data_pipelines.inputs import ChunkShape, Slots, Transform
from point_jax.models.features import Features, drop_channels
from point_jax.models.features.roi_align import apply_roi_align
from point_jax.models.layers import apply_dense
from point_jax.models.trunks.base import Trunk

# For each region: the bins along its side, and the samples along the side of a bin.
_POOLING = {"interior": (3, 2), "exterior": (1, 6)}
_GEOMETRY_WIDTH = 64
# Without this gain, Adam would move the many appearance weights faster than the few of geometry.
_GEOMETRY_GAIN = 3
_PERSON_SLOT_COUNT = 512


class FrameFeatures(Features):
    """Computes each person's feature from the map around their box, and from its geometry."""

    frame_trunk: Trunk
    frame_size: int
    cues: tuple[str, ...]
    width: int
    dropout: float
    dtype: np.dtype

    @nn.compact
    def __call__(
        self, slots: Slots, train: bool = False
    ) -> tuple[Float[Array, "slots width"], Float[Array, "images width"]]:
        slots = jax.tree.map(jnp.asarray, slots)
        trunk = self.frame_trunk
        maps = self.run_trunk(trunk, slots.images["frame"], slots.image_mask, train)

        def pool_boxes(boxes: Array, image_index: Array, bins: int, samples: int) -> Array:
            cells = apply_roi_align(maps, boxes / trunk.stride, image_index, bins, samples)
            return cells.reshape(boxes.shape[0], -1)

        person = jnp.zeros((slots.person_mask.shape[0], self.width))
        regions = [cue for cue in _POOLING if cue in self.cues]
        if regions:
            pooled = [
                pool_boxes(slots.people[cue], slots.image_index, *_POOLING[cue]) for cue in regions
            ]
            appearance = jnp.hstack(pooled)
            if train and self.dropout:
                appearance = drop_channels(appearance, self.dropout, slots.people["seed"])
            person += apply_dense(appearance, self.width, "person_dense")
        if "location" in self.cues:
            hidden = apply_dense(slots.people["geometry"], _GEOMETRY_WIDTH, "geometry_hidden")
            person += _GEOMETRY_GAIN * apply_dense(nn.relu(hidden), self.width, "geometry_dense")
        event = pool_boxes(slots.images["photo"], jnp.arange(len(maps)), 1, 24)
        return person, apply_dense(event, self.width, "event_dense")

    @nn.nowrap
    def transform(self, box_kind: BoxKind) -> Transform:
        return FrameTransform(self.frame_size, box_kind)

    @nn.nowrap
    def list_chunk_shapes(self, chunk: int) -> list[ChunkShape]:
        return list_image_chunk_shapes(chunk)

    @nn.nowrap
    def choose_chunk(self, batch_size: int) -> int:
        return batch_size // math.ceil((self.frame_size / 640) ** 2)


def list_image_chunk_shapes(chunk: int) -> list[ChunkShape]:
    """Returns the shapes to compile. `chunk` counts images, as people cost almost nothing."""
    image_counts = sorted({1, math.ceil(chunk / 4), math.ceil(chunk / 2), chunk})
    return [ChunkShape(1, 64), *(ChunkShape(count, _PERSON_SLOT_COUNT) for count in image_counts)]
