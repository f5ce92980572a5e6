"""The detection loss that a recipe describes."""

from functools import partial
from typing import Any

from yolo_jax.config import Loss
from yolo_jax.errors import UserError
from yolo_jax.losses import (
    BOX_LOSSES,
    LIGHTNET,
    Assigner,
    BoxLoss,
    DetectionLoss,
    Yolov2Loss,
    Yolov4Loss,
    Yolov5Loss,
    assign_best_anchor,
    assign_by_anchor_iou,
    assign_by_side_ratio,
)


def build_loss(
    settings: Loss, run_images: int, box_loss: BoxLoss | None = None, assigner: Assigner | None = None
) -> DetectionLoss:
    """`settings` have been through `resolve_auto`. `run_images` is the number of samples in the whole run."""
    if settings.box_update == "darknet" and (settings.kind != "yolov4" or settings.box != "ciou" or box_loss):
        raise UserError("Darknet's box update is for YOLOv4's loss with CIoU. Use --loss.box-update gradient.")
    shared: dict[str, Any] = {
        "box_loss": box_loss or BOX_LOSSES[settings.box],
        "box_gain": None if settings.box_gain == "auto" else settings.box_gain,
        "objectness_gain": settings.objectness_gain,
        "class_gain": settings.class_gain,
        "label_smoothing": settings.label_smoothing,
    }
    if settings.kind == "yolov5":
        return Yolov5Loss(assigner=assigner or partial(assign_by_side_ratio, limit=settings.anchor_ratio), **shared)
    ignore_iou, shared["size_limit"] = float(settings.ignore_iou), settings.size_limit
    if settings.kind == "yolov4":
        return Yolov4Loss(
            assigner=assigner or partial(assign_by_anchor_iou, anchor_iou=settings.anchor_iou, ignore_iou=ignore_iou),
            darknet_update=settings.box_update == "darknet",
            max_delta=settings.max_delta,
            average_classes=settings.anchor_iou < 1,
            **shared,
        )
    return Yolov2Loss(
        assigner=assigner or partial(assign_best_anchor, ignore_iou=ignore_iou),
        object_weight=settings.object_weight,
        rescore=settings.rescore,
        prior_until=int(settings.prior_images) / run_images,
        **shared | (LIGHTNET if settings.kind == "lightnet" else {}),
    )
