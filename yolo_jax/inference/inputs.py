"""What `predict` accepts as an image, and how it is read."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from yolo_jax.data.fitting import Pixels
from yolo_jax.data.images import decode_shrunk
from yolo_jax.data.video import Frame, Replay, frames, is_video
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
    address: Address | None = None


@dataclass(frozen=True)
class Unreadable:
    image: str | None
    error: str


class Decoded(NamedTuple):
    pixels: Pixels
    name: str | None
    source: Address | Replay | np.ndarray | None  # to read it again; none for what the caller may not be keeping
    shrinkage: int = 1  # the image's own sides are this many times longer
    frame: int | None = None
    time: float | None = None


Source = str | os.PathLike[str] | Address | Encoded | Frame | Unreadable | np.ndarray | Callable[[], np.ndarray]


def each_image(sources: Source | Iterable[Source]) -> Iterator[Any]:
    """One source an image."""
    if isinstance(sources, str | os.PathLike) or not isinstance(sources, Iterable) or getattr(sources, "ndim", 4) != 4:
        sources = [sources]  # type: ignore[list-item]
    for source in sources:  # type: ignore[union-attr]
        if isinstance(source, str | os.PathLike):
            yield from itertools.chain.from_iterable(map(images_at, addresses(os.fspath(source), stamped=False)))
        elif isinstance(source, Address):
            yield from images_at(source)
        elif isinstance(source, np.ndarray) and not isinstance(sources, Sequence | np.ndarray):
            yield functools.partial(np.asarray, source.copy())  # a generator may fill its array with the next frame
        else:
            yield source


def images_at(address: Address) -> Iterator[Address | Frame | Unreadable]:
    """A video's frames, or else the address itself."""
    try:
        yield from frames(address.path) if address.split is None and is_video(address.path) else [address]
    except UserError as error:
        yield Unreadable(address.path, str(error))


def read_again(source: Any, frame: int | None = None) -> Pixels | Unreadable:
    """From what a Decoded says of its own source."""
    if source is None:
        return Unreadable(None, "This result doesn't keep its image. Give it the pixels: draw(pixels).")
    if frame is not None:
        source = functools.partial(source.pixels, frame)
    return image if isinstance(image := read_image(source), Unreadable) else image.pixels


def fetch_ahead(images: Iterator[Any]) -> Iterator[Any]:
    """From the first image that is in a bucket on, many threads fetch the files, and few decode them."""
    for image in images:
        if isinstance(image, Address) and is_remote(image.path):
            yield from map_ahead(_fetch, itertools.chain([image], images), reading_threads(remote=True))
        else:
            yield image


def read_image(source: Any, input_side: int | None = None) -> Decoded | Unreadable:
    """With `input_side`, a large JPEG may come shrunk."""
    if isinstance(source := _fetch(source), Unreadable):
        return source
    if isinstance(source, Frame):
        return Decoded(source.pixels, source.video.path, source.video, frame=source.number, time=source.time)
    try:
        if isinstance(source, Encoded):
            pixels, factor = decode_shrunk(source.content, source.name, source.labelled_size, input_side)
            return Decoded(pixels, source.name, source.address, factor)
        image = np.asarray(source() if callable(source) else source)
    except UserError as error:
        return Unreadable(source.name if isinstance(source, Encoded) else None, str(error))
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        shown = f"{image.dtype} of {image.shape}"
        return Unreadable(None, f"An image must be RGB uint8 of shape (height, width, 3), not {shown}.")
    return Decoded(image, None, None if callable(source) else image)


def _fetch(source: Any) -> Any:
    if not isinstance(source, Address):
        return source
    if source.split is None:
        try:
            return Encoded(source.path, read_content(source.path), address=source)
        except (OSError, ValueError) as error:
            cause = "No such file" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", error)
            return Unreadable(source.path, f"{source.path}: {cause}. Name an image file or a folder.")
    records = records_at(source)
    try:
        return dataclasses.replace(Encoded(*records.named_image(source.record)), address=source)
    except UserError as error:
        return Unreadable(records.place(source.record), str(error))
