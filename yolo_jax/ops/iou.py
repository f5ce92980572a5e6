"""The IoU family. Each function broadcasts its two arguments, so `iou(a[:, None], b[None])` gives all pairs.

Values and gradients are finite for boxes with no area.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from yolo_jax.ops.boxes import area

EPSILON = 1e-7

Boxes = Float[Array, "*#pairs 4"]
PerPair = Float[Array, "*pairs"]


def iou(a: Boxes, b: Boxes) -> PerPair:
    """Intersection over union."""
    intersection, union = _intersection_and_union(a, b)
    return intersection / union


def size_iou(a: Float[Array, "*#pairs 2"], b: Float[Array, "*#pairs 2"]) -> PerPair:
    """The IoU of boxes of these (width, height) with one centre. NumPy arrays stay NumPy arrays."""
    smaller = (np if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else jnp).minimum(a, b)
    intersection = smaller[..., 0] * smaller[..., 1]
    return intersection / (a[..., 0] * a[..., 1] + b[..., 0] * b[..., 1] - intersection + EPSILON)


def giou(a: Boxes, b: Boxes) -> PerPair:
    """IoU less the empty share of the enclosing box (Rezatofighi et al., 2019)."""
    intersection, union = _intersection_and_union(a, b)
    width, height = _enclosing_sides(a, b)
    enclosing = width * height + EPSILON
    return intersection / union - (enclosing - union) / enclosing


def diou(a: Boxes, b: Boxes, *, exponent: float = 1.0) -> PerPair:
    """IoU − (ρ²/c²)^exponent, for centre distance ρ and enclosing diagonal c (Zheng et al., 2020).

    The paper's exponent is 1; Darknet's NMS uses 0.6.
    """
    width, height = _enclosing_sides(a, b)
    dx, dy = ((a[..., axis] + a[..., axis + 2] - b[..., axis] - b[..., axis + 2]) / 2 for axis in (0, 1))
    penalty = (dx**2 + dy**2) / (width**2 + height**2 + EPSILON)
    return iou(a, b) - (penalty if exponent == 1 else penalty**exponent)


def ciou(a: Boxes, b: Boxes) -> PerPair:
    """DIoU − α·v, where v compares the aspect ratios (Zheng et al., 2020). α is a constant for gradients."""
    v = 4 / jnp.pi**2 * (_aspect_angle(a) - _aspect_angle(b)) ** 2
    alpha = jax.lax.stop_gradient(v / (jnp.maximum(1 - iou(a, b), 0) + v + EPSILON))
    return diou(a, b) - alpha * v


def _intersection_and_union(a: Boxes, b: Boxes) -> tuple[PerPair, PerPair]:
    width, height = (
        jnp.maximum(jnp.minimum(a[..., axis + 2], b[..., axis + 2]) - jnp.maximum(a[..., axis], b[..., axis]), 0)
        for axis in (0, 1)
    )
    intersection = width * height
    return intersection, area(a) + area(b) - intersection + EPSILON


def _enclosing_sides(a: Boxes, b: Boxes) -> tuple[PerPair, PerPair]:
    width, height = (
        jnp.maximum(a[..., axis + 2], b[..., axis + 2]) - jnp.minimum(a[..., axis], b[..., axis]) for axis in (0, 1)
    )
    return width, height


def _aspect_angle(boxes: Boxes) -> PerPair:
    return jnp.arctan((boxes[..., 2] - boxes[..., 0]) / (boxes[..., 3] - boxes[..., 1] + EPSILON))
