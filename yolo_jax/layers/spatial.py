"""Layers that move values between places: pooling, upsampling and the passthrough."""

import flax.linen as nn
import jax.numpy as jnp

from yolo_jax.layers.block import ConvBlock, Style
from yolo_jax.layers.norm import Features


def upsample(x: Features, factor: int = 2) -> Features:
    """Nearest neighbour."""
    return x.repeat(factor, axis=1).repeat(factor, axis=2)


def max_pool(x: Features, size: int, stride: int = 1, padding: int | None = None) -> Features:
    """Darknet's: `padding` is the total along an axis, by default size − 1, and its smaller half comes first."""
    batch, height, width, channels = x.shape
    total = size - 1 if padding is None else padding
    if size == stride == 2 and total < 2 and height % 2 == width % 2 == 0:
        # On a CPU, the gradient of these selections is four times as fast as that of a window.
        blocks = x.reshape(batch, height // 2, 2, width // 2, 2, channels)
        return _larger(*(_larger(blocks[:, :, row, :, 0], blocks[:, :, row, :, 1]) for row in (0, 1)))
    ends = total // 2, total - total // 2
    # Rows and then columns: 2·size comparisons in place of size².
    x = nn.max_pool(x, (size, 1), (stride, 1), [ends, (0, 0)])
    return nn.max_pool(x, (1, size), (1, stride), [(0, 0), ends])


def pooling_pyramid(x: Features) -> list[Features]:
    """`x`, and its pools of 5, 9 and 13 (He et al., 2015), which three chained pools of 5 give."""
    pyramid = [x]
    for _ in range(3):
        pyramid.append(max_pool(pyramid[-1], 5))
    return pyramid


def space_to_depth(x: Features, stride: int = 2) -> Features:
    """Channel (stride·dy + dx)·channels + c holds channel c at the offset (dy, dx). This is Darknet's [reorg3d]."""
    batch, height, width, channels = x.shape
    blocks = x.reshape(batch, height // stride, stride, width // stride, stride, channels)
    return blocks.swapaxes(2, 3).reshape(batch, height // stride, width // stride, -1)


def passthrough(x: Features, stride: int = 2) -> Features:
    """YOLOv2's [reorg]. It has the shape of `space_to_depth`, but the published weights need this permutation."""
    batch, height, width, channels = x.shape
    blocks = x.transpose(0, 3, 1, 2).reshape(batch, channels // stride**2, height, stride, width, stride)
    return (
        blocks.transpose(0, 3, 5, 1, 2, 4).reshape(batch, -1, height // stride, width // stride).transpose(0, 2, 3, 1)
    )


def _larger(a: Features, b: Features) -> Features:
    return jnp.where(a >= b, a, b)  # unlike `maximum`, a tie's gradient goes to the first, as in any pooling


class SPPF(nn.Module):
    """YOLOv5's spatial pyramid pooling."""

    features: int
    style: Style

    @nn.compact
    def __call__(self, x: Features, *, train: bool) -> Features:
        pyramid = pooling_pyramid(ConvBlock(x.shape[-1] // 2, 1, self.style, name="reduce")(x, train=train))
        return ConvBlock(self.features, 1, self.style, name="merge")(jnp.concatenate(pyramid, axis=-1), train=train)
