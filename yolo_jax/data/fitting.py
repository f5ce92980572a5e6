"""Fit an image into a network's input, and take boxes back out."""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from yolo_jax.config import GREY

Pixels = UInt8[np.ndarray, "height width 3"]


class Placement(NamedTuple):
    """Where an image lies in the input. Each pair is (x, y)."""

    original: tuple[int, int]
    fitted: tuple[int, int]
    corner: tuple[int, int]

    def to_original(self, boxes: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n 4"]:
        """Input pixels to the image's own, clipped to it."""
        corners = (boxes.reshape(-1, 2, 2) - self.corner) * np.divide(self.original, self.fitted)
        return np.clip(corners, 0, self.original).reshape(-1, 4).astype(np.float32)


def fitted_size(image: Pixels, long_side: int) -> tuple[int, int]:
    """(width, height) at the same aspect ratio."""
    height, width = image.shape[:2]
    scale = long_side / max(height, width)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def letterbox(image: Pixels, shape: tuple[int, int], *, centred: bool = True) -> tuple[Pixels, Placement]:
    """Scale the long side to that of `shape`, which is (width, height), and fill the rest with grey.

    Resizing is bilinear, with half-pixel centres and no antialiasing, as in the published models' training.
    """
    original, fitted = (image.shape[1], image.shape[0]), fitted_size(image, max(shape))
    spare_x, spare_y = shape[0] - fitted[0], shape[1] - fitted[1]
    left, top = (spare_x // 2, spare_y // 2) if centred else (0, 0)
    resized = image if fitted == original else cv2.resize(image, fitted, interpolation=cv2.INTER_LINEAR)
    canvas = cv2.copyMakeBorder(
        resized, top, spare_y - top, left, spare_x - left, cv2.BORDER_CONSTANT, value=[GREY] * 3
    )
    return canvas, Placement(original, fitted, (left, top))
