"""Run a trained model over images."""

from yolo_jax.inference.classifier import Classifier
from yolo_jax.inference.detector import Detector
from yolo_jax.inference.loading import load
from yolo_jax.inference.results import Classified, Found
from yolo_jax.inference.sources import Unreadable

__all__ = ["Classified", "Classifier", "Detector", "Found", "Unreadable", "load"]
