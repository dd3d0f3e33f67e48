"""The interface of a trunk: a backbone that maps images to a feature map."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from data_pipelines.errors import UserError
from data_pipelines.images.resize import IMAGENET_MEAN, IMAGENET_STD
from point_jax.models.trunks import weights as weight_files
from point_jax.models.trunks.weights import KeyPath
from point_jax.runtime.registry import Registry

__all__ = ["TRUNKS", "Trunk", "TrunkOptions"]


@dataclasses.dataclass(frozen=True)
class TrunkOptions:
    """The trunk settings of a config. A trunk uses those that apply to it.

    Attributes:
        name: `model.trunk`.
        width: `model.trunk_width`.
        stages: `model.stages`.
        frozen_stages: `model.frozen_stages`.
        live_norm: Whether batch norm trains on batch statistics.
        axis_name: The device axis over which batch statistics are reduced.
    """

    name: str
    width: int
    stages: int
    frozen_stages: int = 0
    live_norm: bool = False
    axis_name: str | None = None


class Trunk(nn.Module, abc.ABC):
    """A backbone. A subclass defines `stride` and `__call__`; everything else has a default.

    Attributes:
        stride: The number of pixels that one cell of the feature map spans.
        named_weights: The names that `model.weights` may take, each with its hub repository.
    """

    stride: ClassVar[int]
    named_weights: ClassVar[Mapping[str, str]] = {}

    @abc.abstractmethod
    def __call__(
        self,
        x: Float[Array, "batch height width 3"],
        mask: Bool[Array, " batch"],
        train: bool = False,
    ) -> Float[Array, "batch rows columns channels"]:
        """Computes the feature map.

        Args:
            x: Normalized images, in the dtype to compute in.
            mask: Which images are valid. The others are padding, which must not affect them.
            train: Whether this is a training step.

        Returns:
            A feature map with a cell for every `stride` pixels.
        """

    @nn.nowrap
    def normalise(
        self, pixels: Shaped[Array, "batch height width 3"]
    ) -> Float[Array, "batch height width 3"]:
        """Normalizes images for `__call__`, by default with ImageNet's mean and standard deviation.

        Args:
            pixels: RGB values from 0 to 255.
        """
        return (pixels - IMAGENET_MEAN[None, None, None]) / IMAGENET_STD[None, None, None]

    @nn.nowrap
    def is_frozen(self, path: KeyPath) -> bool:
        """Returns whether a parameter is excluded from training. By default, none is.

        Args:
            path: The parameter's path within the trunk, such as `("stem", "kernel")`.
        """
        return False

    @nn.nowrap
    def weight_key(self, path: KeyPath) -> str | None:
        """Returns a variable's key in a file of pretrained weights, which has PyTorch's layout.

        Args:
            path: The variable's path within the trunk, such as `("stem", "kernel")`.

        Returns:
            The key, or None for a variable that is initialized randomly. The default is the path as
            PyTorch would write it, such as `"stem.weight"`.
        """
        *layers, leaf = path
        return ".".join([*layers, weight_files.TORCH_NAMES.get(leaf, leaf)])

    @nn.nowrap
    def pretrained(self, weights: str, shapes: Mapping[KeyPath, Any]) -> dict[KeyPath, np.ndarray]:
        """Loads pretrained weights. Override it for files that `weight_key` cannot describe.

        Args:
            weights: One of `named_weights`, a hub name, or a .safetensors file.
            shapes: The trunk's abstract variables, keyed by collection and path.

        Returns:
            Arrays for some or all of `shapes`.
        """
        file = weight_files.locate_weights(self.named_weights.get(weights, weights))
        keys = {path: self.weight_key(path[1:]) for path in shapes}
        try:
            state = weight_files.read_state_dict(file)
            return {
                path: weight_files.convert_parameter(state, [key], shapes[path].shape)
                for path, key in keys.items()
                if key
            }
        except UserError as error:
            raise UserError(
                f"{file} does not hold this {type(self).__name__}'s weights: {error}"
            ) from None

    @nn.nowrap
    def for_ranking(self, variables: dict[str, Any], dtype: DTypeLike) -> dict[str, Any]:
        """Optimizes trained variables for inference. The default returns them unchanged.

        Args:
            variables: The trunk's variables, by collection.
            dtype: The dtype that the trunk will compute in.
        """
        return variables

    @nn.nowrap
    def for_cpu(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Further optimizes the result of `for_ranking` for a CPU. The default changes nothing.

        Args:
            variables: The result of `for_ranking`.
        """
        return variables

    @nn.nowrap
    def adapt_to_device(self, platform: str, dtype: DTypeLike) -> "Trunk":
        """Returns the trunk with the kernels that suit the device. By default, it is unchanged.

        Args:
            platform: "cpu", "gpu" or "tpu".
            dtype: The dtype that the trunk will compute in.
        """
        return self

    @classmethod
    def from_options(cls, options: TrunkOptions) -> "Trunk":
        """Builds the trunk that `model.trunk` names. The default calls the class without arguments.

        Args:
            options: The config's trunk settings.
        """
        return cls()


class Tokens(NamedTuple):
    """The outputs of a vision transformer.

    Attributes:
        patch_tokens: The last layer's feature of each patch.
        intermediate_tokens: The same at three quarters of the depth, which encodes more of pose and
            appearance.
        class_token: The last layer's class token.
        attention: The class token's attention to each patch, in every layer and head.
    """

    patch_tokens: Float[Array, "batch cells width"]
    intermediate_tokens: Float[Array, "batch cells width"]
    class_token: Float[Array, "batch width"]
    attention: Float[Array, "batch layers heads cells"]


class TokenTrunk(Trunk):
    """A vision transformer. It also takes lists of patches, so a batch may mix image shapes.

    Attributes:
        is_fully_frozen: Whether none of its parameters is trained.
    """

    is_fully_frozen: ClassVar[bool] = False

    @abc.abstractmethod
    def compute_tokens(
        self, patches: Float[Array, "batch cells stride stride 3"], grid: Int[Array, "batch 2"]
    ) -> Tokens:
        """Runs the transformer.

        Args:
            patches: Each image's normalized patches, row by row, followed by any padding.
            grid: How many rows and columns of patches each image has.
        """

    def __call__(
        self,
        x: Float[Array, "batch height width 3"],
        mask: Bool[Array, " batch"],
        train: bool = False,
    ) -> Float[Array, "batch rows columns channels"]:
        side = self.stride
        rows, columns = x.shape[1] // side, x.shape[2] // side
        batch = x.shape[0]
        x = x[:, : rows * side, : columns * side].reshape(batch, rows, side, columns, side, 3)
        patches = x.swapaxes(2, 3).reshape(batch, rows * columns, side, side, 3)
        grid = jnp.tile(jnp.array([rows, columns]), (batch, 1))
        patch_tokens = self.compute_tokens(patches, grid).patch_tokens
        return patch_tokens.reshape(batch, rows, columns, -1).astype(x.dtype)


TRUNKS: Registry[Trunk] = Registry("point_jax.models.trunks")


def build_trunk(options: TrunkOptions) -> Trunk:
    """Builds the trunk that is registered as `options.name`."""
    trunk_class = TRUNKS.find_class(options.name)
    if trunk_class is None:
        names = ", ".join(TRUNKS.load_all())
        raise UserError(f"There is no trunk {options.name!r}; choose one of {names}.")
    return trunk_class.from_options(options)
