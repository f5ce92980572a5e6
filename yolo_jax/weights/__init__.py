"""Weights on disk: the project's own format, YOLOv5's and Darknet's."""

from yolo_jax.weights.loading import read_weights
from yolo_jax.weights.saved import Weights, save_model

__all__ = ["Weights", "read_weights", "save_model"]
