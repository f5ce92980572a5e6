"""Which images a job has, and the line of each that is done. It is a temporary database, so memory stays flat."""

import dataclasses
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator

from yolo_jax.bulk.parts import Entry
from yolo_jax.inference.addresses import Address
from yolo_jax.storage import is_remote


class Ledger:
    def __init__(self, images: Iterable[Address]) -> None:
        """An image that is named twice counts once."""
        self._database = sqlite3.connect("")
        self._database.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE images (position INTEGER PRIMARY KEY, key TEXT UNIQUE, stamp TEXT, address TEXT);"
            "CREATE TABLE lines (position, frame, is_last, failed, line, PRIMARY KEY (position, frame));"
        )
        rows = ((key_of(each), each.stamp, json.dumps(dataclasses.astuple(each))) for each in images)
        self._database.executemany("INSERT OR IGNORE INTO images (key, stamp, address) VALUES (?, ?, ?)", rows)

    def enter(self, entry: Entry, *, current: bool = True) -> bool:
        """Whether the job has that image at all. The line is taken if it is of the image as it is now."""
        found = self._database.execute("SELECT position, stamp FROM images WHERE key = ?", (entry.key,)).fetchone()
        if found and current and found[1] == entry.stamp:
            row = found[0], entry.frame, entry.is_last, entry.failed, entry.line
            self._database.execute("INSERT OR REPLACE INTO lines VALUES (?, ?, ?, ?, ?)", row)
        return found is not None

    def drop_unfinished(self) -> None:
        """The lines of each video that lacks its last, or any before that."""
        unfinished = "SELECT position FROM lines GROUP BY 1 HAVING NOT MAX(is_last) OR COUNT(*) <= MAX(frame)"
        self._database.execute(f"DELETE FROM lines WHERE position IN ({unfinished})")

    def left(self) -> Iterator[str]:
        """The address, as JSON, of each image or video that has no line."""
        query = "SELECT address FROM images WHERE position NOT IN (SELECT position FROM lines) ORDER BY position"
        return (address for (address,) in self._database.execute(query))

    def keyed_lines(self) -> Iterator[tuple[str, str]]:
        return self._database.execute(
            "SELECT key, line FROM lines JOIN images USING (position) ORDER BY position, frame"
        )

    def count_images(self) -> int:
        return self._count("images")

    def count_existing(self) -> int:
        return self._count("images WHERE stamp IS NOT NULL")

    def count_done(self) -> int:
        return self._count("lines WHERE is_last")

    def count_failures(self) -> int:
        return self._count("lines WHERE failed")

    def close(self) -> None:
        self._database.close()

    def _count(self, rows: str) -> int:
        return self._database.execute(f"SELECT COUNT(*) FROM {rows}").fetchone()[0]


def whole_path(address: Address) -> str:
    return address.path if is_remote(address.path) else os.path.abspath(address.path)


def key_of(address: Address) -> str:
    """The same however the path was typed. It is ASCII, as a file's name may not be UTF-8."""
    path = whole_path(address)
    return json.dumps(path if address.split is None else [path, address.split, address.record])
