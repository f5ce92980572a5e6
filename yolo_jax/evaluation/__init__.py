"""Score a Detector on labelled data."""

from yolo_jax.evaluation.coco import coco_metrics
from yolo_jax.evaluation.evaluate import evaluate

__all__ = ["coco_metrics", "evaluate"]
