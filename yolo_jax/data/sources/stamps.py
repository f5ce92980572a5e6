"""Which files and folders some work looked at, so that its result can be kept until one of them changes."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

from etils import epath

from yolo_jax.storage import is_remote
from yolo_jax.storage.stamps import UNSURE as UNSURE
from yolo_jax.storage.stamps import stamp_of_status

ABSENT = "absent"
Stamps = dict[str, str]

_seen: contextvars.ContextVar[Stamps | None] = contextvars.ContextVar("seen", default=None)


def stamp(path: str) -> str:
    """Gives a text that changes with a local file or folder."""
    if is_remote(path):
        return UNSURE
    try:
        return stamp_of_status(os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT
    except (OSError, ValueError):
        return UNSURE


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
