"""Pooling and upsampling."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from yolo_jax.layers.conv import ConvBlock, Style
from yolo_jax.layers.norm import Features


def upsample(x: Features) -> Features:
    """Nearest neighbour, ×2."""
    return x.repeat(2, axis=1).repeat(2, axis=2)


def max_pool(x: Features, size: int) -> Features:
    """Stride 1, keeping the height and width. Rows and then columns: 2·size comparisons in place of size²."""
    for axis in (1, 2):
        padding = [(0, 0)] * x.ndim
        padding[axis] = ((size - 1) // 2, size // 2)
        padded = jnp.pad(x, padding, constant_values=-jnp.inf)
        length = x.shape[axis]
        x = jax.lax.slice_in_dim(padded, 0, length, axis=axis)
        for shift in range(1, size):
            shifted = jax.lax.slice_in_dim(padded, shift, shift + length, axis=axis)
            x = jnp.where(shifted > x, shifted, x)
    return x


class SPPF(nn.Module):
    """Spatial pyramid pooling (He et al., 2015). Three chained 5×5 pools equal pools of 5, 9 and 13."""

    features: int
    style: Style

    @nn.compact
    def __call__(self, x: Features, *, train: bool) -> Features:
        pyramid = [ConvBlock(x.shape[-1] // 2, 1, self.style, name="reduce")(x, train=train)]
        for _ in range(3):
            pyramid.append(max_pool(pyramid[-1], 5))
        return ConvBlock(self.features, 1, self.style, name="merge")(jnp.concatenate(pyramid, axis=-1), train=train)
