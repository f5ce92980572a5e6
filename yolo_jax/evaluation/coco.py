"""COCO's average precision, computed by faster-coco-eval."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from jaxtyping import Float

from yolo_jax.data.example import Split
from yolo_jax.inference import Found

logger = logging.getLogger(__name__)

MOST_SCORED = 100  # detections of one class in one image, by the protocol
SUMMARY = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "ar1", "ar10", "ar100")
OUTSIDE_EVERY_AREA_RANGE = -1.0  # the protocol then counts a truth neither as found nor as missed


def coco_metrics(split: Split, found: Sequence[Found]) -> dict[str, Any]:
    """Fractions, or None where there is no truth to score. Labels are the split's; those of −1 are left out."""
    truths, detections = [], []
    for image, (annotation, result) in enumerate(zip(split.annotations, found, strict=True)):
        boxes = corner_and_size(annotation.boxes * np.array([result.width, result.height] * 2, float))
        areas = np.where(np.isnan(annotation.areas), boxes[:, 2] * boxes[:, 3], annotation.areas)
        areas[annotation.difficult] = OUTSIDE_EVERY_AREA_RANGE
        truths += _records(image, bbox=boxes, category_id=annotation.labels, area=areas, iscrowd=annotation.crowd * 1)
        boxes = corner_and_size(result.boxes.astype(float))
        records = _records(
            image, bbox=boxes, category_id=result.labels, area=boxes[:, 2] * boxes[:, 3], score=result.scores
        )
        detections += [record for record in records if record["category_id"] >= 0]

    scorer = COCOeval_faster(_index(split, truths), _index(split, detections), "bbox", print_function=lambda *_: None)
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    precision = scorer.eval["precision"][..., -1]  # (IoU thresholds, recalls, classes, areas), at 100 detections
    counts = np.bincount(
        np.concatenate([a.labels[~(a.crowd | a.difficult)] for a in split.annotations]), minlength=len(split.classes)
    )
    classes = [
        {"name": name, "boxes": int(count), **_class_scores(each)}
        for name, count, each in zip(split.classes, counts, np.moveaxis(precision, 2, 0), strict=True)
    ]
    summary = {name: _score(value) for name, value in zip(SUMMARY, scorer.stats, strict=False)}
    return {**summary, "images": len(split), "classes": classes}


def warn_of_dense_images(split: Split) -> None:
    dense = sum(np.bincount(each.labels, minlength=1).max() > MOST_SCORED for each in split.annotations)
    if dense:
        message = "%s: %d images have over %d objects of one class. COCO's AP scores no more, so it can't reach 1."
        logger.warning(message, split.origin, dense, MOST_SCORED)


def corner_and_size(boxes: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n 4"]:
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def _class_scores(precision: Float[np.ndarray, "thresholds recalls areas"]) -> dict[str, float | None]:
    whole, *by_size = np.moveaxis(precision, -1, 0)
    return {
        name: _score(each.mean()) for name, each in zip(SUMMARY, [whole, whole[0], whole[5], *by_size], strict=False)
    }


def _records(image: int, **columns: np.ndarray) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), image_id=image) for row in rows]


def _index(split: Split, records: list[dict[str, Any]]) -> COCO:
    for number, record in enumerate(records, start=1):  # to the protocol, an id of 0 means "unmatched"
        record["id"] = number
    images, categories = ([{"id": index} for index in range(count)] for count in (len(split), len(split.classes)))
    return COCO({"images": images, "categories": categories, "annotations": records})


def _score(value: float) -> float | None:
    return float(value) if value >= 0 else None
