"""The blocks that every model is made of. Arrays are channels-last."""

from yolo_jax.layers.block import ConvBlock, Style, fold_norms
from yolo_jax.layers.convolution import convolve
from yolo_jax.layers.csp import C3, Bottleneck
from yolo_jax.layers.norm import BatchNorm
from yolo_jax.layers.spatial import SPPF, max_pool, upsample

__all__ = [
    "C3",
    "SPPF",
    "BatchNorm",
    "Bottleneck",
    "ConvBlock",
    "Style",
    "convolve",
    "fold_norms",
    "max_pool",
    "upsample",
]
