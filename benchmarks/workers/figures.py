"""How a case of accelerator.py measures a rate and hands in its figures. This module runs in any environment.

WORKER.py CASE JSON_KEYWORDS
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

# Programs are compared where they report the same work.
EPOCH = "An epoch with validation and checkpoint, images/s"
FIRST_EPOCH = "From the start to the end of the first epoch, s"
STEP = "The step alone, images/s"
LOADER = "The loader alone, images/s"
PREDICTION = "Files to detections from Python, images/s"

UNTIMED_EPOCHS = 2  # The first one compiles, and the second finds the loader's buffer full.


def report(work: str, *values: float, note: str = "", passed: bool = True, **details: Any) -> None:
    """Hands in one figure at once, so that it survives whatever happens to this process next."""
    figure = {"work": work, "values": list(map(float, values)), "note": note, "passed": bool(passed), **details}
    with open(os.environ["CASE_FIGURES"], "a") as file:
        print(json.dumps(figure), file=file)


def seconds_since_start() -> float:
    """Counts from before the process began, so it includes the imports."""
    return time.time() - float(os.environ["CASE_STARTED"])


def steady_rate(counts: Iterator[int], seconds: float) -> float:
    """Returns the items done in a second. A first period is not timed, as it compiles and empties buffers."""

    def period() -> float:
        began, items = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            items += next(counts)
        return items / elapsed

    next(counts)
    period()
    return period()


def finish() -> NoReturn:
    """Exits without waiting for threads or workers. The benchmark ends the whole process group."""
    sys.stdout.flush()
    os._exit(0)


def run_case(*cases: Callable[..., None]) -> NoReturn:
    {case.__name__: case for case in cases}[sys.argv[1]](**json.loads(sys.argv[2]))
    finish()
