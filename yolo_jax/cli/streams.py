"""The command's standard output and error: logs, encodings and closed pipes."""

import contextlib
import io
import logging
import os
import select
import sys
from collections.abc import Iterator

from tqdm import tqdm

from yolo_jax.text import printable


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A message that is one value alone stays that value, so that a `Lines` keeps its line breaks.
        is_one_value = record.msg == "%s" and isinstance(record.args, tuple)
        tqdm.write(printable(str(record.args[0]) if is_one_value else record.getMessage()), sys.stderr)  # type: ignore[index]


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


def escape_unencodable_output() -> None:
    """A character that the terminal's encoding lacks is shown as an escape, as Python does for standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def silence_closed_pipes() -> bool:
    """Sends to /dev/null each standard stream whose reader has gone, as `head` does. Returns whether there was one."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, select.POLLOUT)
    closed = [descriptor for descriptor, state in streams.poll(0) if state & (select.POLLERR | select.POLLHUP)]
    with open(os.devnull, "wb") as nowhere:
        for descriptor in closed:
            os.dup2(nowhere.fileno(), descriptor)
    return bool(closed)
