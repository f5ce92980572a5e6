"""Losses in three replaceable parts: a box loss, an assigner and a detection loss. None knows about devices."""

from yolo_jax.losses.assignment import (
    Assigner,
    Matches,
    assign_best_anchor,
    assign_by_anchor_iou,
    assign_by_side_ratio,
)
from yolo_jax.losses.box import (
    BOX_LOSSES,
    BoxLoss,
    ciou_loss,
    diou_loss,
    giou_loss,
    iou_loss,
    l1_loss,
    l2_loss,
    log_iou_loss,
    smooth_l1_loss,
    squared_error_loss,
)
from yolo_jax.losses.terms import DetectionLoss, Term, reduce_terms
from yolo_jax.losses.yolov2 import LIGHTNET, Yolov2Loss
from yolo_jax.losses.yolov4 import Yolov4Loss
from yolo_jax.losses.yolov5 import Yolov5Loss

__all__ = [
    "BOX_LOSSES",
    "LIGHTNET",
    "Assigner",
    "BoxLoss",
    "DetectionLoss",
    "Matches",
    "Term",
    "Yolov2Loss",
    "Yolov4Loss",
    "Yolov5Loss",
    "assign_best_anchor",
    "assign_by_anchor_iou",
    "assign_by_side_ratio",
    "ciou_loss",
    "diou_loss",
    "giou_loss",
    "iou_loss",
    "l1_loss",
    "l2_loss",
    "log_iou_loss",
    "reduce_terms",
    "smooth_l1_loss",
    "squared_error_loss",
]
