"""The paper's features: a trunk each for a person's two patches and for the scene."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from data_pipelines.boxes import BoxKind
from data_pipelines.inputs import Slots, Transform
from data_pipelines.patches import PatchTransform
from point_jax.models import convolution
from point_jax.models.convolution import Conv
from point_jax.models.features import Features, drop_channels
from point_jax.models.layers import (
    HIGHEST_PRECISION,
    apply_dense,
    choose_precision,
    make_torch_initializer,
)
from point_jax.models.pooling import max_pool
from point_jax.models.trunks.base import Trunk


def compute_heat_map_factors(
    cells: Int[Array, "people 4"], size: int
) -> Float[Array, "2 people size"]:
    """Returns a row and a column for each box, whose outer product is 1 inside it and 0 outside."""
    grid = jnp.arange(size)[None, None]
    inside = (cells[:, :2, None] <= grid) & (grid < cells[:, 2:, None])
    return inside.swapaxes(0, 1).astype(jnp.float32)


class HeatMapConv(nn.Module):
    """Applies a 5×5 convolution to the map `y_factor ⊗ x_factor`, one axis at a time.

    As an ordinary convolution it would have one input channel, which is slow in every library.
    """

    width: int

    @nn.compact
    def __call__(
        self, x_factor: Float[Array, "people size"], y_factor: Float[Array, "people size"]
    ) -> Float[Array, "people size size width"]:
        kernel = self.param("kernel", make_torch_initializer(25), (5, 5, 1, self.width))
        bias = self.param("bias", make_torch_initializer(25), (self.width,))

        def extract_windows(line: Array) -> Float[Array, "people size 5"]:
            starts = np.arange(line.shape[1])[:, None]
            return jnp.pad(line, [(0, 0), (2, 2)])[:, starts + np.arange(5)]

        rows = jnp.einsum(
            "pyi,ijc->pyjc", extract_windows(y_factor), kernel[:, :, 0], precision=HIGHEST_PRECISION
        )
        rows, columns = rows.astype(x_factor.dtype), extract_windows(x_factor)
        maps = jnp.einsum("pyjc,pxj->pyxc", rows, columns, precision=choose_precision(rows))
        return maps + bias.astype(rows.dtype)[None, None, None]


class PatchFeatures(Features):
    """Computes the paper's person and event features from patches.

    As in the released model, there are no activations outside the trunks. A cue is left out by
    giving it no trunk or no widths. Without a scene trunk, the event feature g is zero.
    """

    interior_trunk: Trunk | None
    exterior_trunk: Trunk | None
    scene_trunk: Trunk | None
    patch_size: int
    released: bool
    location_widths: tuple[int, ...]
    person_widths: tuple[int, ...]
    event_width: int
    width: int
    dropout: float
    dtype: np.dtype

    @nn.compact
    def __call__(
        self, slots: Slots, train: bool = False
    ) -> tuple[Float[Array, "slots width"], Float[Array, "images width"]]:
        images, people, image_mask, person_mask, _ = jax.tree.map(jnp.asarray, slots)

        trunks = {"interior": self.interior_trunk, "exterior": self.exterior_trunk}
        maps = [
            self.run_trunk(trunk, people[cue], person_mask, train)
            for cue, trunk in trunks.items()
            if trunk
        ]
        if maps and train and self.dropout:
            maps = [drop_channels(jnp.concatenate(maps, axis=-1), self.dropout, people["seed"])]
        if self.location_widths:
            location = self._encode_location(people["cells"])
            if maps and location.shape[1:3] != maps[0].shape[1:3]:  # as at a stride of 14
                shape = (*maps[0].shape[:3], location.shape[-1])
                location = jax.image.resize(location, shape, "linear")
            maps.append(location)

        person = Conv(self.person_widths[0], 3, name="person_conv1")(jnp.concatenate(maps, axis=-1))
        person = max_pool(person, min(3, person.shape[1]))
        person = Conv(self.person_widths[1], 3, name="person_conv2")(person).max(axis=(1, 2))
        person = apply_dense(person, self.width, "person_dense")
        if not self.scene_trunk:
            return person, jnp.zeros((len(image_mask), self.width))
        scene = self.run_trunk(self.scene_trunk, images["scene"], image_mask, train)
        event = Conv(self.event_width, 3, name="event_conv")(scene).max(axis=(1, 2))
        return person, apply_dense(event, self.width, "event_dense")

    def _encode_location(
        self, cells: Int[Array, "slots 4"]
    ) -> Float[Array, "slots side side channels"]:
        def downsample_map(x: Array) -> Array:  # an odd size rounds up, as it does in the trunks
            return max_pool(x, 2, padding=(0, x.shape[1] % 2))

        first, *others = self.location_widths
        x_factor, y_factor = compute_heat_map_factors(cells, self.patch_size).astype(self.dtype)
        amplitude = 255 if self.released else 1
        x = HeatMapConv(first, name="location_conv1")(x_factor, amplitude * y_factor)
        x = downsample_map(x)
        for layer, width in enumerate(others, 2):
            x = downsample_map(Conv(width, 5, name=f"location_conv{layer}")(x))
        return x

    @nn.nowrap
    def optimize_for_cpu(self, variables: dict[str, Any]) -> dict[str, Any]:
        variables = super().optimize_for_cpu(variables)
        params = variables["params"]
        convs = [name for name in params if "_conv" in name and name != "location_conv1"]
        optimized = {name: convolution.optimize_for_cpu(params[name]) for name in convs}
        return variables | {"params": params | optimized}

    @nn.nowrap
    def transform(self, box_kind: BoxKind) -> Transform:
        return PatchTransform(self.patch_size, box_kind, self.released)
