"""yolo_jax beside its peers, on whatever device JAX finds. Writes the table of docs/performance.md."""

import argparse
import csv
import itertools
import json
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from contest import OURS, WORKERS, take_turns, watch
from harness import (
    SHARED,
    WEIGHTS,
    YOLO_JAX,
    describe_machine,
    read_log,
    run,
    scratch_folder,
    spread,
    write_yolo_folder,
)
from peer import add_peers_flag, opencv_peer, peer_training, yolov5_peer
from trials import BCCD

from yolo_jax.data.sources import open_dataset

COCO = SHARED / "data/coco_val150"
PHOTOS = COCO / "val2017"


class Row(NamedTuple):
    work: str
    target: float | None  # for the ratio to the peer as shipped
    figures: Mapping[str, Sequence[float]]  # of "ours", the "peer", and the "tuned" peer
    note: str = ""

    def __str__(self) -> str:
        medians = {name: statistics.median(values) for name, values in self.figures.items()}
        ratios = {name: median / medians["ours"] for name, median in medians.items()}
        cells = [self.work, spread(self.figures["ours"]), "", "", ""]
        if "peer" in ratios:
            missed = ", **missed**" * (ratios["peer"] < (self.target or 0))
            cells[2:] = spread(self.figures["peer"]), f"**{ratios['peer']:.2f}×**", ""
            cells[4] = f"{self.target:g}×{missed}" if self.target else ""
        tuned = f"{spread(self.figures['tuned'])}: {ratios['tuned']:.2f}×" if "tuned" in ratios else ""
        return f"| {' | '.join([*cells, tuned, self.note])} |"


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.weights, self.rounds, self.arguments = arguments.weights, arguments.rounds, arguments
        self.yolov5, self.opencv = yolov5_peer(arguments.peers, scratch), opencv_peer(arguments.peers)
        products = take_turns({"": OURS.doing("hardware")}, 5)[""]
        self.device = products[0]["result"]
        self.peak = self.device["count"] * 1000 / min(each["milliseconds"] for each in products)  # GFLOP/s
        self.split = open_dataset(str(COCO)).for_evaluation()
        self.coco = write_yolo_folder({"train": self.split, "val": self.split}, scratch / "coco")

    def describe(self) -> str:
        device, on_cpu = self.device, self.device["platform"] == "cpu"
        versions = ", ".join([device["versions"], self.yolov5.answer("versions"), self.opencv.answer("versions")])
        return (
            f"{describe_machine()}{'' if on_cpu else ' and {count} × {kind}'.format(**device)}; "
            f"a large matrix product runs at {self.peak:,.0f} GFLOP/s. {versions}. {self.weights.name}.\n\n"
            "| Work | yolo_jax | Peer | Ratio | Target | Tuned peer | Check |\n|---|---|---|---|---|---|---|"
        )

    def commands(self) -> Iterator[Row]:
        half = ["--half"] * (self.device["platform"] == "gpu")

        def pair(source: Path, turn: int) -> dict:
            detect = ["-m", "yolov5.detect", "--weights", self.weights, "--source", source, *half]
            return {
                "ours": watch([*YOLO_JAX, "predict", "--weights", self.weights, source, "--out", f"found{turn}"]),
                "peer": watch([self.yolov5.python, *detect, "--nosave", "--save-txt", "--save-conf"]),
            }

        first, *later = (pair(PHOTOS, turn) for turn in range(1 + self.rounds))
        yield Row("150 files to detections, command, s", 2, _column(later, "seconds"))
        yield Row("… at the first start, which compiles", None, _column([first], "seconds"))
        yield Row("… peak memory, MiB", 1, _column([first, *later], "mebibytes"))
        single = [pair(min(PHOTOS.iterdir()), -turn) for turn in range(1, 1 + self.rounds)]
        yield Row("Start to first detection, s", 1, _column(single, "seconds"))
        yield Row(
            "`--help`, s; the target is 0.3", None, {"ours": [watch([*YOLO_JAX, "-h"]).seconds for _ in range(9)]}
        )

    def python(self) -> Iterator[Row]:
        given = {"weights": self.weights, "folder": PHOTOS}
        workers = {
            "ours": OURS.doing("predict", **given),
            "single": OURS.doing("predict", **given, one_at_a_time=True, batch_size=1),
            "peer": self.yolov5.doing("predict", **given),
            "tuned": self.yolov5.doing("predict", **given, tuned=True),
            "onnx": self.yolov5.doing("predict", **given, onnx=True),
        }
        turns = take_turns(workers, self.rounds)
        times, flops = _times(turns), OURS.answer("arithmetic", **given)
        peers = {name: times[name] for name in ("peer", "tuned")}
        note = f"{_boxes(turns, 'ours', 'peer')}; {self._share(flops, times['ours'])}"
        yield Row("Files to detections, Python, ms an image", 2, {"ours": times["ours"], **peers}, note)
        beside_onnx = {"ours": times["ours"], "peer": times["onnx"]}
        yield Row("… beside ONNX Runtime", self._on_cpu(1), beside_onnx, _boxes(turns, "ours", "onnx"))
        yield Row("… one image at a time", 1.3, {"ours": times["single"], **peers}, self._share(flops, times["single"]))

    def evaluation(self) -> Iterator[Row]:
        given = {"weights": self.weights, "data": self.coco}
        workers = {"ours": OURS.doing("score", **given)} | self._peers("score", **given, images=len(self.split))
        turns = take_turns(workers, self.rounds)
        yield Row("`eval`, ms an image", 2, _times(turns), "AP {:.3f} and {:.3f}".format(*_results(turns)))

    def training(self) -> Iterator[Row]:
        splits = dict(zip(("train", "val"), open_dataset(str(BCCD)).for_training(), strict=True))
        data, epochs = write_yolo_folder(splits, Path("bccd").absolute()), self.arguments.epochs
        size, batch = self.arguments.training_size, self.arguments.batch_size
        flags = ["--data", data, "--weights", self.weights, "--image-size", size, "--batch-size", batch]
        ours, peer, tuned = (Path(name).absolute() for name in ("ours", "peer", "tuned"))
        shipped = [self.yolov5.python, "-m", "yolov5.train"]
        channels_last = [self.yolov5.python, WORKERS / self.yolov5.worker, "train-channels-last", "--cache", "ram"]
        runs = {
            "peer": watch(peer_training(shipped, data, self.weights, epochs, peer, size, batch), peer / "results.csv"),
            "ours": watch([*YOLO_JAX, "train", *flags, "--epochs", epochs, "--out", ours], ours / "metrics.jsonl"),
            "tuned": watch(
                peer_training(channels_last, data, self.weights, min(epochs, 5), tuned, size, batch),
                tuned / "results.csv",
            ),
        }
        config = {"data": str(data), "weights": str(self.weights), "image_size": size, "batch_size": batch}
        script = f"import yolo_jax; yolo_jax.train({config | {'epochs': min(epochs, 5), 'out': 'library'}})"
        from_python = watch([YOLO_JAX[0], "-c", script], Path("library/metrics.jsonl"))
        # One scorer judges both. The peer's clock stops at the epoch of the model that it keeps.
        run([*YOLO_JAX, "eval", "--weights", peer / "weights/best.pt", *flags[:2], *flags[4:6], "--json", "peer.json"])
        goal, log = json.loads(Path("peer.json").read_text())["ap"], read_log(ours)
        history = list(csv.DictReader((peer / "results.csv").read_text().splitlines(), skipinitialspace=True))
        fitness = [0.1 * float(row["metrics/mAP_0.5"]) + 0.9 * float(row["metrics/mAP_0.5:0.95"]) for row in history]
        reached = next((index for index, line in enumerate(log) if line.get("ap", 0) >= goal), None)
        times = {"ours": [np.inf if reached is None else runs["ours"].moments[reached]]}
        times["peer"] = [runs["peer"].moments[np.argmax(fitness)]]
        note = (
            f"AP {goal:.3f}, at epoch {None if reached is None else log[reached]['epoch']} and {np.argmax(fitness) + 1}"
        )
        yield Row("Time to the peer's final AP, s", 2, times, note)
        whole = {name: runs[name] for name in ("ours", "peer")}
        note = f"AP {max(line.get('ap', 0) for line in log):.3f} and {goal:.3f}"
        yield Row(f"… all {epochs} epochs", None, _column([whole], "seconds"), note)
        gaps = {name: np.diff(each.moments).tolist() for name, each in runs.items()}
        share = statistics.median(line["flops_per_second"] for line in log) / 1e9 / self.peak
        target = 1.3 if self.device["platform"] == "cpu" else 2
        yield Row(
            "… an epoch, with validation and checkpoint", target, gaps, f"steps at {share:.0%} of the product's rate"
        )
        yield Row("… the same, from Python", target, gaps | {"ours": np.diff(from_python.moments).tolist()})
        yield Row("… peak memory, MiB", 1, _column([runs], "mebibytes"))

    def feeding(self) -> Iterator[Row]:
        workers = {"ours": OURS.doing("feed", data=self.coco, size=640)}
        workers |= self._peers("feed", folder=self.coco.parent / "images/train", size=640)
        yield Row("Host CPU for a Mosaic sample, ms", 5, _times(take_turns(workers, self.rounds), "cpu"))

    def loss(self) -> Iterator[Row]:
        """Each of the 16 samples has the labels of four photos, as a Mosaic has."""
        files = sorted((self.coco.parent / "labels/val").iterdir())[:64]
        rows = [[list(map(float, line.split())) for line in file.read_text().splitlines()] for file in files]
        given = {"weights": self.weights, "size": 640}
        given["labels"] = [list(itertools.chain(*rows[start::16])) for start in range(16)]
        workers = {"ours": OURS.doing("loss", **given), "peer": self.yolov5.doing("loss", **given)}
        turns = take_turns(workers, self.rounds)
        yield Row("Loss and gradient, ms", 3, _times(turns), "loss {:.4f} and {:.4f}".format(*_results(turns)))

    def nms(self) -> Iterator[Row]:
        for score, iou, max_boxes, multi_label in [(0.001, 0.6, 300, True), (0.25, 0.45, 1000, False)]:
            given = {"weights": self.weights, "folder": PHOTOS, "images": 50, "score": score, "iou": iou}
            given |= {"max_boxes": max_boxes, "multi_label": multi_label}
            workers = {"ours": OURS.doing("suppress", **given), "peer": self.yolov5.doing("suppress", **given)}
            turns = take_turns(workers, self.rounds)
            yield Row(f"NMS at {score}, ms an image", 2, _times(turns), "{} and {} boxes".format(*_results(turns)))

    def darknet(self) -> Iterator[Row]:
        for name, size, target in [("yolov4-tiny", 416, self._on_cpu(1.3)), ("yolo-fastest-1.1", 320, None)]:
            given = {"weights": SHARED / f"weights/{name}.weights", "cfg": SHARED / f"darknet/{name}.cfg"}
            given |= {"folder": PHOTOS, "image_size": size, "iou": 0.45}
            workers = {
                "ours": OURS.doing("predict", **given, nms="plain"),
                "peer": self.opencv.doing("predict", **given),
            }
            turns, flops = take_turns(workers, self.rounds), OURS.answer("arithmetic", **given)
            note = f"{_boxes(turns, 'ours', 'peer')}; {self._share(flops, _times(turns)['ours'])}"
            yield Row(f"{name}, {size} px, beside OpenCV DNN, ms an image", target, _times(turns), note)

    def _on_cpu(self, target: float) -> float | None:
        """For a peer that uses no other device."""
        return target if self.device["platform"] == "cpu" else None

    def _peers(self, work: str, **given: object) -> dict:
        return {"peer": self.yolov5.doing(work, **given), "tuned": self.yolov5.doing(work, **given, tuned=True)}

    def _share(self, gigaflops: float, milliseconds: Sequence[float]) -> str:
        return f"{1000 * gigaflops / statistics.median(milliseconds) / self.peak:.0%} of the product's rate"


def _column(turns: Sequence[Mapping], field: str) -> dict[str, list[float]]:
    return {name: [getattr(turn[name], field) for turn in turns] for name in turns[0]}


def _times(turns: Mapping[str, list[dict]], clock: str = "milliseconds") -> dict[str, list[float]]:
    return {name: [each[clock] for each in answers] for name, answers in turns.items()}


def _results(turns: Mapping[str, list[dict]]) -> list:
    return [answers[0]["result"] for answers in turns.values()]


def _boxes(turns: Mapping[str, list[dict]], *names: str) -> str:
    return "{} and {} boxes".format(*(sum(map(len, turns[name][0]["result"])) for name in names))


def main() -> None:
    cases = ["commands", "python", "evaluation", "training", "feeding", "loss", "nms", "darknet"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_peers_flag(parser)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, help="the parts to run")
    parser.add_argument("--weights", type=lambda text: Path(text).absolute(), default=WEIGHTS, help="a YOLOv5 .pt")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each program")
    parser.add_argument("--epochs", type=int, default=20, help="of fine-tuning")
    parser.add_argument("--training-size", type=int, default=320, help="in pixels")
    parser.add_argument("--batch-size", type=int, default=16, help="in training")
    parser.add_argument("--out", type=argparse.FileType("w"), default="-", help="for the table")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the programs share a GPU
    with scratch_folder() as scratch:
        benchmark = Benchmark(arguments, scratch)
        rows = (row for case in arguments.cases for row in getattr(benchmark, case)())
        for line in itertools.chain([benchmark.describe()], rows):
            print(line, file=arguments.out, flush=True)


if __name__ == "__main__":
    main()
