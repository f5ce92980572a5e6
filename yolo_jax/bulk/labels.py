"""A job's detections as YOLO txt labels, for people to correct."""

import contextlib
import itertools
import json
import logging
import os
import posixpath
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from yolo_jax.bulk.ledger import Ledger
from yolo_jax.bulk.parts import PROGRESS, write_lines
from yolo_jax.data.export import yolo_lines
from yolo_jax.storage import Claim, is_remote, replace_file, to_path
from yolo_jax.threads import map_ahead

logger = logging.getLogger(__name__)

LABELS, CLASSES = "labels", "classes.txt"
GIVEN = f"{PROGRESS}/labels.jsonl"  # each image keeps its file's name when others are added
WRITING_THREADS = 16


def write_labels(claim: Claim, ledger: Ledger, sources: Sequence[str], classes: Sequence[str]) -> None:
    """The files lie as the images do below the folder that holds them all. One that exists may have been corrected."""

    def write(named: tuple[str, str]) -> int:
        path, content = claim.folder / LABELS / named[0], named[1].encode()
        if path.exists():
            return path.read_bytes() != content
        replace_file(path, content)
        return False

    root = None
    folders = (_whole(each) for each in sources if to_path(each).is_dir())
    for folder in itertools.chain(folders, (posixpath.dirname(path) for _, path, _ in _images(ledger))):
        root = posixpath.commonpath([folder, root or folder])
    with contextlib.closing(_Names(claim.folder / GIVEN)) as names:
        for identity, path, record in _images(ledger):
            names.give(identity, posixpath.relpath(path, root), record.get("frame"))
        write_lines(claim, GIVEN, names.lines())
        texts = ((names.of(identity), _text(record)) for identity, _, record in _images(ledger))
        listed = CLASSES, "".join(f"{' '.join(name.splitlines())}\n" for name in classes)
        if differing := sum(map_ahead(write, itertools.chain([listed], texts), WRITING_THREADS)):
            logger.warning("%d files in %s hold other labels, and were left so.", differing, claim.folder / LABELS)


def _images(ledger: Ledger) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's identity, whole path and record. One in a dataset lies below the dataset's folder."""
    for key, line in ledger.keyed_lines():
        if "error" not in (record := json.loads(line)):
            place = json.loads(key)
            path = place if isinstance(place, str) else f"{place[0]}/{posixpath.basename(record['image'])}"
            yield f"{key} {record.get('frame')}", _whole(path), record


def _whole(path: str) -> str:
    return os.path.abspath("/" + path.partition("://")[2] if is_remote(path) else os.path.expanduser(path))


def _text(record: dict[str, Any]) -> str:
    boxes = np.reshape(record["boxes"], (-1, 4)) / ([record["width"], record["height"]] * 2)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return yolo_lines(boxes[has_area], np.array(record["labels"], int)[has_area])


class _Names:
    """In a temporary database. They are compared as a disk without case would."""

    def __init__(self, given: epath.Path) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE names (identity PRIMARY KEY, folded UNIQUE, line)")
        self._take("", CLASSES)
        with contextlib.suppress(FileNotFoundError), given.open("rb") as file:
            for line in file:
                self._take(*json.loads(line))

    def give(self, identity: str, path: str, frame: int | None) -> None:
        """Of a.jpg and a.png, the second gets a.png.txt."""
        ending = "" if frame is None else f"_{frame:06d}"
        if not self.of(identity) and not self._take(identity, wanted := f"{posixpath.splitext(path)[0]}{ending}.txt"):
            others = (f"{path}{ending}{f'-{count}' * (count > 1)}.txt" for count in itertools.count(1))
            name = next(name for name in others if self._take(identity, name))
            logger.warning("%s is taken, so the labels of %s are in %s.", wanted, path, name)

    def of(self, identity: str) -> str:
        found = self._database.execute("SELECT line FROM names WHERE identity = ?", (identity,)).fetchone()
        return json.loads(found[0])[1] if found else ""

    def lines(self) -> Iterator[str]:
        return (line for (line,) in self._database.execute("SELECT line FROM names"))

    def close(self) -> None:
        self._database.close()

    def _take(self, identity: str, name: str) -> bool:
        row = identity, json.dumps(name.lower()), json.dumps([identity, name])
        return bool(self._database.execute("INSERT OR IGNORE INTO names VALUES (?, ?, ?)", row).rowcount)
