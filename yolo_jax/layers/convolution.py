"""The bare convolution, in the forms that XLA runs fast."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
from flax import struct

from yolo_jax.layers.arrays import Features, Kernel

_conv = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolve(x: Features, kernel: Kernel, stride: int = 1, padding: int | None = None) -> Features:
    """Pads all four sides alike, as Darknet and PyTorch do; XLA's "SAME" would not at stride 2.

    A kernel with a fraction of the input's channels makes a grouped convolution.
    """
    padding = (len(kernel) - 1) // 2 if padding is None else padding
    if kernel.shape[2] < x.shape[3]:
        by_taps, native = (
            functools.partial(f, stride=stride, padding=padding) for f in (_grouped_by_taps, _padded_conv)
        )
        return jax.lax.platform_dependent(x, kernel, cpu=by_taps, default=native)
    if len(kernel) == stride == 1 and not padding:
        return x @ kernel[0, 0]  # on a CPU, the kernel's gradient is four times as fast this way
    return _with_fast_gradients(x, kernel, stride, padding)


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


def _padded_conv(x: Features, kernel: Kernel, stride: int, padding: int) -> Features:
    groups = x.shape[3] // kernel.shape[2]
    return _conv(x, kernel, (stride, stride), [(padding, padding)] * 2, feature_group_count=groups)


def _grouped_by_taps(x: Features, kernel: Kernel, stride: int, padding: int) -> Features:
    """XLA's own grouped conv is some ten times slower on a CPU."""
    size, _, inputs, outputs = kernel.shape
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    rows, columns, groups = x.shape[1] - size + 1, x.shape[2] - size + 1, x.shape[3] // inputs

    def tap(row: int, column: int) -> Features:
        shifted, weights = x[:, row : row + rows : stride, column : column + columns : stride], kernel[row, column]
        if inputs == 1:
            return shifted.repeat(outputs // groups, axis=-1) * weights[0]
        grouped = shifted.reshape(*shifted.shape[:3], groups, inputs), weights.reshape(inputs, groups, -1)
        return jnp.einsum("bhwgi,igo->bhwgo", *grouped).reshape(*shifted.shape[:3], outputs)

    return functools.reduce(jnp.add, itertools.starmap(tap, itertools.product(range(size), repeat=2)))


def _gradients(
    stride: int, padding: int, inputs: tuple[Features, Kernel], cotangent: Features
) -> tuple[Features, Kernel]:
    def by_autodiff(x: Features, kernel: Kernel, cotangent: Features) -> tuple[Features, Kernel]:
        return jax.vjp(functools.partial(_padded_conv, stride=stride, padding=padding), x, kernel)[1](cotangent)

    channels_last = functools.partial(_channels_last_gradients, stride=stride, before=padding)
    return jax.lax.platform_dependent(*inputs, cotangent, cpu=channels_last, default=by_autodiff)


def _channels_last_gradients(
    x: Features, kernel: Kernel, cotangent: Features, stride: int, before: int
) -> tuple[Features, Kernel]:
    """Autodiff permutes a conv's axes. Inside a loop, XLA's CPU backend runs such a conv some 50 times slower."""
    size = len(kernel)
    # How far the last window reaches past the input's end, on each axis; negative if it stops short.
    after = [(cotangent.shape[axis] - 1) * stride + size - before - x.shape[axis] for axis in (1, 2)]
    mirrored, strides = kernel[::-1, ::-1].swapaxes(2, 3), (stride, stride)
    of_x = _conv(cotangent, mirrored, (1, 1), [(size - 1 - before, size - 1 - end) for end in after], strides)
    of_kernel = _conv(
        x.swapaxes(0, 3), cotangent.transpose(1, 2, 0, 3), (1, 1), [(before, end) for end in after], None, strides
    )
    return of_x, of_kernel.transpose(1, 2, 0, 3)


_with_fast_gradients = jax.custom_vjp(_padded_conv, nondiff_argnums=(2, 3))
_with_fast_gradients.defvjp(lambda x, kernel, *how: (_padded_conv(x, kernel, *how), (x, kernel)), _gradients)
