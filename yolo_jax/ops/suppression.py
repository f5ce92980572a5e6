"""Greedy non-maximum suppression with static shapes, and with no limit on the number of candidates.

A candidate is a (box, class) pair whose score is above `settings.score`. The definition: take the best remaining
candidate, where a tie goes to the lower box index and then to the lower class; remove the candidates of its class
(of any class if `agnostic`) whose overlap with it is strictly above `settings.iou`; repeat until `max_boxes` are taken.

Soft-NMS (Bodla et al., 2017) lowers those candidates' scores instead, and removes the ones that fall to the threshold:
`soft` multiplies each by exp(−IoU² / σ), and `soft-linear` by 1 − IoU where the IoU is above `settings.iou`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from yolo_jax.config import Suppression
from yolo_jax.ops.iou import diou, iou

ROUND_SIZE = 256  # boxes looked at together: it sets the speed, never the result
GONE = -jnp.inf
SOFT = ("soft", "soft-linear")
LOG_OF_ZERO = -1e4  # finite, for matrix products

Lookup = Callable[[Int[Array, "k"]], tuple[Float[Array, "k 4"], Float[Array, "k classes"]]]


class Detections(NamedTuple):
    """Best first. Padding comes last, and is all zero."""

    boxes: Float[Array, "*batch max_boxes 4"]
    scores: Float[Array, "*batch max_boxes"]
    labels: Int[Array, "*batch max_boxes"]
    valid: Bool[Array, "*batch max_boxes"]


class _Kept(NamedTuple):
    detections: Detections
    indices: Int[Array, "max_boxes"]
    total: Int[Array, ""]


def nms(
    boxes: Float[Array, "*batch n 4"], scores: Float[Array, "*batch n classes"], settings: Suppression
) -> Detections:
    """Suppress each image's candidates. Under `jax.jit`, `settings` is static."""
    chex.assert_shape(boxes, (*scores.shape[:-1], 4))
    if boxes.ndim > 2:
        return jax.vmap(partial(nms, settings=settings))(boxes, scores)
    boxes, scores = jnp.asarray(boxes), jnp.asarray(scores)
    return lazy_nms(jnp.nanmax(scores, axis=-1), lambda indices: (boxes[indices], scores[indices]), settings)


def lazy_nms(bounds: Float[Array, "n"], lookup: Lookup, settings: Suppression) -> Detections:
    """`nms` for one image, which asks `lookup` only for the boxes that may matter.

    No score of a box may exceed its bound; for a detector, objectness is such a bound. Each round looks up the boxes
    with the highest bounds, takes candidates for as long as they beat every bound outside the round, and lowers the
    bounds of its boxes to their best remaining scores.
    """
    zeros = partial(jnp.zeros, settings.max_boxes)
    nothing = Detections(jnp.zeros((settings.max_boxes, 4)), zeros(float), zeros(int), zeros(bool))
    if len(bounds) == 0:
        return nothing
    round_size = min(ROUND_SIZE, len(bounds))

    def unfinished(state: tuple[Array, _Kept]) -> Bool[Array, ""]:
        bounds, kept = state
        return (kept.total < settings.max_boxes) & (bounds.max() > GONE)

    def play_round(state: tuple[Array, _Kept]) -> tuple[Array, _Kept]:
        bounds, kept = state
        # Without the barrier, XLA merges the slices below into top_k, and then sorts all the bounds.
        top_bounds, top_indices = jax.lax.optimization_barrier(jax.lax.top_k(bounds, round_size + 1))
        indices = jnp.sort(top_indices[:-1])  # so that argmax gives a tie to the lower index
        boxes, scores = lookup(indices)
        scores = candidates(scores, settings)
        scores = jax.lax.cond(
            kept.total > 0, lambda: _remove_suppressed(scores, boxes, indices, kept, settings), lambda: scores
        )
        best, kept = _take_greedily(scores, boxes, indices, kept, top_bounds[-1], top_indices[-1], settings)
        return bounds.at[indices].set(best, unique_indices=True), kept

    # The extra bound stands outside every round, even when a round holds all the boxes.
    bounds = jnp.append(jnp.where(bounds > settings.score, bounds, GONE), GONE)
    return jax.lax.while_loop(unfinished, play_round, (bounds, _Kept(nothing, zeros(int), jnp.array(0))))[1].detections


def candidates(scores: Float[Array, "... classes"], settings: Suppression) -> Float[Array, "... classes"]:
    """All other scores become −∞. A box whose best class is not wanted doesn't fall back on its second."""
    scores, labels = jnp.where(scores > settings.score, scores, GONE), np.arange(scores.shape[-1], dtype=np.int32)
    if not settings.multi_label:
        scores = jnp.where(labels == scores.argmax(axis=-1, keepdims=True), scores, GONE)
    return scores if settings.classes is None else jnp.where(np.isin(labels, settings.classes), scores, GONE)


def _overlaps(a: Float[Array, "... 4"], b: Float[Array, "... 4"], settings: Suppression) -> Bool[Array, "..."]:
    return (diou(a, b, exponent=settings.diou_exponent) if settings.nms == "diou" else iou(a, b)) > settings.iou


def _log_decay(a: Float[Array, "... 4"], b: Float[Array, "... 4"], settings: Suppression) -> Float[Array, "..."]:
    """Of Soft-NMS. As logarithms, the factors from many boxes add."""
    overlap = iou(a, b)
    if settings.nms == "soft":
        return -(overlap**2) / settings.soft_sigma
    return jnp.where(overlap > settings.iou, jnp.maximum(jnp.log1p(-jnp.minimum(overlap, 1)), LOG_OF_ZERO), 0)


def _decayed(scores: Float[Array, "..."], log_decay: Float[Array, "..."], settings: Suppression) -> Float[Array, "..."]:
    scores = scores * jnp.exp(log_decay)
    return jnp.where(scores > settings.score, scores, GONE)


def _remove_suppressed(
    scores: Float[Array, "k classes"],
    boxes: Float[Array, "k 4"],
    indices: Int[Array, "k"],
    kept: _Kept,
    settings: Suppression,
) -> Float[Array, "k classes"]:
    """Remove what earlier rounds took, and what that suppresses."""
    earlier = kept.detections
    its_class = (earlier.labels[:, None] == jnp.arange(scores.shape[1])) | settings.agnostic  # (max_boxes, classes)
    its_class, same = (its_class & earlier.valid[:, None]).astype(float), indices[:, None] == kept.indices
    if settings.nms in SOFT:
        logs = jnp.where(same, LOG_OF_ZERO, _log_decay(boxes[:, None], earlier.boxes, settings))  # (k, max_boxes)
        return _decayed(scores, jnp.matmul(logs, its_class, precision="highest"), settings)
    hits = (_overlaps(boxes[:, None], earlier.boxes, settings) | same).astype(float) @ its_class
    return jnp.where(hits > 0, GONE, scores)


def _take_greedily(
    scores: Float[Array, "k classes"],
    boxes: Float[Array, "k 4"],
    indices: Int[Array, "k"],
    kept: _Kept,
    rival_bound: Float[Array, ""],
    rival_index: Int[Array, ""],
    settings: Suppression,
) -> tuple[Float[Array, "k"], _Kept]:
    """Take candidates until the best box outside the round could beat them. Gives each box's best remaining score."""

    def beats_rival(state: tuple[Array, Array, _Kept]) -> Bool[Array, ""]:
        _, best, kept = state
        score, index = best.max(), indices[best.argmax()]
        wins = (score > rival_bound) | ((score == rival_bound) & (index < rival_index))
        return wins & (score > GONE) & (kept.total < settings.max_boxes)

    def take(state: tuple[Array, Array, _Kept]) -> tuple[Array, Array, _Kept]:
        scores, best, kept = state
        winner = best.argmax()
        label = scores[:, winner].argmax()
        its_class, same = (jnp.arange(len(scores))[:, None] == label) | settings.agnostic, indices == indices[winner]
        if settings.nms in SOFT:
            logs = jnp.where(same, LOG_OF_ZERO, _log_decay(boxes, boxes[winner], settings))
            scores = _decayed(scores, its_class * logs, settings)
        else:
            scores = jnp.where(its_class & (_overlaps(boxes, boxes[winner], settings) | same), GONE, scores)
        found = Detections(boxes[winner], best[winner], label, jnp.array(True))
        detections = jax.tree.map(lambda rows, row: rows.at[kept.total].set(row), kept.detections, found)
        return (
            scores,
            scores.max(axis=0),
            _Kept(detections, kept.indices.at[kept.total].set(indices[winner]), kept.total + 1),
        )

    # With classes first, the maximum over them runs along whole vectors.
    return jax.lax.while_loop(beats_rival, take, (scores.T, scores.max(axis=1), kept))[1:]
