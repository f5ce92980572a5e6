"""Which detections are right, wrong and missing, at an IoU of 0.5, and what follows from that."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from yolo_jax.data.example import Annotation, Split
from yolo_jax.inference import Found

LEAST_OVERLAP = 0.5
RECALLS = np.linspace(0, 1, 101)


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
    every = annotation.boxes * np.array([found.width, found.height] * 2, float)
    overlaps = pairwise_overlaps(found.boxes, every, annotation.crowd) * (found.labels[:, None] == annotation.labels)
    counted = ~(annotation.crowd | annotation.difficult)
    matches = _match(overlaps[:, counted])
    excused = _match(overlaps[:, ~counted] * (matches < 0)[:, None], annotation.crowd[~counted]) >= 0
    kept = ~excused & (found.labels >= 0)
    detections = (each[kept] for each in (found.boxes, found.labels, found.scores, matches))
    return Judged(every[counted], annotation.labels[counted], *detections)


def judge_all(split: Split, found: Sequence[Found]) -> list[Judged]:
    return [judge(*pair) for pair in zip(split.annotations, found, strict=True)]


def precision_curves(images: Sequence[Judged]) -> dict[int, Float[np.ndarray, "101"]]:
    """For each class that has truths, the best precision at each of RECALLS or more."""
    _, labels, hits = _ranked(images)
    curves = {}
    for label, truths in zip(
        *np.unique(np.concatenate([x.truth_labels for x in images]), return_counts=True), strict=True
    ):
        found = np.cumsum(hits[labels == label])
        precision = np.append(found / np.arange(1, len(found) + 1), 0)
        curves[int(label)] = np.maximum.accumulate(precision[::-1])[::-1][np.searchsorted(found / truths, RECALLS)]
    return curves


def tradeoff(images: Sequence[Judged], lowest: float) -> Tradeoff:
    """At thresholds of three decimals, from the one that the detections were made with."""
    (scores, _, hits), truths = _ranked(images), sum(len(each.truths) for each in images)
    thresholds = np.arange(min(np.ceil(lowest * 1000), 999), 1000) / 1000
    kept = np.searchsorted(-scores, -thresholds.astype(scores.dtype))
    found = np.append(0, np.cumsum(hits))[kept]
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
        matches[wrong] = _match(pairwise_overlaps(image.boxes[wrong], image.truths) * image.misses)
        np.add.at(counts, (np.append(image.truth_labels, classes)[matches], image.labels), 1)
        np.add.at(counts, (image.truth_labels[image._replace(matches=matches).misses], classes), 1)
    return counts


def _ranked(images: Sequence[Judged]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    scores, labels, matches = map(np.concatenate, zip(*((x.scores, x.labels, x.matches) for x in images), strict=True))
    order = np.argsort(-scores, kind="stable")
    return scores[order], labels[order], matches[order] >= 0


def _match(overlaps: Float[np.ndarray, "n m"], crowd: Bool[np.ndarray, "m"] | None = None) -> Int[np.ndarray, "n"]:
    matches, free = np.full(len(overlaps), -1), np.ones(overlaps.shape[1], bool)
    for row in np.flatnonzero((overlaps >= LEAST_OVERLAP).any(axis=1)):
        best = (overlaps[row] * free).argmax()
        if free[best] and overlaps[row, best] >= LEAST_OVERLAP:
            matches[row], free[best] = best, crowd is not None and crowd[best]
    return matches


def pairwise_overlaps(
    boxes: Float[np.ndarray, "n 4"], truths: Float[np.ndarray, "m 4"], crowd: Bool[np.ndarray, "m"] | bool = False
) -> Float[np.ndarray, "n m"]:
    """IoU; with a crowd, the share of the box that lies in it."""
    corners = np.maximum(boxes[:, None, :2], truths[:, :2]), np.minimum(boxes[:, None, 2:], truths[:, 2:])
    common, own = np.maximum(corners[1] - corners[0], 0).prod(axis=2), _area(boxes)[:, None]
    return common / np.maximum(np.where(crowd, own, own + _area(truths) - common), 1e-9)


def _area(boxes: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n"]:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
