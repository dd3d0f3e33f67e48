"""The feature extractor interface. The built-in extractors are in this package."""

import abc
import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, path_aware_map
from jaxtyping import Array, Bool, Float, Shaped, UInt32

from data_pipelines.boxes import BoxKind
from data_pipelines.errors import UserError
from data_pipelines.inputs import ChunkShape, Slots, Transform
from point_jax.models.trunks.base import Trunk
from point_jax.models.trunks.weights import KeyPath

__all__ = ["Features"]

# (images, people) for a chunk of 32 people. Portraits need more image slots than crowds.
_CHUNK_SHAPES = ((1, 8), (2, 16), (2, 24), (4, 32), (8, 32), (16, 32), (24, 32), (32, 32))


class Features(nn.Module, abc.ABC):
    """A feature extractor, with the transform that computes its inputs on the host.

    Any field that holds a `Trunk` is initialized from `model.weights`, and trains at
    `train.trunk_rate`.

    Attributes:
        dtype: The dtype that its convolutions compute in.
        frozen_as: If nothing in `__call__` is trained or random, a cache key that changes with what
            it computes. Training then calls it only once for each image.
    """

    dtype = np.dtype("float32")
    frozen_as: ClassVar[str | None] = None

    @abc.abstractmethod
    def __call__(
        self, slots: Slots, train: bool = False
    ) -> tuple[Float[Array, "slots width"], Float[Array, "images scene"]]:
        """Computes the features.

        Args:
            slots: The people of several images in one flat, masked list, and those images.
            train: Whether this is a training step.

        Returns:
            The feature f of each person slot, and the event feature g of each image.
        """

    def embed_people(
        self,
        people: Float[Array, "images people encoded"],
        events: Float[Array, "images scene"],
        mask: Bool[Array, "images people"],
        seeds: UInt32[Array, "images people"] | None = None,
    ) -> tuple[Float[Array, "images people width"], Float[Array, "images _"]]:
        """Transforms the features once each image's people are grouped.

        The default is the identity.

        Args:
            people: What `__call__` returned for the people, as padded sets.
            events: What it returned for the images.
            mask: Which people are valid, as opposed to padding.
            seeds: In training, each person's seed for dropout.
        """
        return people, events

    @abc.abstractmethod
    def transform(self, box_kind: BoxKind) -> Transform:
        """Returns the `Transform` that computes this extractor's inputs.

        Args:
            box_kind: "face" or "body".
        """

    @nn.nowrap
    def run_trunk(
        self,
        trunk: Trunk,
        pixels: Shaped[np.ndarray | Array, "batch height width 3"],
        mask: Bool[np.ndarray | Array, " batch"],
        train: bool,
    ) -> Float[Array, "batch rows columns channels"]:
        """Normalizes images, and applies a trunk to them in `dtype`.

        Args:
            trunk: One of this extractor's trunks.
            pixels: RGB images with values from 0 to 255.
            mask: Which images are valid, as opposed to padding.
            train: Whether this is a training step.

        Returns:
            The trunk's feature map.
        """
        x = trunk.normalise(jnp.asarray(pixels)).astype(self.dtype)
        return trunk(x, jnp.asarray(mask), train)

    @nn.nowrap
    def list_chunk_shapes(self, chunk: int) -> list[ChunkShape]:
        """Returns the shapes that inference compiles, in ascending order of size.

        Here `chunk` counts people, as suits an extractor whose work is done for each person.
        """
        shapes = [
            ChunkShape(-(-images * chunk // 32), -(-people * chunk // 32))
            for images, people in _CHUNK_SHAPES
        ]
        return list(dict.fromkeys(shapes))

    @nn.nowrap
    def choose_chunk(self, batch_size: int) -> int:
        """Returns a `chunk` that fits where `batch_size` images of the default size do.

        The default is 0, which leaves the choice to the model's stored `eval.chunk`.
        """
        return 0

    @nn.nowrap
    def get_trunks(self) -> dict[str, Trunk]:
        """Returns the fields that hold a trunk, by name."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in fields.items() if isinstance(value, Trunk)}

    @nn.nowrap
    def load_pretrained(
        self, trunk_name: str, weights: str, shapes: dict[str, Any], setting: str
    ) -> dict[KeyPath, np.ndarray]:
        """Returns one trunk's pretrained weights, flattened to the key paths of `shapes`.

        Args:
            trunk_name: The field that holds the trunk.
            weights: What `Trunk.pretrained` takes, or "random" for none.
            shapes: This extractor's variables, by collection.
            setting: The setting that `weights` came from, to name in an error.
        """
        trunk_shapes = flatten_dict(get_child_variables(trunk_name, shapes))
        if weights == "random" or not trunk_shapes:
            return {}
        try:
            loaded = self.get_trunks()[trunk_name].pretrained(weights, trunk_shapes)
        except UserError as error:
            choices = (*self.get_trunks()[trunk_name].named_weights, "random")
            names = [f'"{name}"' for name in choices if "@" not in name]
            raise UserError(
                f"config.{setting}: {error}. Pass --config.{setting}=FILE with a .safetensors "
                f"file, a hub name, or one of {', '.join(names)}."
            ) from None
        return {
            (collection, trunk_name, *path): value for (collection, *path), value in loaded.items()
        }

    @nn.nowrap
    def optimize_for_inference(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Returns variables that compute the same features faster, and cannot be trained."""
        trunks = self.get_trunks()

        def cast_kernel(path: Any, value: Array) -> Array:
            is_convolution = path[-1] == "kernel" and value.ndim == 4
            return value.astype(self.dtype) if is_convolution and path[1] not in trunks else value

        variables = dict(path_aware_map(cast_kernel, variables))
        for name, trunk in trunks.items():
            trunk_variables = get_child_variables(name, variables)
            optimized = trunk_variables and trunk.for_ranking(trunk_variables, self.dtype)
            variables = replace_child_variables(name, variables, optimized)
        return variables

    @nn.nowrap
    def optimize_for_cpu(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Further optimizes the result of `optimize_for_inference` for a CPU."""
        for name, trunk in self.get_trunks().items():
            trunk_variables = get_child_variables(name, variables)
            optimized = trunk_variables and trunk.for_cpu(trunk_variables)
            variables = replace_child_variables(name, variables, optimized)
        return variables


def get_child_variables(child: str, variables: dict[str, Any]) -> dict[str, Any]:
    """Returns the variables of one child module, by collection."""
    return {collection: tree[child] for collection, tree in variables.items() if child in tree}


def replace_child_variables(
    child: str, variables: dict[str, Any], child_variables: dict[str, Any]
) -> dict[str, Any]:
    """Returns a copy of `variables` in which `child_variables` replace those of `child`."""
    result = {}
    for collection in variables | child_variables:
        others = {key: tree for key, tree in variables.get(collection, {}).items() if key != child}
        replaced = {child: child_variables[collection]} if collection in child_variables else {}
        result[collection] = others | replaced
    return result


def drop_channels(
    x: Float[Array, "slots *cells channels"], rate: float, seeds: UInt32[Array, " slots"]
) -> Float[Array, "slots *cells channels"]:
    """Applies channel dropout with a seed per person, so it is invariant to padding and devices."""
    shape = (*[1] * (x.ndim - 2), x.shape[-1])
    sample_masks = jax.vmap(
        lambda seed: jax.random.bernoulli(jax.random.key(seed), 1 - rate, shape)
    )
    return jnp.where(sample_masks(seeds), x / (1 - rate), 0)
