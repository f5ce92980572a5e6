"""What a job has finished, in small files that are written once: a bucket has no append."""

import contextlib
import gzip
import json
import pathlib
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from etils import epath

from yolo_jax import hosts
from yolo_jax.errors import UserError
from yolo_jax.storage import Claim, is_remote, names_in, read_content
from yolo_jax.threads import Writer, map_ahead

PROGRESS, SUFFIX = ".progress", ".json.gz"
LONGEST_WAIT, MOST_BYTES = 20, 4 * 2**20  # of a part


class Entry(NamedTuple):
    key: str
    stamp: str | None
    drawn: bool
    failed: bool
    line: str
    frame: int = 0
    is_last: bool = True  # of its image or video


class PartWriter:
    """A part holds a tenth of the time that the job has run, from 1 to 20 seconds."""

    def __init__(self, claim: Claim, mark: str) -> None:
        self._claim, self._writer, self._prefix = claim, Writer(), f"{PROGRESS}/{mark}.{claim.token}-{hosts.index()}"
        self._entries: list[Entry] = []
        self._began = self._written = time.monotonic()
        self._parts = self._bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()
        self._writer.wait()

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)
        self._bytes += len(entry.key) + len(entry.line)
        now = time.monotonic()
        if self._bytes > MOST_BYTES or now - self._written > min(max((now - self._began) / 10, 1), LONGEST_WAIT):
            self._flush()

    def _flush(self) -> None:
        if self._entries:
            self._writer.wait()
            name, entries = f"{self._prefix}-{self._parts}{SUFFIX}", self._entries
            self._writer.submit(name, lambda: self._claim.write(name, gzip.compress(json.dumps(entries).encode(), 1)))
            self._entries, self._bytes, self._parts, self._written = [], 0, self._parts + 1, time.monotonic()


def part_names(folder: epath.Path, start: str) -> list[str]:
    return sorted(name for name in names_in(folder / PROGRESS) if name.startswith(start) and name.endswith(SUFFIX))


def read_parts(folder: epath.Path, names: Iterable[str]) -> Iterator[Entry]:
    """A damaged one gives nothing, so its images are done again."""
    paths = (folder / PROGRESS / name for name in names)
    for content in map_ahead(read_content, paths, 16 if is_remote(folder) else 1):
        try:
            entries = json.loads(gzip.decompress(content))
        except (OSError, EOFError, ValueError, zlib.error):
            continue
        yield from map(Entry._make, entries)


def write_lines(claim: Claim, name: str, lines: Iterable[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with needing_temporary_space(OSError), open(draft := pathlib.Path(folder, "lines"), "w") as file:
            file.writelines(f"{line}\n" for line in lines)
        claim.write(name, draft)


@contextlib.contextmanager
def needing_temporary_space(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise UserError(
            f"A temporary file can't be written: {error}. Set TMPDIR to a folder with more room."
        ) from error
