"""Labelled boxes on an image."""

import colorsys
import functools
import logging
import os
from collections.abc import Iterable
from typing import NamedTuple

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from yolo_jax.data.fitting import Pixels, fitted_size
from yolo_jax.errors import UserError

logger = logging.getLogger(__name__)

DEFAULT_FONT = f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf"
FONT = "YOLO_JAX_FONT"  # another, for every picture
SMALLEST_TEXT = 11


class Mark(NamedTuple):
    box: Float[np.ndarray, "4"]
    label: int
    name: str
    note: str = ""


def whole(image: np.ndarray) -> Float[np.ndarray, "4"]:
    return np.array([0, 0, image.shape[1], image.shape[0]], float)


def draw(image: Pixels, marks: Iterable[Mark], long_side: int | None = None, font: str | None = None) -> Image.Image:
    """Later marks lie over earlier ones, and every label over every line."""
    long_side, font, marks = long_side or max(image.shape[:2]), choose_font(font), list(marks)
    picture = Image.fromarray(image).resize(fitted_size(image, long_side))
    pen, zoom = ImageDraw.Draw(picture), long_side / max(image.shape[:2])
    face = _face(font, max(long_side // 48, SMALLEST_TEXT))
    for mark in marks:
        pen.rectangle((mark.box * zoom).tolist(), outline=_colour(mark.label), width=max(long_side // 300, 1))
    for mark in marks:
        text = f"{_legible(mark.name, font) or f'class {mark.label}'} {mark.note}".strip()
        width, height = face.getlength(text) + 4, sum(face.getmetrics())
        left = max(min(mark.box[0] * zoom, picture.width - width), 0)
        top = max(mark.box[1] * zoom - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=_colour(mark.label))
        pen.text((left + 2, top), text, "black", face)
    return picture


def choose_font(font: str | None) -> str:
    """A path, which is known to open."""
    chosen = os.path.expanduser(font or os.environ.get(FONT) or DEFAULT_FONT)
    return str(_face(chosen, SMALLEST_TEXT).path)


def _colour(label: int) -> tuple[int, ...]:
    """All are light enough for black text."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.55, 1))


@functools.cache
def _face(font: str, size: int) -> ImageFont.FreeTypeFont:
    try:
        return ImageFont.truetype(font, size)
    except OSError as error:
        raise UserError(f"{font} is not a font that can be opened. Name a .ttf, .otf or .ttc file.") from error


@functools.cache
def _legible(name: str, font: str) -> str | None:
    name = " ".join(name.split())
    if _characters(font).issuperset(map(ord, name)):
        return name
    _warn_of(font)
    return None


@functools.cache
def _characters(font: str) -> frozenset[int]:
    return frozenset(FT2Font(font).get_charmap())


@functools.cache
def _warn_of(font: str) -> None:
    name = os.path.basename(font)
    logger.warning(
        "%s lacks letters of some class names, which pictures show as numbers. Set %s to another.", name, FONT
    )
