"""Convolutions, with separate implementations for accelerators and for a CPU."""

import functools
from typing import Any

import flax.linen as nn
import jax

from point_jax.models import cpu_kernels
from point_jax.models.cpu_kernels import Kernel, Maps, Outputs
from point_jax.models.layers import choose_precision, kaiming_fan_out, make_torch_initializer

CPU_KERNEL = "cpu_kernel"


class Conv(nn.Module):
    """A convolution in its input's dtype, padded by half the kernel as in PyTorch.

    Attributes:
        width: The channels of the result.
        size: The side of the kernel.
        stride: The step between two outputs.
        before_norm: Whether a batch norm follows. If so, it has a bias only after folding.
    """

    width: int
    size: int
    stride: int = 1
    before_norm: bool = False

    @nn.compact
    def __call__(self, x: Maps) -> Outputs:
        if self.has_variable("params", CPU_KERNEL):
            prepared: jax.Array = self.get_variable("params", CPU_KERNEL)
            y = cpu_kernels.apply_convolution(x, prepared, self.size, self.stride)
            return y + self.get_variable("params", "bias")[None, None, None]
        torch_initializer = make_torch_initializer(self.size**2 * x.shape[-1])
        shape = (self.size, self.size, x.shape[-1], self.width)
        initializer = kaiming_fan_out if self.before_norm else torch_initializer
        kernel = self.param("kernel", initializer, shape)
        stride = self.stride
        if self.size == 1 and stride > 1:
            # For a strided kernel gradient, XLA would copy nearly all of `x` on a GPU.
            x, stride = jax.lax.slice(x, (0,) * 4, x.shape, (1, stride, stride, 1)), 1
        y = apply_convolution(x, kernel.astype(x.dtype), stride)
        if self.has_variable("params", "bias") or not self.before_norm:
            bias = self.param("bias", torch_initializer, (self.width,))
            y += bias.astype(y.dtype)[None, None, None]
        return y


def optimize_for_cpu(params: dict[str, Any], stride: int = 1) -> dict[str, Any]:
    """Transforms a `Conv`'s parameters for inference on a CPU. Its output is then float32."""
    kernel = cpu_kernels.transform_kernel(params["kernel"], stride)
    return {CPU_KERNEL: kernel, "bias": params["bias"].astype("float32")}


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def apply_convolution(x: Maps, kernel: Kernel, stride: int = 1) -> Outputs:
    """Convolves, padding by half the kernel on every side."""
    return _compute_forward(x, kernel, stride)[0]


def _convolve_with_lax(x: Maps, kernel: Kernel, stride: int) -> Outputs:
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(len(kernel) // 2,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=choose_precision(x),
    )


def _compute_forward(x: Maps, kernel: Kernel, stride: int) -> tuple[Outputs, tuple[Maps, Kernel]]:
    y = jax.lax.platform_dependent(
        cpu=lambda: cpu_kernels.convolve_forward(x, kernel, stride),
        default=lambda: _convolve_with_lax(x, kernel, stride),
    )
    return y, (x, kernel)


def _compute_backward(stride: int, inputs: tuple[Maps, Kernel], dy: Outputs) -> tuple[Maps, Kernel]:
    def differentiate_convolution() -> tuple[Maps, Kernel]:
        dx, dkernel = jax.vjp(functools.partial(_convolve_with_lax, stride=stride), *inputs)[1](dy)
        # Otherwise XLA adds the shortcut's gradient here, for which it must first store its zeros.
        return jax.lax.optimization_barrier(dx), dkernel

    return jax.lax.platform_dependent(
        cpu=lambda: cpu_kernels.convolve_backward(*inputs, dy, stride),
        default=differentiate_convolution,
    )


apply_convolution.defvjp(_compute_forward, _compute_backward)
