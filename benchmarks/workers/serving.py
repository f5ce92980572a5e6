"""A worker sets one piece of work up, and then does it once for each line that it reads. It runs in any environment.

WORKER.py WORK JSON_KEYWORDS
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Work = Callable[[], tuple[int, Any]]  # gives the number of items done, and a result to compare


def photos(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).iterdir()))


def serve(*works: Callable[..., Work]) -> None:
    work = {each.__name__: each for each in works}[sys.argv[1]](**json.loads(sys.argv[2]))
    for _ in sys.stdin:
        began, used = time.perf_counter(), time.process_time()
        items, result = work()
        milliseconds, cpu = 1000 * (time.perf_counter() - began), 1000 * (time.process_time() - used)
        answer = {"milliseconds": milliseconds / items, "cpu": cpu / items, "result": result}
        print("\nanswer:", json.dumps(answer, default=lambda array: array.tolist()), flush=True)  # peers print too
    os._exit(0)
