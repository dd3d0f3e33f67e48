"""ResNet trunks, as torchvision builds them (v1.5), without the pooling and the classifier."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from data_pipelines.errors import UserError
from point_jax.models import convolution, cpu_kernels
from point_jax.models.batch_norm import NORM_EPSILON
from point_jax.models.convolution import Conv
from point_jax.models.layers import MaskedBatchNorm, apply_activation, apply_relu
from point_jax.models.pooling import max_pool
from point_jax.models.trunks.base import TRUNKS, Trunk, TrunkOptions
from point_jax.models.trunks.weights import TORCH_NAMES, KeyPath

__all__ = ["ResNet"]

_BLOCK_COUNTS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}
_IMAGENET_WEIGHTS = {
    "resnet18": "timm/resnet18.tv_in1k@bbd144b3e5565108aad885f145491d11bc6ce807",
    "resnet50": "timm/resnet50.tv_in1k@78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
}
_PRETRAINED_WIDTH = 64
_PER_IMAGE_STAGE_COUNT = 3  # in these stages, an image's feature maps are larger than the weights


class ConvNorm(nn.Module):
    """A convolution and its batch norm, or the two as one after `ResNet.for_ranking`."""

    width: int
    size: int
    stride: int
    live: bool
    axis_name: str | None
    relu: bool = False
    has_pooling: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width inputs"], mask: Bool[Array, " batch"]
    ) -> Float[Array, "batch new_height new_width outputs"]:
        x = Conv(self.width, self.size, self.stride, before_norm=True, name="conv")(x)
        pool = functools.partial(max_pool, window=3, padding=(1, 1)) if self.has_pooling else None
        if self.is_initializing() or self.has_variable("params", "norm"):
            return MaskedBatchNorm(self.live, self.axis_name, name="norm")(x, mask, self.relu, pool)
        return apply_activation(x, self.relu, pool)


class Block(nn.Module):
    """A residual block: a bottleneck of three convolutions, or two plain ones."""

    width: int
    stride: int
    bottleneck: bool
    live: bool
    axis_name: str | None

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width inputs"], mask: Bool[Array, " batch"]
    ) -> Float[Array, "batch new_height new_width outputs"]:
        unit = functools.partial(ConvNorm, live=self.live, axis_name=self.axis_name)
        if self.bottleneck:
            y = unit(self.width, 1, 1, relu=True, name="unit1")(x, mask)
            y = unit(self.width, 3, self.stride, relu=True, name="unit2")(y, mask)
            y = unit(4 * self.width, 1, 1, name="unit3")(y, mask)
        else:
            y = unit(self.width, 3, self.stride, relu=True, name="unit1")(x, mask)
            y = unit(self.width, 3, 1, name="unit2")(y, mask)
        shortcut = x
        if y.shape != x.shape:
            shortcut = unit(y.shape[-1], 1, self.stride, name="shortcut")(x, mask)
        return apply_relu(shortcut + y).astype(x.dtype)


@TRUNKS.register(*_BLOCK_COUNTS)
class ResNet(Trunk):
    """A ResNet-18 or ResNet-50, which computes in its input's dtype.

    Attributes:
        variant: "resnet18" or "resnet50".
        width: The channels of the stem.
        stages: How many of the four stages are built.
        frozen_stages: This many leading stages, and the stem with them, get no gradient and
            keep their stored statistics.
        live_norm: Whether the other stages train on the statistics of the batch.
        axis_name: The axis of devices over which batch statistics are shared.
    """

    variant: str = "resnet50"
    width: int = 64
    stages: int = 4
    frozen_stages: int = 0
    live_norm: bool = True
    axis_name: str | None = None

    def __call__(
        self,
        x: Float[Array, "batch height width 3"],
        mask: Bool[Array, " batch"],
        train: bool = False,
    ) -> Float[Array, "batch rows columns channels"]:
        stages = range(self.stages + 1)
        stem: dict[str, Any] = self.get_variable("params", "stem", {"conv": {}})
        if convolution.CPU_KERNEL in stem["conv"]:
            run_early_stages = functools.partial(
                self.clone().apply, self.variables, method="run_stages"
            )
            x = cpu_kernels.map_over_batch(
                lambda x: run_early_stages(x[None], mask[:1], stages[:_PER_IMAGE_STAGE_COUNT])[0], x
            )
            stages = stages[_PER_IMAGE_STAGE_COUNT:]
        return self.run_stages(x, mask, stages, train)

    @nn.compact
    def run_stages(
        self,
        x: Float[Array, "batch height width inputs"],
        mask: Bool[Array, " batch"],
        stages: range,
        train: bool = False,
    ) -> Float[Array, "batch rows columns channels"]:
        """Runs `stages`, of which 0 is the stem."""
        live = train and self.live_norm
        for stage in stages:
            if stage == 0:
                is_live = live and not self.frozen_stages
                unit = functools.partial(ConvNorm, live=is_live, axis_name=self.axis_name)
                stem = unit(self.width, 7, 2, relu=True, has_pooling=True, name="stem")
                x = stem(x, mask).astype(x.dtype)
                continue
            for block in range(_BLOCK_COUNTS[self.variant][stage - 1]):
                x = Block(
                    width=self.width * 2 ** (stage - 1),
                    stride=2 if stage > 1 and block == 0 else 1,
                    bottleneck=self.variant == "resnet50",
                    live=live and stage > self.frozen_stages,
                    axis_name=self.axis_name,
                    name=f"stage{stage}_block{block}",
                )(x, mask)
            if stage == self.frozen_stages:
                x = jax.lax.stop_gradient(x)
        return x

    @property
    def stride(self) -> int:  # type: ignore[override]
        return 2 ** (self.stages + 1)

    @property
    def named_weights(self) -> Mapping[str, str]:  # type: ignore[override]
        pinned = _IMAGENET_WEIGHTS[self.variant]
        return {"imagenet": pinned, pinned.partition("@")[0]: pinned}

    @classmethod
    def from_options(cls, options: TrunkOptions) -> Trunk:
        if options.stages > len(_BLOCK_COUNTS[options.name]):
            raise UserError(f"A ResNet has at most 4 stages, but `stages` is {options.stages}.")
        return cls(
            options.name,
            options.width,
            options.stages,
            options.frozen_stages,
            options.live_norm,
            options.axis_name,
        )

    @nn.nowrap
    def is_frozen(self, path: KeyPath) -> bool:
        stages = tuple(f"stage{stage + 1}_" for stage in range(self.frozen_stages))
        return bool(stages) and path[0].startswith(("stem", *stages))

    @nn.nowrap
    def weight_key(self, path: KeyPath) -> str:
        """Returns torchvision's and timm's name for the variable."""
        *block_path, layer, leaf = path
        kind = "conv" if layer == "conv" else "bn"
        leaf = TORCH_NAMES.get(leaf, leaf)
        if block_path == ["stem"]:
            return f"{kind}1.{leaf}"
        block, unit = block_path
        block = re.sub(r"stage(\d)_block", r"layer\1.", block)
        if unit == "shortcut":
            return f"{block}.downsample.{0 if kind == 'conv' else 1}.{leaf}"
        return f"{block}.{unit.replace('unit', kind)}.{leaf}"

    @nn.nowrap
    def pretrained(self, weights: str, shapes: Mapping[KeyPath, Any]) -> dict[KeyPath, np.ndarray]:
        if weights in self.named_weights and self.width != _PRETRAINED_WIDTH:
            raise UserError(f"ImageNet weights need a trunk_width of 64, not {self.width}")
        return super().pretrained(weights, shapes)

    @nn.nowrap
    def for_ranking(self, variables: dict[str, Any], dtype: DTypeLike) -> dict[str, Any]:
        """Folds each batch norm into its convolution, and casts the result to `dtype`."""
        return {"params": _fold_batch_norms(variables["params"], variables["batch_stats"], dtype)}

    @nn.nowrap
    def for_cpu(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Transforms the 3×3 kernels. The early stages then process one image at a time."""
        params = jax.tree.map(lambda x: x, variables["params"])
        strided_unit = "unit2" if self.variant == "resnet50" else "unit1"
        stem = params.pop("stem")
        for name, block in params.items():
            downsamples = name.endswith("block0") and not name.startswith("stage1")
            for unit in block:
                stride = 2 if downsamples and unit == strided_unit else 1
                block[unit]["conv"] = convolution.optimize_for_cpu(block[unit]["conv"], stride)
        stem_conv = convolution.optimize_for_cpu(stem["conv"], 2)
        return {"params": params | {"stem": {"conv": stem_conv}}}


def _fold_batch_norms(
    params: dict[str, Any], stats: dict[str, Any], dtype: DTypeLike
) -> dict[str, Any]:
    """norm(K ∗ x) = (gain · K) ∗ x + (bias − gain · mean),  with gain = scale / √(var + ε)"""
    if "conv" not in params:
        return {
            name: _fold_batch_norms(child, stats[name], dtype) for name, child in params.items()
        }
    norm = params["norm"] | stats["norm"]
    gain = norm["scale"] * jax.lax.rsqrt(norm["var"] + NORM_EPSILON)
    kernel = params["conv"]["kernel"] * gain[None, None, None]
    bias = norm["bias"] - gain * norm["mean"]
    return {"conv": {"kernel": kernel.astype(dtype), "bias": bias.astype(dtype)}}
