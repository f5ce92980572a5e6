"""Training and bulk prediction, each killed 20 times, beside unbroken jobs; and SIGTERM to one of two hosts."""

import argparse
import json
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from harness import ROOT, scratch_folder
from trials import BCCD

sys.path.insert(0, str(ROOT / "tests"))
from jobs import Job, is_saving, last_state, log_of, on_hosts, saved_steps
from samples import SMALL_CFG, write_darknet

KILLS = 20


def small_run(epochs: int) -> list[object]:
    """A cfg of eight convs, with dropout, CBN and a loss that keeps state. An epoch is 13 updates."""
    Path("small.cfg").write_text(SMALL_CFG)
    flags = "--cfg small.cfg --batch-size 8 --accumulate 2 --norm.kind cbn --loss.box wise-iou --validate-every 5"
    return ["train", "--data", BCCD, "--epochs", epochs, "--save-every", 5, *flags.split()]


def kill_soon_after(job: Job, condition: Callable[[], object], longest: float) -> None:
    assert job.wait_until(condition), job.output
    moment = time.monotonic() + random.uniform(0, longest)
    job.kill_when(lambda: time.monotonic() > moment)


def training() -> None:
    command, broken, whole, during_a_save = small_run(epochs=50), Path("broken"), Path("whole"), 0
    Job(*command, "--out", whole).ends()
    for kill in range(KILLS):
        job = Job(*command, "--out", broken)
        if kill % 4 == 0:  # while it starts, or resumes
            kill_soon_after(job, lambda job=job: "Training" in job.output, 0.5)
        else:
            assert job.wait_until(lambda job=job: "images/s" in job.output), job.output
            kill_soon_after(job, *((lambda: is_saving(broken), 0.02) if kill % 4 == 1 else (lambda: True, 0.7)))
        during_a_save += is_saving(broken)
    reached = saved_steps(broken)[-1]
    Job(*command, "--out", broken).ends()
    same = {
        "state": jax.tree.all(jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), *map(last_state, (broken, whole)))),
        "log": log_of(broken) == log_of(whole),
        "best model": (broken / "best.npz").read_bytes() == (whole / "best.npz").read_bytes(),
    }
    print(f"Training: {KILLS} kills, up to update {reached} of 650, {during_a_save} in a save. The same: {same}")


def prediction() -> None:
    weights, count = write_darknet(Path.cwd()), 40_000
    Path("photos").mkdir()
    for index, photo in enumerate(np.resize(sorted((BCCD / "JPEGImages").iterdir()), count)):
        os.symlink(photo, f"photos/{index}.jpg")
    command = ["predict", "--weights", weights, "--max-boxes", 5, "photos", "--out"]
    Job(*command, "whole").ends()
    for kill in range(KILLS):
        job, before = Job(*command, "broken"), set(Path("broken/.progress").glob("*"))
        awaited = "*.left" if kill % 4 == 0 else "*.gz"
        kill_soon_after(job, lambda x=awaited, before=before: set(Path("broken/.progress").glob(x)) - before, 1.2)
    resumed = Job(*command, "broken").ends().splitlines()[0]
    broken, whole = (Path(name, "detections.jsonl").read_text() for name in ("broken", "whole"))
    images = len({json.loads(line)["image"] for line in broken.splitlines()})
    print(f"Predicting: {KILLS} kills; {resumed} {images} different images. The same: {broken == whole}")


def sigterm() -> None:
    """YOLOv5n, at 320 px."""
    command, out = ["train", "--data", BCCD, "--image-size", 320, "--epochs", 3, "--out", "run"], Path("run")
    first, second = on_hosts(*command)
    assert first.wait_until(lambda: log_of(out)), first.output
    time.sleep(2)
    began = time.monotonic()
    second.process.send_signal(signal.SIGTERM)
    first.ends(143), second.ends(143)
    print(f"SIGTERM: both had ended after {time.monotonic() - began:.1f} s, at update {saved_steps(out)[-1]} of 39")
    Job(*command, devices=2).ends()
    print(f"Resumed on one host, with lines at {[line['step'] for line in log_of(out)]}")


def main() -> None:
    cases = {case.__name__: case for case in (training, prediction, sigterm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    random.seed(0)
    for name in parser.parse_args().cases:
        with scratch_folder():
            cases[name]()


if __name__ == "__main__":
    main()
