"""Layers that move values between places: pooling, upsampling, the shortcut and the passthrough."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from yolo_jax.layers.arrays import Features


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


def shortcut(x: Features, other: Features) -> Features:
    """Darknet's sum: a larger `other` is subsampled, and only the channels that both have are added."""
    step = other.shape[2] // x.shape[2]
    other = jax.lax.slice(other, (0, 0, 0, 0), other.shape, (1, step, step, 1))[..., : x.shape[3]]
    return x + jnp.pad(other, [(0, 0)] * 3 + [(0, x.shape[3] - other.shape[3])])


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
