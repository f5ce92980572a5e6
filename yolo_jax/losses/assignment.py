"""Assigners decide which slots answer for which truths."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from yolo_jax.models import Level
from yolo_jax.ops import Truths, centre, size


class Matches(NamedTuple):
    """One level's positives, padded with weight 0. A slot may appear more than once."""

    slots: Int[Array, "batch matches"]
    weights: Float[Array, "batch matches"]  # how many times a match counts
    boxes: Float[Array, "batch matches 4"]  # targets, in the level's grid cells
    labels: Int[Array, "batch matches"]
    ignored: Bool[Array, "batch slots"] | None = None  # unmatched slots that are not negatives either


# Sees the priors and predictions of all levels, with the gradient stopped. Gives one Matches a level.
Assigner = Callable[[Sequence[Level], Truths], Sequence[Matches]]


def assign_by_side_ratio(levels: Sequence[Level], truths: Truths, *, limit: float = 4.0) -> list[Matches]:
    """YOLOv5's rule: every anchor within `limit` of a truth on both sides, in its cell and the two nearest ones."""
    return [_assign_level(level, truths, limit) for level in levels]


def _assign_level(level: Level, truths: Truths, limit: float) -> Matches:
    boxes = truths.boxes / level.stride
    ratios = size(boxes)[:, :, None] / (jnp.array(level.anchors) / level.stride)  # (batch, truths, anchors, 2)
    fits = (jnp.maximum(ratios, 1 / ratios).max(axis=-1) < limit) & truths.valid[..., None]
    cells, counts = _nearest_cells(centre(boxes), jnp.array(level.grid))

    # (batch, truths, cells, anchors), flattened to (batch, matches)
    slots = level.slot_at(cells[..., None, :], jnp.arange(len(level.anchors)))
    weights = counts[..., None] * fits[:, :, None]
    per_truth = 3 * len(level.anchors)
    return Matches(
        slots=slots.reshape(len(boxes), -1),
        weights=weights.reshape(len(boxes), -1).astype(float),
        boxes=boxes.repeat(per_truth, axis=1),
        labels=truths.labels.repeat(per_truth, axis=1),
    )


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
