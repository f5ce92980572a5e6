"""From what a user types to the images that it stands for: a file, a folder, a glob, a list file or a TFDS dataset."""

import contextlib
import functools
import glob
import io
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from etils import epath
from fsspec.utils import glob_translate

from yolo_jax import hosts
from yolo_jax.data.images import IMAGE_SUFFIXES
from yolo_jax.data.sources.dataset import split_role
from yolo_jax.data.sources.files import Files
from yolo_jax.data.sources.tfds_lookup import data_folder, find_named, find_prepared
from yolo_jax.data.video import VIDEO_SUFFIXES
from yolo_jax.errors import UserError
from yolo_jax.storage import absolute, is_remote, to_path
from yolo_jax.storage.buckets import generation, objects_under

SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
LIST_SUFFIXES = (".txt", ".list", ".lst")
BY_NAME = "named"  # the stamp of an object that was not looked up
_WILDCARD = re.compile(r"[*?\[]")
_opening = threading.Lock()


@dataclass(frozen=True)
class Address:
    path: str  # of the image, or of the dataset
    stamp: str | None  # changes when the image does; None if there is no such file
    split: str | None = None
    record: int = 0


def addresses(
    typed: str, split: str | None = None, data_dir: str | None = None, *, stamped: bool = True
) -> Iterator[Address]:
    """In order of name. A file that isn't there gets an Address too; anything else that is empty is an error."""
    path = os.path.expanduser(typed)
    may_skip_request = not stamped and is_remote(path) and _is_media(path) and not _WILDCARD.search(path)
    stamp = BY_NAME if may_skip_request else _stamp(path)
    if stamp is not None:
        found = _listed(path) if path.lower().endswith(LIST_SUFFIXES) else iter([Address(path, stamp)])
    elif to_path(path).is_dir():
        found = _in_folder(path, split)
    elif _WILDCARD.search(path):
        found = _matching(path)
    elif prepared := _named_dataset(typed, data_dir):
        found = _in_dataset(prepared, split)
    else:
        found = iter([Address(path, None)])
    if (first := next(found, None)) is None:
        raise UserError(f"{typed} holds no images or videos. They are {', '.join(sorted(SUFFIXES))} files.")
    yield first
    yield from found


def records_at(address: Address) -> Any:
    with _opening:  # many threads come to a dataset at once
        return _open_split(address.path, address.split, address.stamp)


@functools.lru_cache(maxsize=8)
def _open_split(folder: str, split: str, stamp: str | None) -> Any:
    """`stamp` only keeps a changed dataset from being taken for the one that is open."""
    from yolo_jax.data.sources.tfds_records import open_records, read_info  # TFDS takes a second to import

    return open_records(to_path(folder), read_info(to_path(folder)), split)


def _stamp(path: str) -> str | None:
    """None unless it is a file."""
    if is_remote(path):
        return None if path.endswith("/") or path.count("/") < 3 or not (number := generation(path)) else str(number)
    with contextlib.suppress(OSError, ValueError):
        stat = os.stat(path)
        return None if os.path.isdir(path) else f"{stat.st_size} {stat.st_mtime_ns}"
    return None


def _in_folder(folder: str, split: str | None) -> Iterator[Address]:
    is_empty = True
    for address in _images_below(folder):
        is_empty = False
        yield address
    if is_empty and (prepared := find_prepared(absolute(folder), Files())):
        yield from _in_dataset(prepared, split)


def _images_below(folder: str) -> Iterator[Address]:
    if is_remote(folder):
        yield from _objects(folder.rstrip("/") + "/", lambda _: True)
        return
    for parent, name in Files(keep_listings=False).entries(epath.Path(folder), SUFFIXES):
        yield Address(path := os.path.join(parent, name).removeprefix("./"), _stamp(path))


def _matching(pattern: str) -> Iterator[Address]:
    """As in a shell, `*` stays within a name and `**` goes through folders. A folder that matches is entered."""
    if is_remote(pattern):
        matches = re.compile(glob_translate(pattern.rstrip("/"))).match
        start = _WILDCARD.split(pattern)[0].rpartition("/")[0] + "/"
        yield from _objects(start, lambda path: any(matches(each) for each in _with_folders(path)))
        return
    entered = "\0"
    for path in sorted(glob.iglob(pattern, recursive=True), key=lambda path: path.split("/")):
        if path.startswith(entered):
            continue
        if os.path.isdir(path):
            entered = os.path.join(path, "")
            yield from _images_below(path)
        elif _is_media(path):
            yield Address(path, _stamp(path))


def _objects(prefix: str, wanted: Callable[[str], bool]) -> Iterator[Address]:
    for path, stamp in objects_under(prefix):
        is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in path[len(prefix) :].split("/"))
        if _is_media(path) and not is_hidden and wanted(path):
            yield Address(path, stamp)


def _with_folders(path: str) -> Iterator[str]:
    return (path[: end.start()] for end in re.finditer("/|$", path))


def _is_media(path: str) -> bool:
    return posixpath.splitext(path)[1].lower() in SUFFIXES


def _listed(listing: str) -> Iterator[Address]:
    """A path a line, from the list's own folder or else the working one. A bucket's are known by their names alone."""
    with io.TextIOWrapper(to_path(listing).open("rb"), "utf-8-sig", errors="replace") as file:  # type: ignore[type-var]
        for number, line in enumerate(file, 1):
            if "\ufffd" in line or "\0" in line:
                raise UserError(f"{listing}, line {number}: not UTF-8 text. Save it as UTF-8.")
            if not (line := line.strip().strip('"')):
                continue
            written = os.path.expanduser(line.replace("\\", "/").removeprefix("./"))
            beside = written if is_remote(written) else posixpath.join(posixpath.dirname(listing), written)
            if is_remote(beside):
                yield Address(str(absolute(beside)), BY_NAME)
            else:
                places = (Address(path, _stamp(path)) for path in (beside, written, line))
                yield next((each for each in places if each.stamp), Address(beside, None))


def _named_dataset(name: str, data_dir: str | None) -> epath.Path | None:
    with contextlib.suppress(UserError):
        return None if _is_media(name) else find_named(name, data_folder(data_dir))
    return None


def _in_dataset(folder: epath.Path, split: str | None) -> Iterator[Address]:
    """Any with an `image`. Its labels are not read, so it may have none."""
    from yolo_jax.data.sources.tfds_records import image_features, open_records, read_info

    info = read_info(folder)
    if not image_features(info):
        raise UserError(f"{folder}: the TFDS dataset '{info.name}' has no 'image'. Use one that does.")
    names, role = list(info.splits), split_role(split or "val")
    chosen = [name for name in names if name == split] or [name for name in names if role and split_role(name) == role]
    if len(chosen := chosen or names * (split is None)) != 1:
        raise UserError(f"{folder}: choose one of its splits with --split: {', '.join(names)}.")
    with hosts.alone():
        records = open_records(folder, info, chosen[0])
    return (Address(str(folder), records.fingerprint, chosen[0], index) for index in range(len(records.source)))
