"""What the machine offers this process."""

import os
import pathlib


def usable_cores() -> int:
    """A container or a scheduler may allow fewer cores than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cache_folder() -> pathlib.Path:
    """For what can be made again: compilations, label indexes and the demo's data."""
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "yolo_jax"
