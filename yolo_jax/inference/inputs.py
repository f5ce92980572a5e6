"""What `predict` accepts as an image, and how it is read."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from yolo_jax.data.fitting import Pixels
from yolo_jax.data.images import decode_image, shrinkage
from yolo_jax.errors import UserError
from yolo_jax.inference.addresses import Address, addresses, records_at
from yolo_jax.storage import is_remote, read_content
from yolo_jax.threads import map_ahead, reading_threads


@dataclass(frozen=True)
class Encoded:
    """An image's file, in memory."""

    name: str
    content: bytes
    labelled_size: tuple[int, int] | None = None


@dataclass(frozen=True)
class Unreadable:
    image: str | None
    error: str


class Decoded(NamedTuple):
    name: str | None
    pixels: Pixels
    shrinkage: int = 1  # the image's own sides are this many times longer


Source = str | os.PathLike[str] | Address | Encoded | np.ndarray | Callable[[], np.ndarray]


def each_image(sources: Source | Iterable[Source]) -> Iterator[Source]:
    """One source an image."""
    if isinstance(sources, str | os.PathLike) or not isinstance(sources, Iterable) or getattr(sources, "ndim", 4) != 4:
        sources = [sources]  # type: ignore[list-item]
    for source in sources:  # type: ignore[union-attr]
        if isinstance(source, str | os.PathLike):
            yield from addresses(os.fspath(source), stamped=False)
        elif isinstance(source, np.ndarray) and not isinstance(sources, Sequence | np.ndarray):
            yield source.copy()  # a generator may fill the same array with its next frame
        else:
            yield source


def fetch_ahead(images: Iterator[Any]) -> Iterator[Any]:
    """From the first image that is in a bucket on, many threads fetch the files, and few decode them."""
    for image in images:
        if isinstance(image, Address) and is_remote(image.path):
            yield from map_ahead(_fetch, itertools.chain([image], images), reading_threads(remote=True))
        else:
            yield image


def read_image(source: Any, input_side: int | None = None) -> Decoded | Unreadable:
    """With `input_side`, a large JPEG may come shrunk."""
    source = _fetch(source)
    if isinstance(source, Unreadable):
        return source
    name = source.name if isinstance(source, Encoded) else None
    try:
        if isinstance(source, Encoded):
            factor = shrinkage(source.content, input_side) if input_side else 1
            return Decoded(name, decode_image(source.content, source.name, source.labelled_size, factor), factor)
        image = np.asarray(source() if callable(source) else source)
    except UserError as error:
        return Unreadable(name, str(error))
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        shown = f"{image.dtype} of {image.shape}"
        return Unreadable(None, f"An image must be RGB uint8 of shape (height, width, 3), not {shown}.")
    return Decoded(None, image)


def _fetch(source: Any) -> Any:
    if not isinstance(source, Address):
        return source
    if source.split is None:
        try:
            return Encoded(source.path, read_content(source.path))
        except (OSError, ValueError) as error:
            cause = "No such file" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", error)
            return Unreadable(source.path, f"{source.path}: {cause}. Name an image file or a folder.")
    records = records_at(source)
    try:
        return Encoded(*records.named_image(source.record))
    except UserError as error:
        return Unreadable(records.place(source.record), str(error))
