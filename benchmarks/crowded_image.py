"""What one image with 3,000 boxes adds to an epoch of 1,000 images: YOLOv5n, 320 px, batch 16, 80 classes."""

import dataclasses
import statistics

import numpy as np
from harness import SHARED, YOLO_JAX, describe_machine, read_log, run, scratch_folder, spread, write_yolo_folder

from yolo_jax.data.sources import open_dataset

IMAGES, BOXES, EPOCHS = 1000, 3000, 4


def main() -> None:
    coco = open_dataset(str(SHARED / "data/coco_val150")).for_evaluation(None)
    annotations = [coco.annotations[index % len(coco)] for index in range(IMAGES)]
    plain = dataclasses.replace(
        coco, annotations=annotations, read_image=lambda index: coco.read_image(index % len(coco))
    )
    random = np.random.default_rng(0)
    corners = random.uniform(0, 0.95, (BOXES, 2))
    boxes, labels = np.hstack([corners, corners + 0.05]), random.integers(80, size=BOXES)
    crowded = dataclasses.replace(annotations[0], boxes=boxes, labels=labels, crowd=np.zeros(BOXES, bool))
    splits = {"plain": plain, "crowded": dataclasses.replace(plain, annotations=[crowded, *annotations[1:]])}

    seconds = {}
    with scratch_folder() as scratch:
        for name, split in splits.items():
            data = write_yolo_folder(
                {"train": split, "val": dataclasses.replace(coco, annotations=annotations[:4])}, scratch / name
            )
            run([*YOLO_JAX, "train", "--data", data, "--image-size", 320, "--epochs", EPOCHS, "--out", f"{name}-run"])
            # The first epoch compiles. An epoch is 63 updates of 16.
            seconds[name] = [63 * 16 / line["images_per_second"] for line in read_log(scratch / f"{name}-run")[1:]]
            print(f"{name}: {spread(seconds[name])} s an epoch", flush=True)
    added = statistics.median(seconds["crowded"]) / statistics.median(seconds["plain"]) - 1
    print(f"The crowded image adds {added:.0%}, on {describe_machine()}.")


if __name__ == "__main__":
    main()
