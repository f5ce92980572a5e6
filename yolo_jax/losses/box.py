"""Box losses: predicted and target boxes, in grid cells, to one unreduced value a pair."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from optax.losses import huber_loss

from yolo_jax.losses.parts import attribute, marked
from yolo_jax.ops import centre, size
from yolo_jax.ops.iou import Boxes, PerPair, ciou, diou, giou, iou

# From (predicted, target) to a value for each pair, or to that and a mapping of more such values to report.
BoxLoss = Callable[..., Any]

CIOU_GAIN = 0.05
SMALLEST_SIDE = SMALLEST_IOU = 1e-6


def default_gain(box_loss: BoxLoss) -> float:
    """A box loss on another scale than 1 − IoU states its own gain, as the attribute `gain`."""
    return attribute(box_loss, "gain", CIOU_GAIN)


def relative_gain(box_loss: BoxLoss) -> float:
    """As a multiple of CIoU's, for detection losses that are on another scale than YOLOv5's."""
    return default_gain(box_loss) / CIOU_GAIN


def with_gain(gain: float) -> Callable[[BoxLoss], BoxLoss]:
    """The built-in gains give a typical match, a few cells wide and at IoU 0.6, about the gradient that CIoU gives."""
    return functools.partial(marked, gain=gain)


@with_gain(0.01)
def l1_loss(predicted: Boxes, target: Boxes) -> PerPair:
    """Summed over the four edges, as the next two are."""
    return jnp.abs(predicted - target).sum(axis=-1)


@with_gain(0.008)
def l2_loss(predicted: Boxes, target: Boxes) -> PerPair:
    return jnp.square(predicted - target).sum(axis=-1)


@with_gain(0.016)
def smooth_l1_loss(predicted: Boxes, target: Boxes) -> PerPair:
    """d²/2 for an error of up to one cell, and |d| − ½ beyond (Girshick, 2015)."""
    return huber_loss(predicted, target).sum(axis=-1)


@with_gain(0.03)
def log_iou_loss(predicted: Boxes, target: Boxes) -> PerPair:
    """−ln IoU (Yu et al., 2016). For disjoint boxes it is ln 10⁶, with no gradient."""
    return -jnp.log(jnp.maximum(iou(predicted, target), SMALLEST_IOU))


def iou_loss(predicted: Boxes, target: Boxes) -> PerPair:
    return 1 - iou(predicted, target)


def giou_loss(predicted: Boxes, target: Boxes) -> PerPair:
    return 1 - giou(predicted, target)


def diou_loss(predicted: Boxes, target: Boxes) -> PerPair:
    return 1 - diou(predicted, target)


def ciou_loss(predicted: Boxes, target: Boxes) -> PerPair:
    return 1 - ciou(predicted, target)


def squared_error_loss(predicted: Boxes, target: Boxes) -> PerPair:
    """YOLOv2's: half the squared error of the centre, and of the logarithm of the size."""
    log_sizes = [jnp.log(jnp.maximum(size(boxes), SMALLEST_SIDE)) for boxes in (predicted, target)]
    return ((centre(predicted) - centre(target)) ** 2 + (log_sizes[0] - log_sizes[1]) ** 2).sum(axis=-1) / 2


BOX_LOSSES: dict[str, BoxLoss] = {
    "l1": l1_loss,
    "l2": l2_loss,
    "smooth-l1": smooth_l1_loss,
    "iou": iou_loss,
    "log-iou": log_iou_loss,
    "giou": giou_loss,
    "diou": diou_loss,
    "ciou": ciou_loss,
    "mse": squared_error_loss,
}
