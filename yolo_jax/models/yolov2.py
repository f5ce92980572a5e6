"""YOLOv2 (Redmon and Farhadi, 2017) and its tiny form. Blocks are made in the order of Darknet's files."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.layers import ConvBlock, ConvChain, Style, alternating, max_pool, passthrough
from yolo_jax.layers.norm import Features
from yolo_jax.models.decoding import AnchorDecoder
from yolo_jax.models.spec import ModelSpec
from yolo_jax.models.yolo import Head, Yolo, scale_width


def yolov2(spec: ModelSpec, style: Style) -> Yolo:
    width = spec.architecture.width
    return Yolo(backbone=Darknet19(width, style), neck=PassthroughNeck(width, style), head=_region_head(spec))


def yolov2_tiny(spec: ModelSpec, style: Style) -> Yolo:
    neck = TinyNeck(spec.architecture.halve_last, style)
    return Yolo(backbone=TinyBackbone(spec.architecture.width, style), neck=neck, head=_region_head(spec))


def _region_head(spec: ModelSpec) -> Head:
    return Head(len(spec.classes), spec.anchors, (32,), AnchorDecoder(), softmax=True)


class Darknet19(nn.Module):
    """The classifier's first 18 convs: feature maps at strides 8, 16 and 32."""

    width: float
    style: Style

    @nn.compact
    def __call__(self, images: Float[Array, "batch height width 3"], *, train: bool) -> list[Features]:
        x, stages = images, []
        for stage, (features, length) in enumerate([(32, 1), (64, 1), (128, 3), (256, 3), (512, 5), (1024, 5)]):
            blocks = alternating(scale_width(features, self.width), length, first=3)
            x = ConvChain(blocks, self.style, name=f"stage{stage}")(max_pool(x, 2, 2) if stage else x, train=train)
            stages.append(x)
        return stages[-3:]


class PassthroughNeck(nn.Module):
    """Fine-grained features from stride 16 are folded to stride 32, and join the coarse ones."""

    width: float
    style: Style

    @nn.compact
    def __call__(self, features: Sequence[Features], *, train: bool) -> list[Features]:
        wide, narrow = scale_width(1024, self.width), scale_width(64, self.width)
        coarse = ConvChain(((wide, 3),) * 2, self.style, name="coarse")(features[-1], train=train)
        fine = passthrough(ConvBlock(narrow, 1, self.style, name="fine")(features[-2], train=train))
        return [ConvBlock(wide, 3, self.style, name="output0")(jnp.concatenate([fine, coarse], axis=-1), train=train)]


class TinyBackbone(nn.Module):
    """Seven 3×3 convs with a pool between each two. The last pool keeps the size."""

    width: float
    style: Style

    @nn.compact
    def __call__(self, images: Float[Array, "batch height width 3"], *, train: bool) -> list[Features]:
        x, stages = images, []
        for stage, features in enumerate([16, 32, 64, 128, 256, 512, 1024]):
            x = max_pool(x, 2, 1 if stage == 6 else 2) if stage else x
            x = ConvBlock(scale_width(features, self.width), 3, self.style, name=f"stage{stage}")(x, train=train)
            stages.append(x)
        return [stages[3], stages[4], x]


class TinyNeck(nn.Module):
    halved: bool
    style: Style

    @nn.compact
    def __call__(self, features: Sequence[Features], *, train: bool) -> list[Features]:
        x = features[-1]
        return [ConvBlock(x.shape[-1] // (1 + self.halved), 3, self.style, name="output0")(x, train=train)]
