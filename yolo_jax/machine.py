"""What the machine offers this process."""

import contextlib
import os
import pathlib
from collections.abc import Iterator


def usable_cores() -> int:
    """A container or a scheduler may allow fewer cores than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
    """Returns the bytes that are free for use, or the limit of this container or Slurm job if that is lower."""
    import psutil

    return min([psutil.virtual_memory().available, *_memory_limits()])


def _memory_limits(
    membership: pathlib.Path = pathlib.Path("/proc/self/cgroup"), root: pathlib.Path = pathlib.Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yields the limits of this process's control group and of those above it, in either version of Linux's files."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            group, name = pathlib.Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # "max" means that there is none.
                    yield int((root / controllers / folder / name).read_text())


def local_cache() -> pathlib.Path:
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "yolo_jax"


def cache_folder() -> str:
    """For what can be made again: compilations and label indexes. It may be in a bucket, to outlive the machine."""
    return os.path.expanduser(os.environ.get("YOLO_JAX_CACHE") or local_cache())
