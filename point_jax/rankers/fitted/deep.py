"""The two deep cues: a fixed backbone's pooled features of two regions around each person."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from data_pipelines.boxes import Boxes, BoxKind, get_box_sizes, scale_boxes
from data_pipelines.images.resize import BilinearCropper
from data_pipelines.inputs import Inputs, Slots
from data_pipelines.records import Pixels
from point_jax.models.build import Variables, resolve_dtype
from point_jax.models.features import Features
from point_jax.models.trunks.base import Trunk, TrunkOptions, build_trunk
from point_jax.runtime import parallel

# In box sizes. The paper gives the action's, and for appearance says only "around the person".
_REGION_SCALES = {"action": {"face": 6.0, "body": 3.0}, "appearance": {"face": 3.0, "body": 1.25}}
DEEP_CUES = tuple(_REGION_SCALES)
SCENE = "scene"  # an additional cue, of the image instead of a person


def select_deep_cues(cues: Sequence[str]) -> tuple[str, ...]:
    """Returns those of `cues` that are deep, in a fixed order."""
    return tuple(cue for cue in DEEP_CUES if cue in cues)


@dataclasses.dataclass(frozen=True)
class RegionTransform:
    """Crops a square patch per person for each of `cues` and, `with_scene`, one of the image."""

    size: int
    box_kind: BoxKind
    cues: tuple[str, ...]
    with_scene: bool = False

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        smallest = _REGION_SCALES["appearance"][self.box_kind] * get_box_sizes(boxes)
        return self.size / np.min(smallest, initial=min(width, height))

    def __call__(
        self, pixels: Pixels, boxes: Boxes, rng: np.random.Generator | None = None
    ) -> Inputs:
        crop = BilinearCropper(pixels)
        regions = {cue: scale_boxes(boxes, _REGION_SCALES[cue][self.box_kind]) for cue in self.cues}
        people = {
            cue: np.stack([crop(region, self.size) for region in regions[cue]]) for cue in regions
        }
        full_image = np.array([0.0, 0, *pixels.shape[1::-1]])
        return Inputs({SCENE: crop(full_image, self.size)} if self.with_scene else {}, people)


class PooledFeatures(Features):
    """Concatenates each person's `cues`. Without an `action_trunk`, one trunk serves both."""

    appearance_trunk: Trunk
    action_trunk: Trunk | None
    patch_size: int
    cues: tuple[str, ...]
    dtype: np.dtype
    with_scene: bool = False

    def __call__(
        self, slots: Slots, train: bool = False
    ) -> tuple[Float[Array, "slots width"], Float[Array, "images scene"]]:
        mask = jnp.asarray(slots.person_mask)

        def pool_cue(cue: str) -> Array:
            trunk = self.appearance_trunk
            if cue == "action" and self.action_trunk:
                trunk = self.action_trunk
            maps = self.run_trunk(trunk, jnp.asarray(slots.people[cue]), mask, train=False)
            return maps.mean((1, 2), jnp.float32)

        scenes = jnp.zeros((len(slots.image_mask), 0))
        if self.with_scene:
            scene_patches = slots.images[SCENE]
            maps = self.run_trunk(
                self.appearance_trunk, scene_patches, slots.image_mask, train=False
            )
            scenes = maps.mean((1, 2), jnp.float32)
        return jnp.hstack([pool_cue(cue) for cue in self.cues]), scenes

    def transform(self, box_kind: BoxKind) -> RegionTransform:
        return RegionTransform(self.patch_size, box_kind, self.cues, self.with_scene)


@dataclasses.dataclass(frozen=True)
class DeepSettings:
    """The backbone of the deep cues, as a fitted model stores it."""

    trunk: str
    trunk_width: int
    stages: int
    patch_size: int
    has_action_trunk: bool
    chunk: int

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        section = config.personrank
        return cls(
            section.trunk,
            section.trunk_width,
            section.stages,
            section.patch_size,
            bool(section.action_weights),
            config.eval.chunk,
        )


def build_features(
    settings: DeepSettings, cues: tuple[str, ...], with_scene: bool = False
) -> PooledFeatures:
    """Returns the extractor of these deep cues."""
    trunk = build_trunk(TrunkOptions(settings.trunk, settings.trunk_width, settings.stages))
    action_trunk = trunk.clone() if settings.has_action_trunk else None
    dtype = resolve_dtype("auto", jax.default_backend())
    return PooledFeatures(trunk, action_trunk, settings.patch_size, cues, dtype, with_scene)


def initialize_weights(features: PooledFeatures, config: ConfigDict) -> Variables:
    """Returns the extractor's variables, from the weights that `config.personrank` names."""
    patch = np.zeros((1, features.patch_size, features.patch_size, 3), np.uint8)
    mask = np.ones(1, bool)
    slots = Slots({}, dict.fromkeys(features.cues, patch), mask, mask, np.zeros(1, np.int32))

    def sample_variables() -> Variables:
        return dict(features.init(jax.random.key(0), slots))

    shapes = jax.eval_shape(sample_variables)
    values: dict[tuple[str, ...], Any] = {}
    for trunk in features.get_trunks():
        setting = "personrank.action_weights" if trunk == "action_trunk" else "personrank.weights"
        values |= features.load_pretrained(trunk, config[setting], shapes, setting)
    if len(values) < len(flatten_dict(shapes)):
        values = flatten_dict(jax.jit(sample_variables)()) | values
    return unflatten_dict(values)


def build_encoder(features: PooledFeatures, variables: Variables) -> Callable[[Slots], Any]:
    """Returns the function that extracts the cues on all local devices."""
    optimize, encode = _build_functions(features)
    return functools.partial(encode, optimize(parallel.replicate_tree(variables)))


@functools.lru_cache(maxsize=4)
def _build_functions(features: PooledFeatures) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def optimize_variables(variables: Variables) -> Variables:
        prepared = features.optimize_for_inference(variables)
        return features.optimize_for_cpu(prepared) if jax.default_backend() == "cpu" else prepared

    return jax.jit(optimize_variables), parallel.map_forward(features.apply)
