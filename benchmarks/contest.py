"""Programs take turns at one piece of work, as the machine's speed drifts."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from harness import ROOT, Command, isolated

WORKERS = ROOT / "benchmarks/workers"
SETTLE = 0.3  # seconds, for the last program's threads to stop spinning


class Program(NamedTuple):
    python: Path | str
    worker: str

    def doing(self, work: str, **keywords: Any) -> Command:
        return [self.python, WORKERS / self.worker, work, json.dumps(keywords, default=str)]

    def answer(self, work: str, **keywords: Any) -> Any:
        return take_turns({"": self.doing(work, **keywords)}, 1, warm_up=False)[""][0]["result"]


OURS = Program(sys.executable, "in_yolo_jax.py")


def take_turns(workers: Mapping[str, Command], rounds: int, *, warm_up: bool = True) -> dict[str, list[dict]]:
    """Each one's answers: `milliseconds` and `cpu` an item, and a `result`."""
    with contextlib.ExitStack() as cleanup:
        errors, processes = cleanup.enter_context(tempfile.TemporaryFile("w+")), {}

        def ask(name: str) -> dict:
            if name not in processes:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
                processes[name] = cleanup.enter_context(subprocess.Popen(isolated(workers[name]), text=True, **pipes))
            time.sleep(SETTLE)
            print(file=processes[name].stdin, flush=True)
            for line in processes[name].stdout:
                if line.startswith("answer:"):
                    return json.loads(line.removeprefix("answer:"))
            errors.seek(0)
            sys.exit(f"{workers[name]} failed:\n{errors.read()[-3000:]}")

        turns = [{name: ask(name) for name in workers} for _ in range(warm_up + rounds)][warm_up:]
    return {name: [turn[name] for turn in turns] for name in workers}


class Watched(NamedTuple):
    seconds: float
    mebibytes: float  # the peak resident size of its largest process
    moments: list[float]  # seconds from the start at which its log grew


def watch(command: Command, log: Path | None = None) -> Watched:
    moments: dict[int, float] = {}
    with tempfile.TemporaryFile("w+") as output:
        began, process = time.perf_counter(), subprocess.Popen(isolated(command), stdout=output, stderr=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG if log else 0))[0]:
            if log.exists() and (lines := log.read_text().count("\n")):
                moments.setdefault(lines, time.perf_counter() - began)
            time.sleep(0.05)
        seconds, process.returncode = time.perf_counter() - began, ended[1]
        if process.returncode:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read()[-3000:]}")
    return Watched(seconds, ended[2].ru_maxrss / 1024, list(moments.values()))
