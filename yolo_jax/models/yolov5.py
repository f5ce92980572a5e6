"""YOLOv5, releases 6.0 to 7.0. Widths and repeats are written for size l, and scaled for the others."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.layers import C3, SPPF, ConvBlock, Style, upsample
from yolo_jax.layers.norm import Features
from yolo_jax.models.decoding import AnchorDecoder
from yolo_jax.models.spec import ModelSpec
from yolo_jax.models.yolo import Head, Yolo, scale_repeats, scale_width

STRIDES = (8, 16, 32)
# A centre reaches half a cell beyond its own, and a side four times its anchor's.
decode_boxes = AnchorDecoder(scale_x_y=2.0, bounded=True)


def yolov5(spec: ModelSpec, style: Style) -> Yolo:
    depth, width = spec.architecture.depth, spec.architecture.width
    return Yolo(
        backbone=Backbone(depth, width, style),
        neck=PathAggregation(scale_repeats(3, depth), style),
        head=Head(len(spec.classes), spec.anchors, STRIDES, decode_boxes),
    )


class Backbone(nn.Module):
    """CSPDarknet: feature maps at strides 8, 16 and 32."""

    depth: float
    width: float
    style: Style

    @nn.compact
    def __call__(self, images: Float[Array, "batch height width 3"], *, train: bool) -> list[Features]:
        x = ConvBlock(scale_width(64, self.width), 6, self.style, stride=2, name="stem")(images, train=train)
        stages = []
        for stage, (features, repeats) in enumerate([(128, 3), (256, 6), (512, 9), (1024, 3)], start=1):
            features, repeats = scale_width(features, self.width), scale_repeats(repeats, self.depth)
            x = ConvBlock(features, 3, self.style, stride=2, name=f"down{stage}")(x, train=train)
            x = C3(features, repeats, self.style, name=f"stage{stage}")(x, train=train)
            stages.append(x)
        return [*stages[1:3], SPPF(x.shape[-1], self.style, name="pyramid")(x, train=train)]


class PathAggregation(nn.Module):
    """A top-down pass (FPN) and then a bottom-up one (PAN), each fusing by concatenation."""

    repeats: int
    style: Style

    @nn.compact
    def __call__(self, features: Sequence[Features], *, train: bool) -> list[Features]:
        def fuse(a: Features, b: Features, width: int, name: str) -> Features:
            block = C3(width, self.repeats, self.style, residual=False, name=name)
            return block(jnp.concatenate([a, b], axis=-1), train=train)

        c3, c4, c5 = features
        width3, width4, width5 = (x.shape[-1] for x in features)
        p5 = ConvBlock(width4, 1, self.style, name="lateral5")(c5, train=train)
        p4 = ConvBlock(width3, 1, self.style, name="lateral4")(fuse(upsample(p5), c4, width4, "top_down4"), train=train)
        n3 = fuse(upsample(p4), c3, width3, "top_down3")
        n4 = fuse(ConvBlock(width3, 3, self.style, stride=2, name="down3")(n3, train=train), p4, width4, "bottom_up4")
        n5 = fuse(ConvBlock(width4, 3, self.style, stride=2, name="down4")(n4, train=train), p5, width5, "bottom_up5")
        return [n3, n4, n5]
