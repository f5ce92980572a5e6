"""Turns the failures that a user can mend into messages."""

import errno
import re

from yolo_jax.cli.cluster import is_lost_host
from yolo_jax.errors import BucketError, UserError

# XLA, OpenCV and C++ report a failed allocation only in the words of their errors.
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|Out of memory|Insufficient memory|std::bad_alloc")


def describe_failure(error: Exception) -> str | None:
    """Returns None for a fault of our own, which deserves its traceback."""
    from yolo_jax.storage.buckets import is_clients_error

    if is_clients_error(error):
        return str(BucketError(f"A bucket failed: {error}"))
    if isinstance(error, UserError | BucketError):
        return str(error)
    if _is_out_of_memory(error):
        detail = str(error).partition("\n")[0][:200].rstrip(". ") or "an allocation failed"
        return (
            f"There is not enough memory ({detail}). Lower --batch-size, --image-size or --max-boxes, or choose a "
            "smaller model. In training, a higher --accumulate makes up for a lower --batch-size."
        )
    if isinstance(error, OSError):
        return str(error)
    if is_lost_host(error):
        return "Another host has stopped; its own output may say why. The same command goes on from the last save."
    return None


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None
