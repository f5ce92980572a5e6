"""What the machine offers this process."""

import os
import pathlib


def usable_cores() -> int:
    """A container or a scheduler may allow fewer cores than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_cache() -> pathlib.Path:
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "yolo_jax"


def cache_folder() -> str:
    """For what can be made again: compilations and label indexes. It may be in a bucket, to outlive the machine."""
    return os.path.expanduser(os.environ.get("YOLO_JAX_CACHE") or local_cache())
