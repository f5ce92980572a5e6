"""Images with their boxes drawn on."""

import colorsys
import functools
import io
import math
from collections.abc import Iterable, Sequence

import matplotlib
import numpy as np
from etils import epath
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from yolo_jax.data.example import Example
from yolo_jax.data.fitting import Pixels, fitted_size
from yolo_jax.inference import Classified, Found
from yolo_jax.ops import Truths
from yolo_jax.storage import replace_file

MOST_PICTURES = 16  # on one sheet
SMALLEST_SIDE = 320  # a smaller training sample is enlarged, so that its labels can be read


def draw_result(image: Pixels, result: Found | Classified, *, long_side: int | None = None) -> Image.Image:
    """A classifier's best class is drawn as a box round the whole image."""
    boxes = result.boxes if isinstance(result, Found) else [_whole(image)]
    rows = zip(boxes, result.labels, result.names, result.scores, strict=False)
    marks = [(box, label, f"{name} {score:.2f}") for box, label, name, score in rows]
    return _draw(image, reversed(marks), long_side or max(image.shape))


def draw_truths(image: Float[np.ndarray, "size size 3"], truths: Truths, classes: Sequence[str]) -> Image.Image:
    marks = [(box, label, classes[label]) for box, label, valid in zip(*map(np.asarray, truths), strict=True) if valid]
    return _draw_sample(image, marks)


def draw_example(example: Example, classes: Sequence[str]) -> Image.Image:
    image, annotation = example.image, example.annotation
    rows = zip(annotation.boxes * (image.shape[1::-1] * 2), annotation.labels, annotation.crowd, strict=True)
    return _draw(image, [(box, label, classes[label] + " (crowd)" * int(crowd)) for box, label, crowd in rows], 480)


def draw_class(image: Float[np.ndarray, "size size 3"], label: int, classes: Sequence[str]) -> Image.Image:
    return _draw_sample(image, [(_whole(image), label, classes[label])])


def save_sheet(path: epath.Path, pictures: Sequence[Image.Image]) -> None:
    columns = math.ceil(math.sqrt(len(pictures)))
    width, height = np.max([picture.size for picture in pictures], axis=0) + 4
    sheet = Image.new("RGB", (columns * width, math.ceil(len(pictures) / columns) * height), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width + 2, index // columns * height + 2))
    save_picture(path, sheet)


def save_picture(path: epath.Path, picture: Image.Image) -> None:
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=90)
    replace_file(path, encoded.getvalue())


def _whole(image: np.ndarray) -> Float[np.ndarray, "4"]:
    return np.array([0, 0, image.shape[1], image.shape[0]], float)


def _draw_sample(image: Float[np.ndarray, "size size 3"], marks: Iterable[tuple[np.ndarray, int, str]]) -> Image.Image:
    return _draw((image * 255).round().astype(np.uint8), marks, max(len(image), SMALLEST_SIDE))


def _draw(image: Pixels, marks: Iterable[tuple[np.ndarray, int, str]], long_side: int) -> Image.Image:
    picture = Image.fromarray(image).resize(fitted_size(image, long_side))
    pen, zoom, text_size = ImageDraw.Draw(picture), long_side / max(image.shape[:2]), max(long_side // 50, 10)
    for box, label, text in marks:
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.7, 1))
        left, top, right, bottom = (box * zoom).tolist()
        pen.rectangle((left, top, right, bottom), outline=colour, width=max(long_side // 300, 1))
        corner = left, max(top - text_size, 0)
        pen.rectangle(pen.textbbox(corner, text, _font(text_size)), fill=colour)
        pen.text(corner, text, "black", _font(text_size))
    return picture


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", size)
