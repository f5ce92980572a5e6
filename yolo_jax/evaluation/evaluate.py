"""Run a model over a split, and score it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from yolo_jax import hosts
from yolo_jax.config import Metric
from yolo_jax.data.classes import match_classes
from yolo_jax.data.example import Split
from yolo_jax.errors import UserError
from yolo_jax.evaluation.accuracy import accuracy_metrics
from yolo_jax.evaluation.coco import coco_metrics
from yolo_jax.evaluation.voc import voc_metrics
from yolo_jax.inference import Classified, Classifier, Detector
from yolo_jax.inference.inputs import Encoded
from yolo_jax.threads import map_ahead

Watch = Callable[[Iterator[Any]], Iterable[Any]]


def evaluate(
    model: Detector | Classifier,
    split: Split,
    watch: Watch = iter,
    *,
    metric: Metric = "coco",
) -> dict[str, Any]:
    """A detector's `metric`, or a classifier's accuracy. For the usual thresholds, make it with `config.EVALUATION`.

    The results pass through `watch` as they come, which may show progress. Inside `hosts.together`, each host takes
    its share of the images.
    """
    check_scorable(split)
    return score(split, predict_split(model, split, watch), metric)


def predict_split(model: Detector | Classifier, split: Split, watch: Watch = iter) -> list[Any]:
    """A result for each image, with the split's labels: −1 for a class that it lacks."""
    to_data = match_classes(model.classes, split.classes, split.origin)

    def read(index: int) -> Encoded:
        return Encoded(split.annotations[index].name, split.read_image(index), split.annotations[index].size)

    images = map_ahead(read, hosts.own_share(range(len(split))), split.readers)
    own = [dataclasses.replace(each, labels=to_data[each.labels]) for each in watch(model.predict(images))]
    return hosts.join_shares(own, f"{len(split)} images to score")


def score(split: Split, results: Sequence[Any], metric: Metric) -> dict[str, Any]:
    if isinstance(results[0], Classified):
        return accuracy_metrics(split, results)
    if metric == "coco":
        return coco_metrics(split, results)
    return voc_metrics(split, results, eleven_points=metric == "voc07")


def is_scorable(split: Split) -> bool:
    return any((~(annotation.crowd | annotation.difficult)).any() for annotation in split.annotations)


def check_scorable(split: Split) -> None:
    if not is_scorable(split):
        raise UserError(f"{split.origin} has no boxes to score against. Label it, or choose another split.")
