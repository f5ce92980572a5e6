"""What `predict` accepts as an image."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from etils import epath

from yolo_jax.data.fitting import Pixels
from yolo_jax.data.images import IMAGE_SUFFIXES, decode_image
from yolo_jax.data.sources.files import Files
from yolo_jax.errors import UserError

Source = str | os.PathLike[str] | np.ndarray | Callable[[], np.ndarray]


def each_image(sources: Source | Iterable[Source]) -> Iterator[Source]:
    """One source an image: a folder stands for the images below it, in order of name."""
    if isinstance(sources, str | os.PathLike) or not isinstance(sources, Iterable) or getattr(sources, "ndim", 4) != 4:
        sources = [sources]  # type: ignore[list-item]
    for source in sources:  # type: ignore[union-attr]
        if isinstance(source, str | os.PathLike) and epath.Path(source).is_dir():
            yield from _images_in(epath.Path(source))
        elif isinstance(source, np.ndarray) and not isinstance(sources, Sequence | np.ndarray):
            yield source.copy()  # a generator may fill the same array with its next frame
        else:
            yield source


def name_of(source: Source) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def read_pixels(source: Source) -> Pixels:
    if (name := name_of(source)) is not None:
        try:
            return decode_image(epath.Path(name).read_bytes(), name)
        except OSError as error:
            raise UserError(f"{name}: {error.strerror or error}. Name an image file or a folder.") from error
    image = np.asarray(source() if callable(source) else source)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise UserError(f"An image must be RGB uint8 of shape (height, width, 3), not {image.dtype} of {image.shape}.")
    return image


def _images_in(folder: epath.Path) -> list[epath.Path]:
    if images := list(Files().walk(folder, IMAGE_SUFFIXES)):
        return images
    raise UserError(f"{folder} holds no images. Name a folder with {', '.join(sorted(IMAGE_SUFFIXES))} files.")
