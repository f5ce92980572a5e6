"""Focus, the stem of YOLOv5 up to release 5.0."""

import flax.linen as nn

from yolo_jax.layers.arrays import Features, Kernel
from yolo_jax.layers.block import ConvBlock, Style
from yolo_jax.layers.spatial import space_to_depth


def focus(x: Features) -> Features:
    """Channel (2·dx + dy)·channels + c holds channel c at the offset (dy, dx): `space_to_depth` with columns first."""
    return space_to_depth(x.swapaxes(1, 2)).swapaxes(1, 2)


class Focus(nn.Module):
    """Halves the size with no loss of pixels, and then applies a 3×3 block."""

    features: int
    style: Style

    @nn.compact
    def __call__(self, x: Features, *, train: bool) -> Features:
        return ConvBlock(self.features, 3, self.style, name="conv")(focus(x), train=train)


def kernel_without_focus(kernel: Kernel) -> Kernel:
    """The 6×6 kernel that, at stride 2, computes what this 3×3 one does after `focus`. Takes NumPy or JAX arrays."""
    return (
        kernel.reshape(3, 3, 2, 2, -1, kernel.shape[-1]).transpose(0, 3, 1, 2, 4, 5).reshape(6, 6, -1, kernel.shape[-1])
    )


def kernel_for_focus(kernel: Kernel) -> Kernel:
    """The inverse of `kernel_without_focus`."""
    return (
        kernel.reshape(3, 2, 3, 2, -1, kernel.shape[-1]).transpose(0, 2, 3, 1, 4, 5).reshape(3, 3, -1, kernel.shape[-1])
    )
