"""Detectors as Flax modules: a backbone, a neck and a head."""

from yolo_jax.models.building import ModelBuilder, build_model, initialise
from yolo_jax.models.decoding import Level, detect
from yolo_jax.models.spec import ModelSpec
from yolo_jax.models.yolo import Head, Yolo
from yolo_jax.models.yolov5 import yolov5

__all__ = ["Head", "Level", "ModelBuilder", "ModelSpec", "Yolo", "build_model", "detect", "initialise", "yolov5"]
