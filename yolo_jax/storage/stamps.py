"""A stamp tells, without reading a file, that it is still the same file with the same content."""

import contextlib
import os
import stat
import time

from yolo_jax.storage.buckets import generation, is_remote

UNSURE = "unsure"  # this stamp never counts as unchanged


def file_stamp(path: str) -> str | None:
    """Returns None unless the path leads to a file. In a bucket it takes one request."""
    if is_remote(path):
        return None if path.endswith("/") or path.count("/") < 3 or not (number := generation(path)) else str(number)
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        return None if stat.S_ISDIR(status.st_mode) else stamp_of_status(status)
    return None


def stamp_of_status(status: os.stat_result) -> str:
    """A copy can keep the size and the modification time, but no edit or swap keeps the change time and the inode.

    A file that has just changed may change again within the same tick of the clock, so its stamp is unsure.
    """
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2
    if abs((now := time.time()) - status.st_ctime) < tick or abs(now - status.st_mtime) < tick:
        return UNSURE
    return f"{status.st_size:x} {status.st_mtime_ns:x} {status.st_ctime_ns:x} {status.st_ino:x}"
