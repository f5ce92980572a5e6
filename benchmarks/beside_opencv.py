"""Darknet's files in yolo_jax and in OpenCV 4: the time, and whether a model trained here gives the same boxes."""

import argparse
import json
import statistics

import numpy as np
from harness import ROOT, SHARED, YOLO_JAX, describe_machine, run, scratch_folder, spread
from peer import add_peer_flag, install
from trials import BCCD, train_and_report

PHOTOS = SHARED / "data/coco_val150/val2017"
TIMED = [("yolov4-tiny", 416), ("yolov4-tiny", 608), ("yolo-fastest-1.1", 320)]


def predict(pythons: dict[str, object], *arguments: object) -> dict[str, dict]:
    script = ROOT / "benchmarks/darknet_predict.py"
    return {name: json.loads(run([python, script, name, *arguments])[1]) for name, python in pythons.items()}


def describe_agreement(results: dict[str, dict]) -> str:
    """Each of OpenCV's boxes is paired with our nearest one of its class."""
    gaps = []
    for ours, theirs in zip(results["ours"]["detections"], results["opencv"]["detections"], strict=True):
        for row in theirs:
            differences = [np.abs(np.subtract(own, row)) for own in ours if own[5] == row[5]]
            gaps.append(min(([each[:4].max(), each[4]] for each in differences), default=[np.inf, np.inf]))
    paired = np.array([gap for gap in gaps if gap[0] < 1])
    return (
        f"{sum(map(len, results['ours']['detections']))} boxes and OpenCV's {len(gaps)}; {len(paired)} pairs, "
        f"within {paired[:, 0].max():.3f} px and {paired[:, 1].max():.4f} in score"
    )


def time_both(pythons: dict[str, object], rounds: int) -> None:
    print(f"{describe_machine()}; files to detections, warm, ms an image; median (least–most)\n")
    print("| Model | yolo_jax | OpenCV | Speed-up | Agreement |\n|---|---|---|---|---|")
    for name, size in TIMED:
        files = SHARED / f"weights/{name}.weights", SHARED / f"darknet/{name}.cfg"
        turns = [predict(pythons, *files, PHOTOS, size, 0.45) for _ in range(rounds)]
        ours, theirs = ([turn[program]["milliseconds"] for turn in turns] for program in pythons)
        ratio = statistics.median(theirs) / statistics.median(ours)
        print(
            f"| {name}, {size} px | {spread(ours)} | {spread(theirs)} | {ratio:.2f}× | {describe_agreement(turns[0])} |"
        )


def round_trip(pythons: dict[str, object]) -> None:
    """The second model is new. NMS is at 0.4, where OpenCV's own [region] layer has it."""
    published = ["--weights", SHARED / "weights/yolov4-tiny.weights", "--epochs", 20]
    new = ["--epochs", 15, "--no-multi-scale"]
    for name, size, flags in [("yolov4-tiny", 320, published), ("yolov2-tiny-voc", 160, new)]:
        train_and_report(name, BCCD, [0], "--cfg", SHARED / f"darknet/{name}.cfg", *flags, size=size)
        run([*YOLO_JAX, "convert", "--weights", f"{name}, seed 0", "--out", f"{name}.weights"])
        files = f"{name}.weights", f"{name}.cfg"
        print(describe_agreement(predict(pythons, *files, BCCD / "JPEGImages", size, 0.4)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_flag(parser, "opencv")
    parser.add_argument("--cases", nargs="+", choices=["speed", "round-trip"], default=["speed", "round-trip"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    pythons = {"ours": YOLO_JAX[0], "opencv": install(arguments.peer, ["opencv-python-headless==4.14.*"], "cv2")}
    with scratch_folder():
        if "speed" in arguments.cases:
            time_both(pythons, arguments.rounds)
        if "round-trip" in arguments.cases:
            round_trip(pythons)


if __name__ == "__main__":
    main()
