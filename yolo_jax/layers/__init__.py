"""The blocks that every model is made of. Arrays are channels-last."""

from yolo_jax.layers.block import ConvBlock, ConvChain, Style, alternating, fold_norms
from yolo_jax.layers.convolution import convolve
from yolo_jax.layers.csp import C3, Bottleneck, CspStage, SplitCspStage
from yolo_jax.layers.dropout import Dropout
from yolo_jax.layers.norm import BatchNorm
from yolo_jax.layers.spatial import SPPF, max_pool, passthrough, pooling_pyramid, space_to_depth, upsample

__all__ = [
    "C3",
    "SPPF",
    "BatchNorm",
    "Bottleneck",
    "ConvBlock",
    "ConvChain",
    "CspStage",
    "Dropout",
    "SplitCspStage",
    "Style",
    "alternating",
    "convolve",
    "fold_norms",
    "max_pool",
    "passthrough",
    "pooling_pyramid",
    "space_to_depth",
    "upsample",
]
