"""The bare convolution, in the forms that XLA runs fast."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from yolo_jax.layers import cpu_convolution
from yolo_jax.layers.arrays import Features, Kernel


def convolve(x: Features, kernel: Kernel, stride: int = 1, padding: int | None = None) -> Features:
    """Pads all four sides alike, as Darknet and PyTorch do; XLA's "SAME" would not at stride 2.

    A kernel with a fraction of the input's channels makes a grouped convolution.
    """
    padding = (len(kernel) - 1) // 2 if padding is None else padding
    if kernel.shape[2] < x.shape[3]:
        return _by_platform(cpu_convolution.grouped, _native, x, kernel, stride=stride, padding=padding)
    if len(kernel) == stride == 1 and not padding:
        return pointwise(x, kernel)
    return _with_fast_gradients(x, kernel, stride, padding)


def pointwise(x: Features, kernel: Kernel, dtype: DTypeLike | None = None) -> Features:
    """A 1×1 conv as a product of two matrices, whose gradients need no transposed copy."""
    product = jnp.dot(x.reshape(-1, x.shape[3]), kernel[0, 0], preferred_element_type=dtype)
    return product.reshape(*x.shape[:3], kernel.shape[3])


@struct.dataclass
class Convolution:
    """One use of `convolve`, which computes in the input's dtype. A norm is shown the one that made its input."""

    input: Features
    kernel: Kernel
    stride: int = struct.field(pytree_node=False, default=1)
    padding: int | None = struct.field(pytree_node=False, default=None)

    @property
    def groups(self) -> int:
        return self.input.shape[3] // self.kernel.shape[2]

    def output(self) -> Features:
        return convolve(self.input, self.kernel.astype(self.input.dtype), self.stride, self.padding)

    def kernel_gradient(self, cotangent: Features) -> Kernel:
        """Of sum(output × cotangent), with a filter for each of the cotangent's channels."""
        kernel = jnp.zeros((*self.kernel.shape[:3], cotangent.shape[3]))
        _, pull_back = jax.vjp(lambda kernel: dataclasses.replace(self, kernel=kernel).output(), kernel)
        return pull_back(cotangent.astype(self.input.dtype))[0]


def _by_platform(cpu: Callable[..., Any], default: Callable[..., Any], *arrays: Any, **how: int) -> Any:
    on_cpu, elsewhere = (functools.partial(form, **how) for form in (cpu, default))
    return jax.lax.platform_dependent(*arrays, cpu=on_cpu, default=elsewhere)


def _native(x: Features, kernel: Kernel, stride: int, padding: int) -> Features:
    groups = x.shape[3] // kernel.shape[2]
    return cpu_convolution.conv(x, kernel, (stride, stride), [(padding, padding)] * 2, feature_group_count=groups)


def _dense(x: Features, kernel: Kernel, stride: int, padding: int) -> Features:
    if cpu_convolution.is_narrow(kernel):
        return _by_platform(cpu_convolution.narrow, _native, x, kernel, stride=stride, padding=padding)
    return _native(x, kernel, stride, padding)


def _gradients(
    stride: int, padding: int, inputs: tuple[Features, Kernel], cotangent: Features
) -> tuple[Features, Kernel]:
    def by_autodiff(x: Features, kernel: Kernel, cotangent: Features, **how: Any) -> tuple[Features, Kernel]:
        return jax.vjp(functools.partial(_native, **how), x, kernel)[1](cotangent)

    return _by_platform(cpu_convolution.gradients, by_autodiff, *inputs, cotangent, stride=stride, padding=padding)


_with_fast_gradients = jax.custom_vjp(_dense, nondiff_argnums=(2, 3))
_with_fast_gradients.defvjp(lambda x, kernel, *how: (_dense(x, kernel, *how), (x, kernel)), _gradients)
