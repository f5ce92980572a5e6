"""Detections in COCO's results format, with the dataset's own ids."""

import json
import pathlib
from collections.abc import Sequence

import numpy as np

from yolo_jax.data.classes import COCO_IDS, COCO_NAMES, find_classes
from yolo_jax.data.example import Split
from yolo_jax.evaluation.coco import corner_and_size
from yolo_jax.inference import Found


def encode_results(split: Split, found: Sequence[Found]) -> bytes:
    """Labels are the split's; those of −1 are left out."""
    categories = _category_ids(split)
    results = [
        {"image_id": image, "category_id": categories[label], "bbox": box, "score": score}
        for image, each in zip(_image_ids(split), found, strict=True)
        for label, box, score in zip(
            each.labels.tolist(),
            corner_and_size(each.boxes.astype(float)).round(3).tolist(),
            each.scores.astype(float).round(6).tolist(),
            strict=True,
        )
        if label >= 0 and categories[label] is not None
    ]
    return json.dumps(results).encode()


def _category_ids(split: Split) -> Sequence[int | str | None]:
    """With none of its own, a dataset of COCO's 80 classes has COCO's, and any other its class numbers."""
    if split.class_ids:
        return split.class_ids
    among_cocos = find_classes(split.classes, COCO_NAMES)
    is_coco = sorted(among_cocos) == list(range(len(COCO_NAMES)))
    return np.take(COCO_IDS, among_cocos).tolist() if is_coco else range(len(split.classes))


def _image_ids(split: Split) -> Sequence[int | str]:
    """With none of its own, the first of these that tells the images apart: numbers, names, and whole paths."""
    paths = [each.name for each in split.annotations]
    stems = [pathlib.PurePath(path).stem for path in paths]
    choices: list[list] = [
        [each.image_id for each in split.annotations],
        [int(x) if x.isdecimal() else None for x in stems],
        stems,
    ]
    return next((ids for ids in choices if None not in ids and len(set(ids)) == len(ids)), paths)
