"""LR-ASD (Liao et al., IJCV 2025), which tells from audio and a mouth whether it is speaking.

This is the inference network, with each batch norm folded into the layer before it.
"""

import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool, Float, UInt8

from data_pipelines.errors import UserError
from data_pipelines.mfcc import COEFFICIENT_COUNT
from point_jax.models import cpu_kernels
from point_jax.models.attention import apply_linear
from point_jax.models.layers import HIGHEST_PRECISION
from point_jax.models.pooling import max_pool
from point_jax.models.trunks.weights import KeyPath, StateDict

FRAME_RATE, PATCH_SIZE, AUDIO_STEPS_PER_FRAME = 25, 112, 4
_WIDTHS, _GRU_WIDTH = (32, 64, 128), 64
_SPAN_STEP = 5  # frames; it must divide the frame count and `context_frames`
_PIXEL_MEAN, _PIXEL_STD, _NORM_EPSILON = 0.4161, 0.1688, 1e-3

Mask = Bool[Array, "faces frames"]


class _ConvRelu(nn.Module):
    """A convolution that is padded by half its kernel, and a ReLU."""

    width: int
    kernel_size: tuple[int, int]
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "batch rows columns inputs"]) -> Array:
        shape = (*self.kernel_size, x.shape[-1], self.width)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)

        def convolve_with_lax() -> Array:
            return jax.lax.conv_general_dilated(
                x,
                kernel,
                (self.stride,) * 2,
                [(side // 2,) * 2 for side in self.kernel_size],
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                precision=HIGHEST_PRECISION,
            )

        if self.stride == 1 and min(self.kernel_size) > 1:
            y = jax.lax.platform_dependent(
                cpu=lambda: cpu_kernels.convolve_frames(x, kernel), default=convolve_with_lax
            )
        else:
            y = convolve_with_lax()
        return nn.relu(y + self.param("bias", nn.initializers.zeros, (1, 1, 1, self.width)))


class _VisualEncoder(nn.Module):
    @nn.compact
    def __call__(
        self, patches: UInt8[Array, "faces frames side side"], mask: Mask
    ) -> Float[Array, "faces frames width"]:
        x = (patches.reshape(-1, *patches.shape[2:], 1) / 255 - _PIXEL_MEAN) / _PIXEL_STD
        for block, width in enumerate(_WIDTHS, 1):
            x = max_pool(x, 3, (1, 1)) if block > 1 else x
            x = _ConvRelu(width // 2, (5, 5), 2 if block == 1 else 1, name=f"block{block}.s_1")(x)
            x = _ConvRelu(width, (3, 3), name=f"block{block}.s_2")(x)
            maps_shape, x = x.shape, x.reshape(*mask.shape, -1, width)
            for index, length in ((1, 5), (2, 3)):
                x = jnp.where(mask[..., None, None], x, 0)  # as a convolution pads a track's ends
                x = _ConvRelu(width, (length, 1), name=f"block{block}.t_{index}")(x)
            x = x.reshape(maps_shape)
        return x.max(axis=(1, 2)).reshape(*mask.shape, -1)


class _AudioEncoder(nn.Module):
    @nn.compact
    def __call__(self, mfcc: Float[Array, "steps coefficients"]) -> Float[Array, "frames width"]:
        x = mfcc.T[None, ..., None]
        for block, width in enumerate(_WIDTHS, 1):
            if block > 1:
                x = nn.max_pool(x, (1, 3), (1, 2), [(0, 0), (1, 1)])
            x = _ConvRelu(width // 2, (5, 1), name=f"block{block}.m_1")(x)
            x = _ConvRelu(width, (3, 1), name=f"block{block}.m_2")(x)
            x = _ConvRelu(width, (1, 5), name=f"block{block}.t_1")(x)
            x = _ConvRelu(width, (1, 3), name=f"block{block}.t_2")(x)
        return x[0].mean(axis=0)


class _MaskedGru(nn.Module):
    """PyTorch's GRU, whose state passes unchanged through masked frames."""

    reverse: bool

    @nn.compact
    def __call__(self, x: Float[Array, "faces frames inputs"], mask: Mask) -> Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (_GRU_WIDTH, 3 * _GRU_WIDTH))
        bias = self.param("bias", nn.initializers.zeros, (1, 3 * _GRU_WIDTH))

        def update_state(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            inputs, is_valid = step
            recurrent = jnp.matmul(state, kernel, precision=HIGHEST_PRECISION) + bias
            reset, update, _ = jnp.split(nn.sigmoid(inputs + recurrent), 3, axis=1)
            candidate = jnp.tanh(inputs[:, -_GRU_WIDTH:] + reset * recurrent[:, -_GRU_WIDTH:])
            state = jnp.where(is_valid[:, None], candidate + update * (state - candidate), state)
            return state, state

        steps = (apply_linear(x, 3 * _GRU_WIDTH, "input").swapaxes(0, 1), mask.T)
        initial_state = jnp.zeros((len(x), _GRU_WIDTH))
        _, states = jax.lax.scan(update_state, initial_state, steps, reverse=self.reverse)
        return states.swapaxes(0, 1)


class LrAsd(nn.Module):
    """The network. The names of its layers are the authors' keys.

    Attributes:
        context_frames: The length of the overlapping spans that the GRUs run on, whose logits are
            averaged. With None, they run once on all frames, as the authors' do.
    """

    context_frames: int | None = None

    @nn.compact
    def __call__(
        self,
        mfcc: Float[Array, "steps coefficients"],
        patches: UInt8[Array, "faces frames side side"],
        mask: Mask,
    ) -> Float[Array, "faces frames 2"]:
        """Returns the logits of silence and of speech. Masked frames do not affect the others."""

        def apply_gate(first: Array, second: Array, name: str) -> Array:
            x = jnp.concatenate([first, second], axis=-1)
            return x * nn.sigmoid(apply_linear(x, x.shape[-1], f"{name}.attention"))

        visual = _VisualEncoder(name="model.visualEncoder")(patches, mask)
        audio = _AudioEncoder(name="model.audioEncoder")(mfcc)
        x = apply_gate(jnp.broadcast_to(audio[None], visual.shape), visual, "model.fusion")
        frame_count = mask.shape[1]
        length = self.context_frames or frame_count
        spans = np.arange(0, frame_count - length + 1, _SPAN_STEP)[:, None] + np.arange(length)
        x, mask = x[:, spans].reshape(-1, length, x.shape[-1]), mask[:, spans].reshape(-1, length)
        forward = _MaskedGru(False, name="model.detector.gru_forward")(x, mask)
        backward = _MaskedGru(True, name="model.detector.gru_backward")(x, mask)
        gated = apply_gate(forward, backward, "model.detector.attention")
        logits = apply_linear(gated, 2, "lossAV.FC").reshape(-1, spans.size, 2)
        averaging = np.eye(frame_count, dtype=np.float32)[spans.ravel()]
        averaging /= averaging.sum(axis=0)
        return jnp.einsum("fsc,st->ftc", logits, averaging, precision=HIGHEST_PRECISION)


def initialize_variables() -> Any:
    mfcc = jnp.zeros((AUDIO_STEPS_PER_FRAME, COEFFICIENT_COUNT))
    patches = jnp.zeros((1, 1, PATCH_SIZE, PATCH_SIZE), jnp.uint8)
    return LrAsd().init(jax.random.key(0), mfcc, patches, jnp.ones((1, 1), bool))


def convert_state_dict(state: StateDict, shapes: Any) -> dict[str, Any]:
    """Returns the authors' weights as variables with the `shapes` of `initialize_variables`.

    Raises:
        UserError: They are not LR-ASD's. The message is a clause for the caller to complete.
    """
    variables = {}
    for path, expected in flatten_dict(shapes).items():
        try:
            value = _convert_parameter(state, path[1:]).reshape(expected.shape)
        except KeyError as error:
            raise UserError(f"it has no {error.args[0]}") from None
        except ValueError:
            raise UserError(f"its {'.'.join(path[1:-1])} has the wrong shape") from None
        if not np.isfinite(value).all():
            raise UserError(f"its {'.'.join(path[1:-1])} is not finite")
        variables[path] = value.astype(np.float32)
    return unflatten_dict(variables)


def _convert_parameter(state: StateDict, path: KeyPath) -> np.ndarray:
    """Returns the parameter at `path`, with its axes in Flax's order."""
    layer, name = ".".join(path[:-1]), "bias" if path[-1] == "bias" else "weight"
    if "gru" in layer:
        source = "ih" if layer.endswith(".input") else "hh"
        return state[f"{layer.removesuffix('.input')}.{name}_{source}_l0"].T
    if layer == "lossAV.FC":
        return state[f"{layer}.{name}"].T
    norm = re.sub(r"_(\d)$", r"_norm_\1", re.sub("attention$", "bn", layer))
    gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + _NORM_EPSILON)
    if name == "bias":
        return state[f"{norm}.bias"] - gain * state[f"{norm}.running_mean"]
    return np.moveaxis(state[f"{layer}.weight"], (0, 1), (-1, -2)) * gain
