"""Box losses: predicted and target boxes, in grid cells, to one unreduced value a pair."""

from collections.abc import Callable

from yolo_jax.ops.iou import Boxes, PerPair, ciou, diou, giou, iou

BoxLoss = Callable[[Boxes, Boxes], PerPair]

CIOU_GAIN = 0.05


def default_gain(box_loss: BoxLoss) -> float:
    """A box loss on another scale than 1 − IoU states its own gain, as the attribute `gain`."""
    return getattr(box_loss, "gain", CIOU_GAIN)


def iou_loss(predicted: Boxes, target: Boxes) -> PerPair:
    return 1 - iou(predicted, target)


def giou_loss(predicted: Boxes, target: Boxes) -> PerPair:
    return 1 - giou(predicted, target)


def diou_loss(predicted: Boxes, target: Boxes) -> PerPair:
    return 1 - diou(predicted, target)


def ciou_loss(predicted: Boxes, target: Boxes) -> PerPair:
    return 1 - ciou(predicted, target)


BOX_LOSSES: dict[str, BoxLoss] = {"iou": iou_loss, "giou": giou_loss, "diou": diou_loss, "ciou": ciou_loss}
