"""Training: one compiled step, and the loop around it."""

from yolo_jax.training.launch import Result, train

__all__ = ["Result", "train"]
