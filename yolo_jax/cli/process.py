"""Settings of the whole process. The command makes them; the library never does."""

import atexit
import contextlib
import gc
import logging
import os
import platform
import sys
from collections.abc import Iterator

from tqdm import tqdm

from yolo_jax.machine import cache_folder, usable_cores

HUGE_PAGES = "glibc.malloc.hugetlb"


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)


@contextlib.contextmanager
def log_to_terminal() -> Iterator[None]:
    logger, handler = logging.getLogger("yolo_jax"), _AboveProgressBars()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False  # TFDS and Orbax give the root logger a handler of their own
    import absl.logging  # noqa: F401  # it must make its logger itself

    for name in ("gcsfs", "absl", "asyncio", "concurrent.futures"):  # these log tracebacks of errors that reach us
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def ignore_late_callbacks() -> None:
    """When one write of a checkpoint fails, each of the others reports that Orbax has stopped listening."""

    def report(ignored: "sys.UnraisableHookArgs") -> None:
        if str(ignored.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(ignored)

    sys.unraisablehook = report


def collect_garbage_rarely() -> None:
    """Importing and tracing make millions of objects that live on, and the exit would go through them again."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def cache_compilations() -> None:
    """A second start then compiles nothing. JAX_ENABLE_COMPILATION_CACHE=false turns this off."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", os.path.join(cache_folder(), "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


def use_a_device_per_core() -> None:
    """Unless the user has chosen the number of CPU devices."""
    import jax

    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        jax.config.update("jax_num_cpu_devices", usable_cores())


def restart_with_huge_pages() -> None:
    """XLA maps a CPU step's workspace anew at every call. In 4 KiB pages, that takes a third of a training step.

    glibc reads this setting only as a process starts. A user's own value for it is left alone.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and HUGE_PAGES not in tunables:
        tunables = f"{tunables}:{HUGE_PAGES}=1".lstrip(":")
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": tunables})
