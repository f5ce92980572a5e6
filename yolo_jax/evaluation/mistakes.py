"""Which detections are right, wrong and missing, at an IoU of 0.5, and what follows from that."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from yolo_jax.data.example import Annotation, Split
from yolo_jax.evaluation.coco import precision_at_recalls
from yolo_jax.evaluation.matching import LEAST_OVERLAP, match_greedily, overlapping_pairs, truth_boxes
from yolo_jax.inference import Found


class Judged(NamedTuple):
    """One image. Detections that are neither right nor wrong, such as those on a crowd, are left out."""

    truths: Float[np.ndarray, "m 4"]
    truth_labels: Int[np.ndarray, "m"]
    boxes: Float[np.ndarray, "n 4"]  # best first
    labels: Int[np.ndarray, "n"]
    scores: Float[np.ndarray, "n"]
    matches: Int[np.ndarray, "n"]  # each one's truth, or −1

    def above(self, score: float) -> "Judged":
        return Judged(*self[:2], *(each[self.scores > score] for each in self[2:]))

    @property
    def false_alarms(self) -> Bool[np.ndarray, "n"]:
        return self.matches < 0

    @property
    def misses(self) -> Bool[np.ndarray, "m"]:
        return ~np.isin(np.arange(len(self.truths)), self.matches)


class Tradeoff(NamedTuple):
    """Over all classes, for the detections that score above each threshold."""

    thresholds: Float[np.ndarray, "t"]
    precision: Float[np.ndarray, "t"]
    recall: Float[np.ndarray, "t"]
    f1: Float[np.ndarray, "t"]

    @property
    def best(self) -> int:
        """The middle one, where several tie."""
        tied = np.flatnonzero(self.f1 == self.f1.max())
        return int(tied[len(tied) // 2])


def judge(annotation: Annotation, found: Found) -> Judged:
    """By COCO's rule: in order of score, a detection takes the free truth of its class that it overlaps most."""
    every, ignored = truth_boxes(annotation, found), annotation.crowd | annotation.difficult
    taken = _match(found.boxes, found.labels, every, annotation.labels, ignored, annotation.crowd)
    kept = ~np.append(ignored, False)[taken] & (found.labels >= 0)
    matches = np.append(np.cumsum(~ignored) - 1, -1).astype(np.int32)[taken]  # numbered among the truths that count
    detections = (each[kept] for each in (found.boxes, found.labels, found.scores, matches))
    return Judged(every[~ignored], annotation.labels[~ignored], *detections)


def judge_all(split: Split, found: Sequence[Found]) -> list[Judged]:
    return [judge(*pair) for pair in zip(split.annotations, found, strict=True)]


def precision_curves(images: Sequence[Judged]) -> dict[int, Float[np.ndarray, "101"]]:
    """Returns, for each class that has ground truth, the best precision at each of COCO's 101 recalls or more."""
    scores, labels, hits = _joined(images)
    order = np.lexsort((-scores, labels))
    truth_counts = np.bincount(np.concatenate([each.truth_labels for each in images]))
    curves = precision_at_recalls(labels[order], hits[order], truth_counts)
    return {label: curves[label] for label in np.flatnonzero(truth_counts).tolist()}


def tradeoff(images: Sequence[Judged], lowest: float) -> Tradeoff:
    """At thresholds of three decimals, from the one that the detections were made with."""
    (scores, _, hits), truths = _joined(images), sum(len(each.truths) for each in images)
    thresholds = np.arange(min(np.ceil(lowest * 1000), 999), 1000) / 1000
    kept, found = (
        len(each) - np.searchsorted(np.sort(each), thresholds.astype(scores.dtype), side="right")
        for each in (scores, scores[hits])
    )
    return Tradeoff(
        thresholds, np.where(kept, found / np.maximum(kept, 1), 1), found / truths, 2 * found / (kept + truths)
    )


def confusion(images: Sequence[Judged], classes: int) -> Int[np.ndarray, "classes+1 classes+1"]:
    """Rows are truths and columns detections; the last of each is nothing.

    A false alarm that lies on a missed truth is that truth, taken for another class.
    """
    counts = np.zeros((classes + 1, classes + 1), int)
    for image in images:
        matches, wrong = image.matches.copy(), image.false_alarms
        # The false alarms and the missed truths make up one group, whatever their classes.
        nothing = np.zeros(len(image.truths), bool)
        matches[wrong] = _match(image.boxes[wrong], wrong[wrong], image.truths, image.misses, nothing, nothing)
        np.add.at(counts, (np.append(image.truth_labels, classes)[matches], image.labels), 1)
        np.add.at(counts, (image.truth_labels[image._replace(matches=matches).misses], classes), 1)
    return counts


def _joined(images: Sequence[Judged]) -> tuple[Float[np.ndarray, "n"], Int[np.ndarray, "n"], Bool[np.ndarray, "n"]]:
    """Returns the scores and labels of all detections, and which of them are right."""
    scores, labels, matches = map(np.concatenate, zip(*((x.scores, x.labels, x.matches) for x in images), strict=True))
    return scores, labels, matches >= 0


def _match(
    boxes: Float[np.ndarray, "n 4"],
    groups: Int[np.ndarray, "n"],
    truths: Float[np.ndarray, "m 4"],
    truth_groups: Int[np.ndarray, "m"],
    ignored: Bool[np.ndarray, "m"],
    crowd: Bool[np.ndarray, "m"],
) -> Int[np.ndarray, "n"]:
    pairs = overlapping_pairs(boxes, groups, truths, truth_groups, crowd)
    return match_greedily(pairs, groups, np.array([LEAST_OVERLAP]), ignored[:, None], crowd)[:, 0, 0]
