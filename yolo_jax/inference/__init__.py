"""Run a trained model over images."""

from yolo_jax.inference.classifier import Classified, Classifier
from yolo_jax.inference.detector import Detector, Found
from yolo_jax.inference.inputs import Unreadable
from yolo_jax.inference.loading import load

__all__ = ["Classified", "Classifier", "Detector", "Found", "Unreadable", "load"]
