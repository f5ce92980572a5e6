"""What the default settings reach on small datasets: YOLOv5n, 320 px, batch 16."""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np
from harness import SHARED, WEIGHTS, YOLO_JAX, run, scratch_folder, write_yolo_folder
from peer import add_peer_flag, peer_training, prepare_peer

from yolo_jax.data.example import Split
from yolo_jax.data.sources import open_dataset

BCCD = SHARED / "data/bccd"
GROUPS = {"human": range(1), "vehicle": range(1, 9), "animal": range(14, 24)}  # positions among COCO's classes


def regroup(split: Split) -> Split:
    """COCO's photos with three broad classes, whose names the published weights don't know."""
    annotations = []
    for annotation in split.annotations:
        labels = np.select([np.isin(annotation.labels, members) for members in GROUPS.values()], range(3), -1)
        kept = {"boxes": annotation.boxes, "labels": labels, "crowd": annotation.crowd}
        annotations.append(dataclasses.replace(annotation, **{name: x[labels >= 0] for name, x in kept.items()}))
    return dataclasses.replace(split, classes=tuple(GROUPS), annotations=annotations)


def report(name: str, weights: Path, data: Path) -> None:
    run([*YOLO_JAX, "eval", "--weights", weights, "--data", data, "--image-size", 320, "--json", "scores.json"])
    scores = json.loads(Path("scores.json").read_text())
    print(f"| {name} | {scores['ap']:.3f} | {scores['ap50']:.3f} |", flush=True)


def train_and_report(name: str, data: Path, seeds: list[int], *flags: object) -> None:
    for seed in seeds:
        out = Path(f"{name}, seed {seed}")
        run([*YOLO_JAX, "train", "--data", data, "--image-size", 320, "--seed", seed, "--out", out, *flags])
        report(out.name, out, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_flag(parser)
    cases = ["fine-tune", "scratch", "photos"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    fine_tune = ["--weights", WEIGHTS, "--epochs", 20]
    print("| Run | AP | AP50 |\n|---|---|---|")
    with scratch_folder() as scratch:
        if "fine-tune" in arguments.cases:
            run([*YOLO_JAX, "convert", "--data", BCCD, "--out", "tfds"])
            train_and_report("bccd, fine-tuned", BCCD, arguments.seeds, *fine_tune)
            train_and_report("bccd's TFDS copy, fine-tuned", scratch / "tfds", arguments.seeds[:1], *fine_tune)
        if "scratch" in arguments.cases:
            train_and_report("bccd, from scratch", BCCD, arguments.seeds, "--epochs", 60)
        if "photos" in arguments.cases:
            python = prepare_peer(arguments.peer, scratch)
            sources = {"train": "coco128", "val": "coco_val150"}
            coco = {
                name: open_dataset(str(SHARED / "data" / folder)).for_evaluation(None)
                for name, folder in sources.items()
            }
            regrouped = {name: regroup(split) for name, split in coco.items()}
            for name, splits in {"photos, 3 new classes": regrouped, "photos, the same 80 classes": coco}.items():
                data = write_yolo_folder(splits, scratch / name)
                train_and_report(name, data, arguments.seeds[:1], *fine_tune)
                run(peer_training(python, data, WEIGHTS, 20, data.parent / "peer"))
                report(f"{name}, by the peer", data.parent / "peer/weights/best.pt", data)
            report("photos, the same 80 classes, before training", WEIGHTS, data)


if __name__ == "__main__":
    main()
