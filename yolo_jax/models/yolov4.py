"""YOLOv4 (Bochkovskiy et al., 2020) and its tiny form. Blocks are made in the order of Darknet's files."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.layers import (
    ConvBlock,
    ConvChain,
    CspStage,
    SplitCspStage,
    Style,
    alternating,
    max_pool,
    pooling_pyramid,
    upsample,
)
from yolo_jax.layers.block import ACTIVATIONS
from yolo_jax.layers.norm import Features
from yolo_jax.models.decoding import AnchorDecoder
from yolo_jax.models.spec import ModelSpec
from yolo_jax.models.yolo import Head, Yolo, scale_repeats, scale_width


def yolov4(spec: ModelSpec, style: Style) -> Yolo:
    """Mish in the backbone and leaky after it, unless one activation is asked for."""
    architecture = spec.architecture
    leaky = dataclasses.replace(style, activation=ACTIVATIONS["leaky"])
    return Yolo(
        backbone=CspDarknet53(architecture.depth, architecture.width, style),
        neck=PathAggregation(leaky if architecture.activation == "auto" else style),
        head=Head(len(spec.classes), spec.anchors, (8, 16, 32), tuple(map(AnchorDecoder, (1.2, 1.1, 1.05)))),
    )


def yolov4_tiny(spec: ModelSpec, style: Style) -> Yolo:
    return Yolo(
        backbone=TinyBackbone(spec.architecture.width, style),
        neck=TinyPyramid(style),
        head=Head(len(spec.classes), spec.anchors, (16, 32), AnchorDecoder(scale_x_y=1.05)),
    )


class CspDarknet53(nn.Module):
    """Feature maps at strides 8, 16 and 32."""

    depth: float
    width: float
    style: Style

    @nn.compact
    def __call__(self, images: Float[Array, "batch height width 3"], *, train: bool) -> list[Features]:
        x, stages = ConvBlock(scale_width(32, self.width), 3, self.style, name="stem")(images, train=train), []
        for stage, (features, repeats) in enumerate([(64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)], start=1):
            features, repeats = scale_width(features, self.width), scale_repeats(repeats, self.depth)
            x = ConvBlock(features, 3, self.style, stride=2, name=f"down{stage}")(x, train=train)
            x = CspStage(repeats, self.style, first=stage == 1, name=f"stage{stage}")(x, train=train)
            stages.append(x)
        return stages[-3:]


class PathAggregation(nn.Module):
    """Spatial pyramid pooling, a top-down pass (FPN) and a bottom-up one (PAN), each fusing by concatenation."""

    style: Style

    @nn.compact
    def __call__(self, features: Sequence[Features], *, train: bool) -> list[Features]:
        def conv(x: Features, width: int, size: int, name: str, stride: int = 1) -> Features:
            return ConvBlock(width, size, self.style, stride, name=name)(x, train=train)

        def fuse(parts: Sequence[Features], width: int, name: str, length: int = 5) -> Features:
            chain = ConvChain(alternating(width, length, first=1), self.style, name=name)
            return chain(jnp.concatenate(parts, axis=-1), train=train)

        def top_down(coarse: Features, fine: Features, level: int) -> Features:
            width = fine.shape[-1]
            above = upsample(conv(coarse, width // 2, 1, f"up{level}"))
            return fuse([conv(fine, width // 2, 1, f"lateral{level}"), above], width, f"top_down{level}")

        def bottom_up(fine: Features, coarse: Features, level: int) -> Features:
            below = conv(fine, coarse.shape[-1], 3, f"down{level}", stride=2)
            return fuse([below, coarse], 2 * coarse.shape[-1], f"bottom_up{level}")

        c3, c4, c5 = features
        pooled = pooling_pyramid(fuse([c5], c5.shape[-1], "before_pyramid", length=3))
        p5 = fuse(pooled[::-1], c5.shape[-1], "after_pyramid", length=3)
        p4 = top_down(p5, c4, 4)
        n3 = top_down(p4, c3, 3)
        output3 = conv(n3, c3.shape[-1], 3, "output0")
        n4 = bottom_up(n3, p4, 4)
        output4 = conv(n4, c4.shape[-1], 3, "output1")
        return [output3, output4, conv(bottom_up(n4, p5, 5), c5.shape[-1], 3, "output2")]


class TinyBackbone(nn.Module):
    """Feature maps at strides 8, 16 and 32."""

    width: float
    style: Style

    @nn.compact
    def __call__(self, images: Float[Array, "batch height width 3"], *, train: bool) -> list[Features]:
        x, stages = images, []
        for index, features in enumerate([32, 64]):
            x = ConvBlock(scale_width(features, self.width), 3, self.style, 2, name=f"stem{index}")(x, train=train)
        for stage in (1, 2, 3):
            main, both = SplitCspStage(self.style, name=f"stage{stage}")(x, train=train)
            x = max_pool(both, 2, 2)
            stages.append(main)
        return [*stages[1:], ConvBlock(x.shape[-1], 3, self.style, name="last")(x, train=train)]


class TinyPyramid(nn.Module):
    """One top-down step, giving strides 16 and 32."""

    style: Style

    @nn.compact
    def __call__(self, features: Sequence[Features], *, train: bool) -> list[Features]:
        c4, c5 = features[-2:]
        p5 = ConvBlock(c5.shape[-1] // 2, 1, self.style, name="lateral5")(c5, train=train)
        output5 = ConvBlock(c5.shape[-1], 3, self.style, name="output1")(p5, train=train)
        above = upsample(ConvBlock(c4.shape[-1] // 2, 1, self.style, name="up4")(p5, train=train))
        both = jnp.concatenate([above, c4], axis=-1)
        return [ConvBlock(c4.shape[-1], 3, self.style, name="output0")(both, train=train), output5]
