"""Any backbone as an image classifier, as Darknet-19 is one."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.layers.block import kernel_init
from yolo_jax.layers.norm import Features

Logits = Float[Array, "batch classes"]


class BackboneClassifier(nn.Module):
    backbone: nn.Module  # images to feature maps, finest first
    head: nn.Module  # the coarsest feature map to logits

    def __call__(self, images: Float[Array, "batch height width 3"], *, train: bool) -> Logits:
        return self.head(self.backbone(images, train=train)[-1])


class ClassHead(nn.Module):
    """A 1×1 convolution and a global average pool. They commute, so the pool comes first."""

    num_classes: int

    @nn.compact
    def __call__(self, x: Features) -> Logits:
        kernel = self.param("kernel0", kernel_init, (1, 1, x.shape[-1], self.num_classes))
        bias = self.param("bias0", nn.initializers.zeros, (self.num_classes,))
        return x.mean(axis=(1, 2), dtype=jnp.float32) @ kernel[0, 0] + bias
