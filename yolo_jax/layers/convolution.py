"""The bare convolution, in the forms that XLA runs fast."""

import functools

import jax
from jaxtyping import Array, Float

from yolo_jax.layers.norm import Features

Kernel = Float[Array, "size size inputs outputs"]

_conv = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolve(x: Features, kernel: Kernel, stride: int = 1) -> Features:
    """Pads all four sides alike, as Darknet and PyTorch do; XLA's "SAME" would not at stride 2."""
    if len(kernel) == stride == 1:
        return x @ kernel[0, 0]  # on a CPU, the kernel's gradient is four times as fast this way
    return _with_fast_gradients(x, kernel, stride)


def _padded_conv(x: Features, kernel: Kernel, stride: int) -> Features:
    return _conv(x, kernel, (stride, stride), [((len(kernel) - 1) // 2,) * 2] * 2)


def _gradients(stride: int, inputs: tuple[Features, Kernel], cotangent: Features) -> tuple[Features, Kernel]:
    def by_autodiff(x: Features, kernel: Kernel, cotangent: Features) -> tuple[Features, Kernel]:
        return jax.vjp(functools.partial(_padded_conv, stride=stride), x, kernel)[1](cotangent)

    return jax.lax.platform_dependent(
        *inputs, cotangent, cpu=functools.partial(_channels_last_gradients, stride=stride), default=by_autodiff
    )


def _channels_last_gradients(x: Features, kernel: Kernel, cotangent: Features, stride: int) -> tuple[Features, Kernel]:
    """Autodiff permutes a conv's axes. Inside a loop, XLA's CPU backend runs such a conv some 50 times slower."""
    size, before = len(kernel), (len(kernel) - 1) // 2
    # How far the last window reaches past the input's end, on each axis; negative if it stops short.
    after = [(cotangent.shape[axis] - 1) * stride + size - before - x.shape[axis] for axis in (1, 2)]
    mirrored, strides = kernel[::-1, ::-1].swapaxes(2, 3), (stride, stride)
    of_x = _conv(cotangent, mirrored, (1, 1), [(size - 1 - before, size - 1 - end) for end in after], strides)
    of_kernel = _conv(
        x.swapaxes(0, 3), cotangent.transpose(1, 2, 0, 3), (1, 1), [(before, end) for end in after], None, strides
    )
    return of_x, of_kernel.transpose(1, 2, 0, 3)


_with_fast_gradients = jax.custom_vjp(_padded_conv, nondiff_argnums=(2,))
_with_fast_gradients.defvjp(lambda x, kernel, stride: (_padded_conv(x, kernel, stride), (x, kernel)), _gradients)
