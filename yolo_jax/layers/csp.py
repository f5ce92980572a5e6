"""Cross-stage partial blocks (Wang et al., 2020)."""

import flax.linen as nn
import jax.numpy as jnp

from yolo_jax.layers.block import ConvBlock, Style
from yolo_jax.layers.norm import Features


class Bottleneck(nn.Module):
    style: Style
    residual: bool = True

    @nn.compact
    def __call__(self, x: Features, *, train: bool) -> Features:
        y = ConvBlock(x.shape[-1], 1, self.style, name="pointwise")(x, train=train)
        y = ConvBlock(x.shape[-1], 3, self.style, name="spatial")(y, train=train)
        return x + y if self.residual else y


class C3(nn.Module):
    """YOLOv5's CSP block: half of the width goes through the bottlenecks, and half goes round them."""

    features: int
    repeats: int
    style: Style
    residual: bool = True

    @nn.compact
    def __call__(self, x: Features, *, train: bool) -> Features:
        main = ConvBlock(self.features // 2, 1, self.style, name="main")(x, train=train)
        bypass = ConvBlock(self.features // 2, 1, self.style, name="bypass")(x, train=train)
        for index in range(self.repeats):
            main = Bottleneck(self.style, self.residual, name=f"bottleneck{index}")(main, train=train)
        both = jnp.concatenate([main, bypass], axis=-1)
        return ConvBlock(self.features, 1, self.style, name="merge")(both, train=train)
