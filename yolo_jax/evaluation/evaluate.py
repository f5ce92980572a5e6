"""Run a Detector over a split, and score it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from yolo_jax.data.classes import match_classes
from yolo_jax.data.example import Split
from yolo_jax.errors import UserError
from yolo_jax.evaluation.coco import coco_metrics
from yolo_jax.inference import Detector, Found


def evaluate(
    detector: Detector, split: Split, watch: Callable[[Iterator[Found]], Iterable[Found]] = iter
) -> dict[str, Any]:
    """COCO's metrics. For the usual thresholds, make the detector with `config.EVALUATION`.

    The detections pass through `watch` as they come, which may show progress.
    """
    check_scorable(split)
    to_data = match_classes(detector.classes, split.classes, split.origin)
    images = [functools.partial(lambda index: split[index].image, index) for index in range(len(split))]
    found = [dataclasses.replace(each, labels=to_data[each.labels]) for each in watch(detector.predict(images))]
    return coco_metrics(split, found)


def check_scorable(split: Split) -> None:
    if not any((~(annotation.crowd | annotation.difficult)).any() for annotation in split.annotations):
        raise UserError(f"{split.origin} has no boxes to score against. Label it, or choose another split.")
