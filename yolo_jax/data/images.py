"""Encoded images to pixels."""

import contextlib
import io
import struct

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from PIL import ExifTags, Image

from yolo_jax.data.limits import MOST_PIXELS
from yolo_jax.errors import UserError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".hif", ".gif"}
    | {".bmp", ".dib", ".tif", ".tiff", ".jp2", ".j2k", ".jpx", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".qoi"}
)
_MODES = {"grey": ("1", "L", "LA"), "palette": ("P",), "CMYK": ("CMYK",), "16-bit": ("I", "I;16", "I;16B")}
_SHRINKING = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"


def decode_image(
    encoded: bytes, name: str, labelled_size: tuple[int, int] | None = None
) -> UInt8[np.ndarray, "height width 3"]:
    """RGB pixels, upright as EXIF says, unless `labelled_size` shows that the labels were made on the stored ones."""
    return decode_shrunk(encoded, name, labelled_size, None)[0]


def decode_shrunk(
    encoded: bytes, name: str, labelled_size: tuple[int, int] | None, input_side: int | None
) -> tuple[UInt8[np.ndarray, "height width 3"], int]:
    """Like `decode_image`, but a JPEG that is far larger than the input comes sooner, shrunk by the factor given."""
    if (header := _header(encoded)) and header.width * header.height > MOST_PIXELS:
        raise UserError(
            f"{name}: {header.width} × {header.height} is past the limit of {MOST_PIXELS:,} pixels. Tile it."
        )
    buffer = np.frombuffer(encoded + _JPEG_END * _lacks_end(encoded), np.uint8)
    shrinkage = _shrinkage(header, input_side) if header and input_side else 1
    flags = cv2.IMREAD_COLOR_RGB | _SHRINKING[shrinkage]
    try:
        image = cv2.imdecode(buffer, flags)
    except cv2.error as error:  # no bytes, or a side longer than OpenCV allows
        raise _unreadable(name) from error
    if image is None:
        raise _unreadable(name)
    height, width = (shrinkage * side for side in image.shape[:2])
    if (height, width) != labelled_size == (width, height):
        return cv2.imdecode(buffer, flags | cv2.IMREAD_IGNORE_ORIENTATION), shrinkage  # type: ignore[return-value]
    return image, shrinkage


def _shrinkage(header: Image.Image, input_side: int) -> int:
    """The most that a JPEG's decoder can divide both sides by, exactly, and leave them twice the input's.

    Any nearer, the decoder's smoothing would show in what a model sees.
    """
    if header.format not in ("JPEG", "MPO"):
        return 1
    fits = (by for by in _SHRINKING if all(side % by == 0 and side >= 2 * by * input_side for side in header.size))
    return max(fits, default=1)


def upright_size(encoded: bytes, name: str) -> tuple[int, int]:
    """The (height, width) that `decode_image` would give, from the header alone."""
    if (header := _header(encoded)) is None:
        raise _unreadable(name)
    # Pillow has already turned a TIFF's size.
    on_its_side = header.format != "TIFF" and _orientation(header) in (5, 6, 7, 8)
    return (header.width, header.height) if on_its_side else (header.height, header.width)


def upright_boxes(boxes: Float[np.ndarray, "n 4"], encoded: bytes) -> Float[np.ndarray, "n 4"]:
    """From fractions of the stored pixels of an image that EXIF turns on its side."""
    orientation = _orientation(header) if (header := _header(encoded)) else 1
    if orientation < 5:
        return boxes
    y1, x1, y2, x2 = boxes.T
    x1, x2 = (1 - x2, 1 - x1) if orientation in (6, 7) else (x1, x2)
    y1, y2 = (1 - y2, 1 - y1) if orientation in (7, 8) else (y1, y2)
    return np.stack([x1, y1, x2, y2], axis=-1)


def oddities(encoded: bytes) -> list[str]:
    """What is worth knowing of an image that can be read."""
    if (header := _header(encoded)) is None:
        return []
    found = [f"{kind} image, read as 8-bit RGB" for kind, modes in _MODES.items() if header.mode in modes]
    found += ["image with transparency, read without it"] * header.has_transparency_data
    found += ["image that EXIF turns or mirrors"] * (_orientation(header) > 1)
    return found + ["JPEG with no end marker; if it was cut short, the rest is grey"] * _lacks_end(encoded)


def _header(encoded: bytes) -> Image.Image | None:
    """`Image.open` would warn and refuse at Pillow's own limit, which is below ours and global."""
    Image.init()
    for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "GIF", "PPM"):
        parse, accepts = Image.OPEN.get(kind, (None, None))
        if parse and accepts and accepts(encoded[:16]) is True:
            with contextlib.suppress(OSError, SyntaxError, ValueError, IndexError, TypeError, struct.error):
                return parse(io.BytesIO(encoded), "")
    return None


def _orientation(header: Image.Image) -> int:
    """As OpenCV reads it: not from XMP, nor in an AVIF."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, TypeError, struct.error):
        (exif := Image.Exif()).load(b"" if header.format == "AVIF" else header.info.get("exif", b""))
        return int(getattr(header, "tag_v2", exif).get(ExifTags.Base.Orientation, 1))
    return 1


def _lacks_end(encoded: bytes) -> bool:
    """Cameras put more after it."""
    return (
        encoded.startswith(_JPEG_START)
        and not encoded.endswith(_JPEG_END)
        and (encoded.rfind(_JPEG_END) < encoded.rfind(b"\xff\xda"))
    )


def _unreadable(name: str) -> UserError:
    return UserError(f"{name}: not a readable image. Replace or remove the file.")
