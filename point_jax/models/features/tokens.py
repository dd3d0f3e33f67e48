"""Token features: the one-pass model on a vision transformer. Not the paper's model."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from data_pipelines.boxes import BoxKind
from data_pipelines.inputs import ChunkShape, Slots, Transform
from data_pipelines.tokens import PatchListTransform
from point_jax.models.features import Features, drop_channels
from point_jax.models.features.face_locator import FaceLocator, select_faces
from point_jax.models.features.one_pass import list_image_chunk_shapes
from point_jax.models.layers import HIGHEST_PRECISION, apply_dense
from point_jax.models.patch_grid import compute_cell_indices, compute_cell_mask
from point_jax.models.trunks.base import Tokens, TokenTrunk

_REGION_COUNT, _GEOMETRY_WIDTH = 3, 12
_ATTENTION_LAYER_COUNT = 3
# The cue of each region: the box, its surroundings, and the torso or the head.
_REGION_CUES = ("interior", "exterior", "exterior")
# Under Adam, an input's scale determines how fast its weights affect the output.
_APPEARANCE_GAIN, _COSINE_GAIN, _EVENT_GAIN = 0.15, 12, 0.1
_PERSON_GAIN = 10  # a larger gain makes the relation weights less uniform


class TokenFeatures(Features):
    """Computes each person's feature from the tokens in and around their box, and their attention.

    `__call__` has no parameters except the trunk's, so with a frozen trunk its output is cached.
    `embed_people` is the part that is always trained. Any `face_locator` is frozen, and its result
    is sown as `located_faces`, so that it is no part of the cached output.
    """

    token_trunk: TokenTrunk
    frame_size: int
    cues: tuple[str, ...]
    width: int
    dropout: float
    dtype: np.dtype
    platform: str = "cpu"
    centering: bool = True
    face_locator: FaceLocator | None = None

    def __call__(
        self, slots: Slots, train: bool = False
    ) -> tuple[Float[Array, "slots description"], Float[Array, "images scene"]]:
        """Returns each person's regions, attention and geometry, and each image's two tokens."""
        slots = jax.tree.map(jnp.asarray, slots)
        grid = slots.images["grid"]
        tokens, cells = self.compute_cells(slots.images["patches"], grid)
        if self.face_locator:
            bodies = slots.people["regions"][:, 0]
            candidates = self.face_locator(cells, grid, bodies, slots.image_index)
            self.sow("intermediates", "located_faces", select_faces(candidates, bodies))
        last, _ = jnp.split(cells, 2, axis=-1)
        image_count, cell_count = cells.shape[:2]
        is_valid = compute_cell_mask(grid, cell_count)
        attention = tokens.attention[:, -_ATTENTION_LAYER_COUNT:]
        attention = attention.reshape(image_count, -1, cell_count)
        attention *= is_valid.sum(axis=1)[:, None, None]  # uniform attention becomes 1 for any grid
        weights = _compute_pooling_weights(
            slots.people["regions"], grid[slots.image_index], cell_count
        )
        weights = weights[:, :, None] * nn.one_hot(slots.image_index, image_count)[:, None, :, None]
        appearance = jnp.einsum("sric,icw->srw", weights, cells, precision=HIGHEST_PRECISION)
        attended = jnp.einsum("sic,ihc->sh", weights[:, 0], attention, precision=HIGHEST_PRECISION)
        people = [
            appearance.reshape(appearance.shape[0], -1),
            jnp.log(attended + 1e-3),
            slots.people["geometry"],
        ]
        class_token = _standardize_features(tokens.class_token)
        scene = [class_token, _compute_masked_mean(last, is_valid)[:, 0]]
        return jnp.hstack(people), jnp.hstack(scene)

    def compute_cells(
        self, patches: Shaped[Array, "images cells side side 3"], grid: Int[Array, "images 2"]
    ) -> tuple[Tokens, Float[Array, "images cells channels"]]:
        """Returns the trunk's output, and each patch's standardized tokens from two blocks."""
        as_images = patches.reshape(-1, *patches.shape[2:])
        normalized = self.token_trunk.normalise(as_images).reshape(patches.shape)
        tokens = self.token_trunk.compute_tokens(normalized.astype(self.dtype), grid)
        blocks = (tokens.patch_tokens, tokens.intermediate_tokens)
        return tokens, jnp.concatenate([_standardize_features(x) for x in blocks], axis=-1)

    @nn.compact
    def embed_people(
        self,
        people: Float[Array, "images people description"],
        events: Float[Array, "images scene"],
        mask: Bool[Array, "images people"],
        seeds: UInt32[Array, "images people"] | None = None,
    ) -> tuple[Float[Array, "images people width"], Float[Array, "images width"]]:
        """Compares each person with the scene and with the group, and projects the result."""
        summary, _ = jnp.split(events, 2, axis=1)
        people = jnp.where(mask[..., None], people, 0)
        ends = (2 * _REGION_COUNT * summary.shape[1], people.shape[-1] - _GEOMETRY_WIDTH)
        appearance, attention, geometry = jnp.split(people, ends, axis=-1)

        parts = [geometry] if "location" in self.cues else []
        parts += [attention] if "interior" in self.cues else []
        regions = []
        region_features = jnp.split(appearance, _REGION_COUNT, axis=-1)
        for cue, region in zip(_REGION_CUES, region_features, strict=True):
            if cue in self.cues:
                regions.append(_APPEARANCE_GAIN * region)
                last = _normalize_l2(jnp.split(region, 2, axis=-1)[0])
                group_mean = self.centering * _compute_masked_mean(last, mask)
                for other in (summary[:, None], group_mean):
                    cosine = (last * _normalize_l2(other)).sum(axis=-1, keepdims=True)
                    parts.append(_COSINE_GAIN * cosine)

        # Importance is relative, so the features are centered on the image's mean.
        measures = jnp.concatenate(parts, axis=-1)
        centered = measures - self.centering * _compute_masked_mean(measures, mask)
        person = _apply_small_init_dense(centered, self.width, "measures_dense")
        if regions:
            appearance = jnp.concatenate(regions, axis=-1)
            centered = appearance - self.centering * _compute_masked_mean(appearance, mask)
            appearance = centered.reshape(mask.size, -1)
            if seeds is not None and self.dropout:
                appearance = drop_channels(appearance, self.dropout, seeds.ravel())
            projected = _apply_small_init_dense(appearance, self.width, "looks_dense")
            person += projected.reshape(person.shape)
        person *= _PERSON_GAIN
        return person, apply_dense(_EVENT_GAIN * summary, self.width, "event_dense")

    @property
    def frozen_as(self) -> str | None:  # type: ignore[override]
        if not self.token_trunk.is_fully_frozen:
            return None
        return f"tokens 1, {self.token_trunk}, {self.frame_size}, {self.dtype}"

    @nn.nowrap
    def transform(self, box_kind: BoxKind) -> Transform:
        return PatchListTransform(self.frame_size, self.token_trunk.stride, box_kind)

    @nn.nowrap
    def list_chunk_shapes(self, chunk: int) -> list[ChunkShape]:
        # On a CPU, one image's tokens fit in the cache, and several images' do not.
        return list_image_chunk_shapes(1 if self.platform == "cpu" else chunk)

    @nn.nowrap
    def choose_chunk(self, batch_size: int) -> int:
        # Plain attention's memory is quadratic in the number of tokens.
        return batch_size // math.ceil((self.frame_size / 448) ** 4)


def _apply_small_init_dense(x: Float[Array, "*batch inputs"], width: int, name: str) -> Array:
    """Applies a dense layer initialized near zero, as few images cannot train out initial noise."""
    initializer = nn.initializers.normal(0.02 / x.shape[-1] ** 0.5)
    return nn.Dense(
        width, use_bias=False, precision=HIGHEST_PRECISION, kernel_init=initializer, name=name
    )(x)


def _compute_pooling_weights(
    regions: Float[Array, "slots regions 4"], grid: Int[Array, "slots 2"], cell_count: int
) -> Float[Array, "slots regions cells"]:
    """Returns the fraction of each region that lies in each cell of its image's grid."""
    row, column = compute_cell_indices(grid, cell_count)
    corners = jnp.stack([column, row, column, row], axis=-1)
    inside = jnp.clip(regions[:, :, None] - corners[:, None], 0, 1)
    areas = (inside[..., 2:] - inside[..., :2]).prod(axis=-1)
    return areas / jnp.maximum(areas.sum(axis=-1, keepdims=True), 1e-9)


def _standardize_features(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    return nn.standardize(x.astype(jnp.float32), epsilon=1e-6)


def _normalize_l2(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-9)


def _compute_masked_mean(
    x: Float[Array, "sets members width"], mask: Bool[Array, "sets members"]
) -> Float[Array, "sets 1 width"]:
    total = x.sum(axis=1, keepdims=True, where=mask[..., None])
    return total / jnp.maximum(mask.sum(axis=1), 1)[:, None, None]
