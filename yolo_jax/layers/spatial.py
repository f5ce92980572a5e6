"""Pooling and upsampling."""

import flax.linen as nn
import jax.numpy as jnp

from yolo_jax.layers.block import ConvBlock, Style
from yolo_jax.layers.norm import Features


def upsample(x: Features) -> Features:
    """Nearest neighbour, ×2."""
    return x.repeat(2, axis=1).repeat(2, axis=2)


def max_pool(x: Features, size: int) -> Features:
    """Stride 1, keeping the height and width. Rows and then columns: 2·size comparisons in place of size²."""
    return nn.max_pool(nn.max_pool(x, (size, 1), padding="SAME"), (1, size), padding="SAME")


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
