"""Encoded images to pixels."""

import cv2
import numpy as np
from jaxtyping import UInt8

from yolo_jax.errors import UserError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"})


def decode_image(
    encoded: bytes, name: str, labelled_size: tuple[int, int] | None = None
) -> UInt8[np.ndarray, "height width 3"]:
    """RGB pixels, upright as EXIF says, unless `labelled_size` shows that the labels were made on the stored ones."""
    buffer = np.frombuffer(encoded, np.uint8)
    image = cv2.imdecode(buffer, cv2.IMREAD_COLOR_RGB) if encoded else None
    if image is not None and image.shape[:2] != labelled_size == image.shape[1::-1]:
        image = cv2.imdecode(buffer, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
    if image is None:
        raise UserError(f"{name}: not a readable image. Replace or remove the file.")
    return image
