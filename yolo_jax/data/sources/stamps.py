"""Which files and folders some work looked at, so that its result can be kept until one of them changes."""

import contextlib
import contextvars
import os
import time
from collections.abc import Iterator

from etils import epath

from yolo_jax.storage import is_remote

ABSENT, UNSURE = "absent", "unsure"  # the second never counts as unchanged
Stamps = dict[str, str]

_seen: contextvars.ContextVar[Stamps | None] = contextvars.ContextVar("seen", default=None)


def stamp(path: str) -> str:
    """No edit keeps the change time. But a file that has just changed may change again within the same tick."""
    if is_remote(path):
        return UNSURE
    try:
        stat = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT
    except (OSError, ValueError):
        return UNSURE
    tick = 0.02 if stat.st_ctime_ns % 10**9 else 2
    if abs((now := time.time()) - stat.st_ctime) < tick or abs(now - stat.st_mtime) < tick:
        return UNSURE
    return f"{stat.st_size:x} {stat.st_mtime_ns:x} {stat.st_ctime_ns:x} {stat.st_ino:x}"


def note(path: epath.PathLike) -> None:
    """Call it before looking, so that a change in between is seen as one."""
    if (seen := _seen.get()) is not None and (key := os.fspath(path)) not in seen:
        seen[key] = stamp(key)


@contextlib.contextmanager
def noting(seen: Stamps) -> Iterator[None]:
    token = _seen.set(seen)
    try:
        yield
    finally:
        _seen.reset(token)
