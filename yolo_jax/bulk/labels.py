"""A job's detections as YOLO txt labels, for people to correct."""

import itertools
import json
import logging
import os
import posixpath
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np
from etils import epath

from yolo_jax.data.export import yolo_lines
from yolo_jax.storage import is_remote, replace_file
from yolo_jax.threads import map_ahead

logger = logging.getLogger(__name__)

NAMES = "classes.txt"
WRITING_THREADS = 16


def write_labels(folder: epath.Path, lines: Callable[[], Iterable[str]], classes: Sequence[str]) -> None:
    """The files lie as the images do below the folder that holds them all. One that exists may have been corrected."""

    def records() -> Iterator[dict]:
        return (record for record in map(json.loads, lines()) if "error" not in record)

    def write(named: tuple[str, str]) -> bool:
        path, content = folder / named[0], named[1].encode()
        if path.exists():
            return path.read_bytes() != content
        replace_file(path, content)
        return False

    root = None
    for record in records():
        parent = posixpath.dirname(_whole(record["image"]))
        root = posixpath.commonpath([parent, root or parent])
    differing = write((NAMES, "".join(f"{' '.join(name.splitlines())}\n" for name in classes)))
    differing += sum(map_ahead(write, _named(records(), root or "/"), WRITING_THREADS))  # type: ignore[assignment]
    if differing:
        logger.warning("%d files in %s hold other labels, and were left as they are.", differing, folder)


def _whole(image: str) -> str:
    return posixpath.normpath("/" + image.partition("://")[2] if is_remote(image) else os.path.abspath(image))


def _named(records: Iterable[dict], root: str) -> Iterator[tuple[str, str]]:
    """Of a.jpg and a.png, the second gets a.png.txt. Names are compared as a disk without case would."""
    with closing(sqlite3.connect("")) as taken:
        taken.execute("CREATE TABLE names (name BLOB PRIMARY KEY)")

        def take(name: str) -> bool:
            return bool(taken.execute("INSERT OR IGNORE INTO names VALUES (?)", (os.fsencode(name.lower()),)).rowcount)

        take(NAMES)
        for record in records:
            path = posixpath.relpath(_whole(record["image"]), root)
            frame = f"_{record['frame']:06d}" if "frame" in record else ""
            name = f"{posixpath.splitext(path)[0]}{frame}.txt"
            others = (f"{path}{frame}{f'-{count}' * (count > 1)}.txt" for count in itertools.count(1))
            if not take(name):
                wanted, name = name, next(filter(take, others))
                logger.warning("%s is taken, so the labels of %s are in %s.", wanted, record["image"], name)
            boxes = np.reshape(record["boxes"], (-1, 4)) / ([record["width"], record["height"]] * 2)
            has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
            yield name, yolo_lines(boxes[has_area], np.array(record["labels"], int)[has_area])
