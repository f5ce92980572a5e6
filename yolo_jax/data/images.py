"""Encoded images to pixels."""

import io

import cv2
import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image

from yolo_jax.errors import UserError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".avif", ".png", ".webp", ".bmp", ".tif", ".tiff"})


def decode_image(
    encoded: bytes, name: str, labelled_size: tuple[int, int] | None = None
) -> UInt8[np.ndarray, "height width 3"]:
    """RGB pixels, upright as EXIF says, unless `labelled_size` shows that the labels were made on the stored ones."""
    buffer = np.frombuffer(encoded, np.uint8)
    try:
        image = cv2.imdecode(buffer, cv2.IMREAD_COLOR_RGB)
    except cv2.error as error:  # no bytes, or more pixels than OpenCV allows
        raise _unreadable(name) from error
    if image is not None and image.shape[:2] != labelled_size == image.shape[1::-1]:
        image = cv2.imdecode(buffer, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
    if image is None:
        raise _unreadable(name)
    return image


def upright_size(encoded: bytes, name: str) -> tuple[int, int]:
    """The (height, width) that `decode_image` would give, from the header alone."""
    try:
        image = Image.open(io.BytesIO(encoded))
        # Pillow has already turned a TIFF's size.
        on_its_side = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except (OSError, Image.DecompressionBombError) as error:
        raise _unreadable(name) from error
    return (image.width, image.height) if on_its_side else (image.height, image.width)


def _unreadable(name: str) -> UserError:
    return UserError(f"{name}: not a readable image. Replace or remove the file.")
