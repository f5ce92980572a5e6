"""Run a trained model over images."""

from yolo_jax.inference.detector import Detector, Found, Unreadable, load

__all__ = ["Detector", "Found", "Unreadable", "load"]
