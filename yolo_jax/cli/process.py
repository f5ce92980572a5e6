"""Settings of the whole process. The command makes them; the library never does."""

import contextlib
import ctypes
import logging
import os
import platform
from collections.abc import Iterator

from yolo_jax.machine import cache_folder, usable_cores

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


@contextlib.contextmanager
def log_to_terminal() -> Iterator[None]:
    from tqdm.contrib.logging import logging_redirect_tqdm

    logger = logging.getLogger("yolo_jax")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    with logging_redirect_tqdm([logger]):
        yield
    logger.propagate = True


def cache_compilations() -> None:
    """A second start then compiles nothing. JAX_ENABLE_COMPILATION_CACHE=false turns this off."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


def use_a_device_per_core() -> None:
    """Unless the user has chosen the number of CPU devices."""
    import jax

    if jax.config.jax_num_cpu_devices < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        jax.config.update("jax_num_cpu_devices", usable_cores())


def keep_freed_memory() -> None:
    """XLA frees a CPU step's workspace after every call, and glibc would have the kernel clear it anew each time."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1), (M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
