"""Which images a job has, and the line of each that is done. It is a temporary database, so memory stays flat."""

import contextlib
import dataclasses
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator

from yolo_jax.errors import UserError
from yolo_jax.inference.addresses import Address
from yolo_jax.storage import is_remote


class Ledger:
    def __init__(self, images: Iterable[Address]) -> None:
        """An image that is named twice counts once."""
        self._database = sqlite3.connect("")
        self._database.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE images (position INTEGER PRIMARY KEY, key TEXT UNIQUE, stamp TEXT, address TEXT);"
            "CREATE TABLE lines (position INTEGER PRIMARY KEY, failed INTEGER, line TEXT);"
        )
        rows = ((key_of(each), each.stamp, json.dumps(dataclasses.astuple(each))) for each in images)
        self._database.executemany("INSERT OR IGNORE INTO images (key, stamp, address) VALUES (?, ?, ?)", rows)

    def enter(self, key: str, stamp: str | None, line: str, *, failed: bool, current: bool = True) -> bool:
        """Whether the job has that image at all. The line is taken if it is of the image as it is now."""
        found = self._database.execute("SELECT position, stamp FROM images WHERE key = ?", (key,)).fetchone()
        if found and current and found[1] == stamp:
            self._database.execute("INSERT OR REPLACE INTO lines VALUES (?, ?, ?)", (found[0], failed, line))
        return found is not None

    def left(self) -> Iterator[tuple[int, str]]:
        """The position, from 1, and the address, as JSON, of each image that has no line."""
        return self._database.execute(
            "SELECT position, address FROM images LEFT JOIN lines USING (position) WHERE line IS NULL ORDER BY 1"
        )

    def lines(self) -> Iterator[str]:
        return (line for (line,) in self._database.execute("SELECT line FROM lines ORDER BY position"))

    def count_images(self) -> int:
        return self._count("images")

    def count_existing(self) -> int:
        return self._count("images WHERE stamp IS NOT NULL")

    def count_lines(self) -> int:
        return self._count("lines")

    def count_failures(self) -> int:
        return self._count("lines WHERE failed")

    def close(self) -> None:
        self._database.close()

    def _count(self, rows: str) -> int:
        return self._database.execute(f"SELECT COUNT(*) FROM {rows}").fetchone()[0]


@contextlib.contextmanager
def needing_temporary_space(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise UserError(
            f"A temporary file can't be written: {error}. Set TMPDIR to a folder with more room."
        ) from error


def whole_path(address: Address) -> str:
    return address.path if is_remote(address.path) else os.path.abspath(address.path)


def key_of(address: Address) -> str:
    """The same however the path was typed. It is ASCII, as a file's name may not be UTF-8."""
    path = whole_path(address)
    return json.dumps(path if address.split is None else [path, address.split, address.record])
