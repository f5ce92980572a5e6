"""Augmentation as pure functions of a key, for use inside the compiled step."""

from yolo_jax.augment.colour import jitter_hsv
from yolo_jax.augment.layout import Layout, draw_layout, place_truths
from yolo_jax.augment.pipeline import Canvases, Sample, augment
from yolo_jax.augment.resample import resample

__all__ = ["Canvases", "Layout", "Sample", "augment", "draw_layout", "jitter_hsv", "place_truths", "resample"]
