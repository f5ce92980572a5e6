"""Time yolo_jax beside the `yolov5` package: files to detections, and a training epoch. Runs are interleaved."""

import argparse
import collections
import itertools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import (
    ROOT,
    SHARED,
    WEIGHTS,
    YOLO_JAX,
    Command,
    describe_machine,
    run,
    scratch_folder,
    spread,
    write_yolo_folder,
)
from peer import add_peer_flag, peer_training, prepare_peer

from yolo_jax.data.sources import open_dataset

IMAGES = SHARED / "data/coco_val150/val2017"
EPOCHS = 5

Figures = dict[str, dict[str, list[float]]]  # by work, then by program


def time_predicting(python: Path, rounds: int, figures: Figures) -> None:
    commands = {
        "ours": [*YOLO_JAX, "predict", "--weights", WEIGHTS, IMAGES, "--out", "ours"],
        "peer": [
            python,
            "-m",
            "yolov5.detect",
            "--weights",
            WEIGHTS,
            "--source",
            IMAGES,
            "--nosave",
            "--save-txt",
            "--save-conf",
            "--project",
            "peer",
        ],
    }
    interpreters = {"ours": YOLO_JAX[0], "peer": python}
    for turn, program in itertools.product(range(rounds + 1), commands):
        start = "later starts" if turn else "first start"
        figures[f"150 files to detections, whole command, {start}, s"][program].append(run(commands[program])[0])
    for turn, program in itertools.product(range(rounds), commands):
        output = run([interpreters[program], ROOT / "benchmarks/warm_predict.py", program, WEIGHTS, IMAGES, 640])[1]
        result = json.loads(output.splitlines()[-1])
        figures["Files to detections, from Python, warm, ms an image"][program].append(result["milliseconds"])
        if turn == 0:
            print(f"{program}: {result['library']}; finds {result['boxes']} boxes")


def time_training(python: Path, rounds: int, scratch: Path, figures: Figures) -> None:
    training, validation = open_dataset(str(SHARED / "data/bccd")).for_training()
    data = write_yolo_folder({"train": training, "val": validation}, scratch / "bccd")
    for turn in range(rounds):
        ours, peer = scratch / f"ours{turn}", scratch / f"peer{turn}"
        flags = ["--data", data, "--weights", WEIGHTS, "--epochs", EPOCHS, "--image-size", 320, "--out", ours]
        epochs = figures["A training epoch with its validation and checkpoint, s"]
        epochs["ours"] += epoch_times([*YOLO_JAX, "train", *flags], ours / "metrics.jsonl")
        epochs["peer"] += epoch_times(peer_training(python, data, WEIGHTS, EPOCHS, peer), peer / "results.csv")


def epoch_times(command: Command, log: Path) -> list[float]:
    """The gaps between the moments when the log grows, as it does once an epoch. The first epoch is left out."""
    moments: dict[int, float] = {}
    with ThreadPoolExecutor(1) as executor:
        running = executor.submit(run, command)
        while not running.done():
            if log.exists() and (size := log.stat().st_size):
                moments.setdefault(size, time.perf_counter())
            time.sleep(0.02)
        running.result()
    assert len(moments) == EPOCHS, moments
    return [later - earlier for earlier, later in itertools.pairwise(moments.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_flag(parser)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    figures: Figures = collections.defaultdict(lambda: {"ours": [], "peer": []})
    with scratch_folder() as scratch:
        python = prepare_peer(arguments.peer, scratch)
        time_predicting(python, arguments.rounds, figures)
        time_training(python, arguments.rounds, scratch, figures)

    print(f"\n{describe_machine()}; median (least–most)\n\n| Work | yolo_jax | yolov5 | Speed-up |\n|---|---|---|---|")
    for work, times in figures.items():
        ratio = statistics.median(times["peer"]) / statistics.median(times["ours"])
        print(f"| {work} | {spread(times['ours'])} | {spread(times['peer'])} | {ratio:.2f}× |")


if __name__ == "__main__":
    main()
