"""Decodes each format with the library that reads it rightly and fastest.

Every function returns samples of shape (height, width) or (height, width, channels), in RGB order and of any depth,
and raises one of `MALFORMED` if it can't.
"""

import io
import re
from typing import Any

import cv2
import numpy as np
import simplejpeg
from jaxtyping import Real
from PIL import ExifTags, Image, TiffImagePlugin

from yolo_jax.data.image_headers import Header

Samples = Real[np.ndarray, "height width *channels"]

CUT_JPEG = "JPEG with no end marker; if it was cut short, the rest is grey"
DAMAGED_JPEG = "JPEG with damaged data; a part of it is grey or garbled"

_JPEG_END, _JPEG_SCAN = b"\xff\xd9", b"\xff\xda"
# libjpeg also warns of harmless things, such as a few bytes of padding.
_JPEG_DAMAGE = re.compile(r"premature end|bad \w+ code|instead of RST|\d{3,} extraneous bytes before marker 0xd[0-79]")
_ANY_DEPTH = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
_OPENCV_FORMATS = ("PNG", "WEBP", "BMP")
_Tag = ExifTags.Base


def decode_jpeg(encoded: bytes, header: Header, shrinkage: int) -> tuple[Samples, list[str]]:
    """Also returns the damage that was found. OpenCV's libjpeg would only print that, without the file's name."""
    # Cameras put more data after the end marker.
    is_cut = not encoded.endswith(_JPEG_END) and encoded.rfind(_JPEG_END) < encoded.rfind(_JPEG_SCAN)
    damage, encoded = ([CUT_JPEG], encoded + _JPEG_END) if is_cut else ([], encoded)
    width, height = (side // shrinkage for side in header.reader.size)
    try:
        if header.mode != "CMYK":
            return simplejpeg.decode_jpeg(encoded, min_height=height, min_width=width, min_factor=shrinkage), damage
    except ValueError as warning:
        is_padded = encoded.endswith(bytes(16) + _JPEG_END) and "extraneous" in str(warning)
        if not is_cut and not is_padded and _JPEG_DAMAGE.search(str(warning)):
            damage = [DAMAGED_JPEG]
    # Pillow decodes what it can in silence, and knows CMYK and unusual subsampling.
    image = type(header.reader)(io.BytesIO(encoded))
    image.draft(None, (width, height))
    return pillow_samples(image), damage


def decode_still(encoded: bytes, header: Header) -> Samples:
    """TIFF and HEIF images come upright, and the others as they are stored."""
    if header.format == "TIFF":
        return _decode_tiff(encoded, header)
    if header.format == "HEIF":
        samples = np.asarray(header.reader)
        return (samples >> 8).astype(np.uint8) if samples.dtype == np.uint16 else samples
    if header.format == "PNG" and encoded.rfind(b"IEND") < 0:
        raise EOFError  # libpng would print a line that names no file.
    if (header.format in _OPENCV_FORMATS and not header.animated) or _has_deep_colour(header, encoded):
        return _decode_with_opencv(encoded)
    return pillow_samples(header.reader)


def decode_unknown(encoded: bytes) -> Samples:
    """OpenCV reads some files whose metadata Pillow refuses, and turns them upright itself."""
    if encoded.startswith(tuple(TiffImagePlugin.PREFIXES)):  # It would give a camera raw file's thumbnail.
        raise ValueError
    return _decode_with_opencv(encoded, flags=cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)


def _decode_with_opencv(encoded: bytes, position: int = 0, flags: int = _ANY_DEPTH) -> Samples:
    buffer = np.frombuffer(encoded, np.uint8)
    try:
        if position:
            samples = next(iter(cv2.imdecodemulti(buffer, flags, range=(position, position + 1))[1]), None)
        else:
            samples = cv2.imdecode(buffer, flags)
    except cv2.error as error:  # There are no bytes, or a side is longer than OpenCV allows.
        raise ValueError from error
    if samples is None:
        raise ValueError
    return samples


def pillow_samples(image: Image.Image) -> Samples:
    if image.mode in ("RGB", "L", "F") or image.mode.startswith("I"):
        samples = np.array(image)
        return samples.astype(samples.dtype.newbyteorder("="), copy=False)
    if image.mode == "La":
        image = image.convert("LA")
    return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _has_deep_colour(header: Header, encoded: bytes) -> bool:
    """Pillow would keep only the top 8 bits of these, which leaves 12-bit data nearly black."""
    if header.format == "PPM":
        return header.mode == "RGB" and header.reader.tile[0].args[-1] == 65535
    # A JPEG 2000 codestream starts with its size, and then each component's bits less one.
    return header.format == "JPEG2000" and header.mode == "RGB" and encoded[encoded.index(b"\xff\x4f\xff\x51") + 42] > 7


def _decode_tiff(encoded: bytes, header: Header) -> Samples:
    """Pillow knows more compressions and colour spaces, and OpenCV more depths and larger images."""
    tags: Any = header.reader
    starts = tags.get(_Tag.StripOffsets) or tags[_Tag.TileOffsets]
    lengths = tags.get(_Tag.StripByteCounts) or tags.get(_Tag.TileByteCounts, ())
    if any(start + length > len(encoded) for start, length in zip(starts, lengths, strict=False)):
        raise EOFError
    is_deep = max(tags.get(_Tag.BitsPerSample, (1,))) > 8
    try:
        if not is_deep:
            return _decode_with_opencv(encoded, header.position)
        samples = _decode_with_opencv(encoded, header.position, cv2.IMREAD_UNCHANGED)
        return samples[..., 2::-1] if samples.ndim == 3 and samples.shape[2] >= 3 else samples
    except ValueError:
        image = TiffImagePlugin.TiffImageFile(io.BytesIO(encoded))
        image.seek(header.position)
        return pillow_samples(image)
