"""Time and memory to open a generated dataset of up to COCO's size, for the first time and again."""

import argparse
import json
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from harness import describe_machine, run, scratch_folder

IMAGES, BOXES, CLASSES = 118_000, 860_000, [f"class {index}" for index in range(80)]
MEASURED = """
import re, sys
from yolo_jax.cli import main
from yolo_jax.data.sources import open_dataset
{}
print(int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 1024)  # ru_maxrss counts the parent's
"""
OPEN, INSPECT = "open_dataset(sys.argv[1]).for_training()", "assert not main(['inspect', '--data', sys.argv[1]])"


def generate(root: Path, kind: str, share: float) -> None:
    """The images are tiny. Outlines of 24 points make the JSON about as large as COCO's own."""
    random, count = np.random.default_rng(0), round(IMAGES * share)
    owners = np.sort(random.integers(count, size=round(BOXES * share)))
    boxes = np.hstack([random.uniform(0, 0.5, (len(owners), 2)), random.uniform(0.05, 0.5, (len(owners), 2))])
    labels, ends = (
        random.integers(80, size=len(owners)).tolist(),
        np.searchsorted(owners, np.arange(count + 1)).tolist(),
    )
    image = cv2.imencode(".jpg", np.zeros((48, 64, 3), np.uint8))[1].tobytes()
    (root / "images").mkdir(parents=True)
    (root / "labels").mkdir()
    pixels, objects = (boxes * [64, 48, 64, 48]).round(2).tolist(), []
    for index in range(count):
        (root / f"images/{index:012}.jpg").write_bytes(image)
        own = [(labels[at], *pixels[at]) for at in range(ends[index], ends[index + 1])]
        if kind == "yolo":
            rows = (
                f"{k} {(x + w / 2) / 64:.6f} {(y + h / 2) / 48:.6f} {w / 64:.6f} {h / 48:.6f}\n"
                for k, x, y, w, h in own
            )
            (root / f"labels/{index:012}.txt").write_text("".join(rows))
        elif kind == "voc":
            text = "".join(
                f"<object><name>{CLASSES[k]}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
                f"<xmax>{x + w:.2f}</xmax><ymax>{y + h:.2f}</ymax></bndbox></object>"
                for k, x, y, w, h in own
            )
            size = "<size><width>64</width><height>48</height></size>"
            (root / f"labels/{index:012}.xml").write_text(f"<annotation>{size}{text}</annotation>")
        else:
            objects += [
                f'{{"segmentation": [[{", ".join(["123.45"] * 48)}]], "area": 9.5, "iscrowd": 0, "image_id": {index}, '
                f'"bbox": {box}, "category_id": {k}, "id": {index}}}'
                for k, *box in own
            ]
    if kind == "coco":
        images = [{"id": index, "file_name": f"{index:012}.jpg", "width": 64, "height": 48} for index in range(count)]
        head = json.dumps({"images": images, "categories": [{"id": k, "name": x} for k, x in enumerate(CLASSES)]})
        (root / "train.json").write_text(f'{head[:-1]}, "annotations": [{", ".join(objects)}]}}')
    elif kind == "yolo":
        (root / "data.yaml").write_text(json.dumps({"train": "images", "names": CLASSES}))


def measure(code: str, root: Path) -> str:
    seconds, output = run([sys.executable, "-c", MEASURED.format(code), root])
    return f"{seconds:.1f} s, {float(output.splitlines()[-1]):,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["yolo", "voc", "coco"])
    parser.add_argument("--shares", nargs="+", type=float, default=[0.25, 0.5, 1])
    arguments = parser.parse_args()
    print(f"{describe_machine()}\n\n| Format | Images | First | Again | `inspect` | Again |\n|---|---|---|---|---|---|")
    for kind in arguments.formats:
        for share in arguments.shares:
            with scratch_folder() as folder:
                generate(folder / "set", kind, share)
                time.sleep(0.1)
                cells = [measure(code, folder / "set") for code in [OPEN, OPEN] + [INSPECT, INSPECT] * (share == 1)]
                print(f"| {kind} | {round(IMAGES * share):,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
