"""Assigners decide which slots answer for which truths."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from yolo_jax.models import Level
from yolo_jax.ops import Truths, centre, iou, size, size_iou
from yolo_jax.ops.iou import Boxes

CONFIDENT_CLASS = 0.25


class Matches(NamedTuple):
    """One level's positives, padded with weight 0. A slot may appear more than once."""

    slots: Int[Array, "batch matches"]
    weights: Float[Array, "batch matches"]  # how many times a match counts
    boxes: Float[Array, "batch matches 4"]  # targets, in the level's grid cells
    labels: Int[Array, "batch matches"]
    truths: Int[Array, "batch matches"]  # positions among the Truths
    ignored: Bool[Array, "batch slots"] | None = None  # unmatched slots that are not negatives either

    @classmethod
    def of(
        cls,
        level: Level,
        truths: Truths,
        slots: Int[Array, "batch truths *k"],
        weights: Shaped[Array, "batch truths *k"],
    ) -> "Matches":
        """From each truth's possible slots, and whether or how many times each counts. Padding gets the weight 0."""
        batch, capacity = truths.valid.shape
        slots = slots.reshape(batch, -1)
        each = slots.shape[1] // capacity
        return cls(
            slots=slots,
            weights=weights.reshape(batch, -1).astype(float) * truths.valid.repeat(each, axis=1),
            boxes=(truths.boxes / level.stride).repeat(each, axis=1),
            labels=truths.labels.repeat(each, axis=1),
            truths=jnp.broadcast_to(jnp.arange(capacity).repeat(each), slots.shape),
        )

    def gather(self, level: Level) -> tuple[Float[Array, "batch matches 5+classes"], Boxes, Boxes]:
        """The matched slots' raw outputs, their boxes, and their targets."""
        # The classes are read apart from the rest. Their gradient is then one plain loop, and not part of a joined row.
        read = jax.vmap(lambda slots, chosen: (slots[chosen, :5], slots[chosen, 5:]))
        # Without the barriers, a GPU looks the slots up again in every kernel that uses them.
        parts = [jax.lax.optimization_barrier(part) for part in read(level.slots, self.slots)]
        # Padding gets a harmless target: a weight of 0 would not stop a NaN in a box loss's gradient.
        target = jnp.where(self.weights[..., None] > 0, self.boxes, jnp.array([0.0, 0.0, 1.0, 1.0]))
        return jnp.concatenate(parts, axis=-1), level.decode(parts[0], self.slots), target

    def per_slot(self, values: Float[Array, "batch matches"], level: Level) -> Float[Array, "batch slots"]:
        """Each slot's greatest value among its matches, or 0."""
        zeros, values = jnp.zeros(level.slots.shape[:2]), jnp.where(self.weights > 0, values, 0)
        return jax.vmap(lambda zeros, slots, values: zeros.at[slots].max(values))(zeros, self.slots, values)

    def counted(self, level: Level) -> Bool[Array, "batch slots"]:
        """The slots that have an objectness loss. A match overrides the ignore mask."""
        if self.ignored is None:
            return jnp.ones(level.slots.shape[:2], bool)
        return ~self.ignored | (self.per_slot(self.weights, level) > 0)


# From (levels, truths) to one Matches a level, or to those and a mapping of Statistics. It sees the priors and the
# predictions of all levels, with the gradient stopped.
Assigner = Callable[..., Any]


def assign_by_side_ratio(levels: Sequence[Level], truths: Truths, *, limit: float = 4.0) -> list[Matches]:
    """YOLOv5's rule: every anchor within `limit` of a truth on both sides, in its cell and the two nearest ones."""
    return [_assign_level(level, truths, limit) for level in levels]


def assign_best_anchor(levels: Sequence[Level], truths: Truths, *, ignore_iou: float = 0.6) -> list[Matches]:
    """YOLOv2's rule: the anchor of the most similar size, in the centre's cell. Of two truths there, the later wins."""
    found = []
    for level, best in zip(levels, _best_anchors(levels, truths), strict=True):
        matches = _in_own_cell(level, truths, best)
        order = jnp.broadcast_to(jnp.arange(1.0, matches.slots.shape[1] + 1), matches.slots.shape)
        is_last = order == jnp.take_along_axis(matches.per_slot(order, level), matches.slots, axis=1)
        found.append(matches._replace(weights=matches.weights * is_last, ignored=_best_iou(level, truths) > ignore_iou))
    return found


def assign_by_anchor_iou(
    levels: Sequence[Level], truths: Truths, *, anchor_iou: float = 0.213, ignore_iou: float = 0.7
) -> list[Matches]:
    """YOLOv4's rule: the best anchor and all others above `anchor_iou`, in the centre's cell.

    A box above `ignore_iou` is excused from being a negative only if it is also confident of some class.
    """
    found = []
    for level, best in zip(levels, _best_anchors(levels, truths), strict=True):
        matches = _in_own_cell(level, truths, best | (_anchor_ious(level, truths) > anchor_iou))
        confident = level.probabilities(level.slots).max(axis=-1) > CONFIDENT_CLASS
        found.append(matches._replace(ignored=confident & (_best_iou(level, truths) > ignore_iou)))
    return found


def _anchor_ious(level: Level, truths: Truths) -> Float[Array, "batch truths anchors"]:
    return size_iou(size(truths.boxes)[:, :, None], jnp.array(level.anchors, float))


def _best_anchors(levels: Sequence[Level], truths: Truths) -> list[Bool[Array, "batch truths anchors"]]:
    """The first wins a tie. Levels that share an anchor, as YOLOv4-tiny's do, each get the truth."""
    distinct = list(dict.fromkeys(anchor for level in levels for anchor in level.anchors))
    best = size_iou(size(truths.boxes)[:, :, None], jnp.array(distinct, float)).argmax(axis=-1, keepdims=True)
    return [best == jnp.array([distinct.index(anchor) for anchor in level.anchors]) for level in levels]


def _in_own_cell(level: Level, truths: Truths, chosen: Bool[Array, "batch truths anchors"]) -> Matches:
    cells = jnp.clip(jnp.floor(centre(truths.boxes / level.stride)).astype(int), 0, jnp.array(level.grid) - 1)
    return Matches.of(level, truths, level.slot_at(cells[:, :, None], jnp.arange(len(level.anchors))), chosen)


def _best_iou(level: Level, truths: Truths) -> Float[Array, "batch slots"]:
    """Of each slot's predicted box, with any truth."""
    ious = iou(level.boxes()[:, None], truths.boxes[:, :, None] / level.stride)
    return jnp.max(ious, axis=1, where=truths.valid[..., None], initial=0)


def _assign_level(level: Level, truths: Truths, limit: float) -> Matches:
    boxes = truths.boxes / level.stride
    ratios = size(boxes)[:, :, None] / (jnp.array(level.anchors) / level.stride)  # (batch, truths, anchors, 2)
    fits = jnp.maximum(ratios, 1 / ratios).max(axis=-1) < limit
    cells, counts = _nearest_cells(centre(boxes), jnp.array(level.grid))
    slots = level.slot_at(cells[..., None, :], jnp.arange(len(level.anchors)))  # (batch, truths, cells, anchors)
    return Matches.of(level, truths, slots, counts[..., None] * fits[:, :, None])


def _nearest_cells(
    centres: Float[Array, "... 2"], grid: Int[Array, "2"]
) -> tuple[Int[Array, "... 3 2"], Int[Array, "... 3"]]:
    """A centre's own cell, its neighbours along x and along y, and how many times each counts."""
    before = (centres % 1 < 0.5) & (centres > 1)
    after = ((grid - centres) % 1 < 0.5) & (grid - centres > 1)
    own = jnp.floor(centres).astype(int)
    cells = own[..., None, :] + jnp.array([[0, 0], [1, 0], [0, 1]]) * jnp.where(before, -1, 1)[..., None, :]
    # On a cell's edge both tests pass, and the reference's "next" cell is the own cell once more.
    on_edge = centres % 1 == 0
    own_count = 1 + (after & on_edge).sum(axis=-1, keepdims=True)
    return jnp.clip(cells, 0, grid - 1), jnp.concatenate([own_count, before | (after & ~on_edge)], axis=-1)
