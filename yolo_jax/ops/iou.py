"""The IoU family. Each function broadcasts its two arguments, so `iou(a[:, None], b[None])` gives all pairs.

Values and gradients are finite for boxes with no area.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

EPSILON = 1e-7

Boxes = Float[Array, "*#pairs 4"]
PerPair = Float[Array, "*pairs"]


def iou(a: Boxes, b: Boxes) -> PerPair:
    """Intersection over union."""
    return _Pair.of(a, b).iou


def size_iou(a: Float[Array, "*#pairs 2"], b: Float[Array, "*#pairs 2"]) -> PerPair:
    """The IoU of boxes of these (width, height) with one centre. NumPy arrays stay NumPy arrays."""
    smaller = (np if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else jnp).minimum(a, b)
    intersection = smaller[..., 0] * smaller[..., 1]
    return intersection / (a[..., 0] * a[..., 1] + b[..., 0] * b[..., 1] - intersection + EPSILON)


def giou(a: Boxes, b: Boxes) -> PerPair:
    """IoU less the empty share of the enclosing box (Rezatofighi et al., 2019)."""
    pair = _Pair.of(a, b)
    enclosing = pair.enclosing[0] * pair.enclosing[1] + EPSILON
    return pair.iou - (enclosing - pair.union) / enclosing


def diou(a: Boxes, b: Boxes, *, exponent: float = 1.0) -> PerPair:
    """IoU − (ρ²/c²)^exponent, for centre distance ρ and enclosing diagonal c (Zheng et al., 2020).

    The paper's exponent is 1; Darknet's NMS uses 0.6.
    """
    pair = _Pair.of(a, b)
    return pair.iou - (pair.distance if exponent == 1 else pair.distance**exponent)


def ciou(a: Boxes, b: Boxes) -> PerPair:
    """DIoU − α·v, where v compares the aspect ratios (Zheng et al., 2020). α is a constant for gradients."""
    pair = _Pair.of(a, b)
    # XLA's CPU backend gets `arctan` wrong with 512-bit vectors, and `arctan2` right.
    angles = [jnp.arctan2(width, height + EPSILON) for width, height in pair.sizes]
    v = 4 / jnp.pi**2 * (angles[0] - angles[1]) ** 2
    alpha = jax.lax.stop_gradient(v / (jnp.maximum(1 - pair.iou, 0) + v + EPSILON))
    return pair.iou - pair.distance - alpha * v


class _Pair(NamedTuple):
    """The coordinates are taken apart once, as each slice would cost the gradient a padded copy."""

    iou: PerPair
    union: PerPair
    enclosing: tuple[PerPair, PerPair]  # its width and height
    distance: PerPair  # ρ²/c²
    sizes: list[tuple[Array, Array]]  # each box's width and height

    @classmethod
    def of(cls, a: Boxes, b: Boxes) -> "_Pair":
        (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = (jnp.unstack(jnp.asarray(boxes), axis=-1) for boxes in (a, b))
        axes, sizes = [(ax1, ax2, bx1, bx2), (ay1, ay2, by1, by2)], [(ax2 - ax1, ay2 - ay1), (bx2 - bx1, by2 - by1)]
        across, down = (jnp.maximum(jnp.minimum(a2, b2) - jnp.maximum(a1, b1), 0) for a1, a2, b1, b2 in axes)
        width, height = (jnp.maximum(a2, b2) - jnp.minimum(a1, b1) for a1, a2, b1, b2 in axes)
        dx, dy = ((a1 + a2 - b1 - b2) / 2 for a1, a2, b1, b2 in axes)
        union = math.prod(sizes[0]) + math.prod(sizes[1]) - across * down + EPSILON
        distance = (dx**2 + dy**2) / (width**2 + height**2 + EPSILON)
        return cls(across * down / union, union, (width, height), distance, sizes)
