"""MixUp, CutMix and Cutout, on finished samples. The labels are a detector's boxes or a classifier's class shares."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from yolo_jax.config import DARKNET_GREY
from yolo_jax.ops import Truths, area, from_centre, size

Rectangle = Float[Array, "4"]  # (x1, y1, x2, y2), in whole pixels

# A box keeps its label if this much of it still shows.
MIN_SHARE, MIN_SIDE = 0.25, 1.0


class Labelled(NamedTuple):
    image: Float[Array, "height width 3"]  # in [0, 1]
    labels: Any  # Truths, or Float[Array, "classes"] that add up to 1


def mixup(key: Array, first: Labelled, second: Labelled, alpha: float = 32.0) -> Labelled:
    """Zhang et al., 2018: a blend with a weight from Beta(α, α). Boxes are joined, unless their image is too faint."""
    weight = jax.random.beta(key, alpha, alpha)
    image = weight * first.image + (1 - weight) * second.image
    if not isinstance(first.labels, Truths):
        return Labelled(image, weight * first.labels + (1 - weight) * second.labels)
    pairs = (first.labels, weight), (second.labels, 1 - weight)
    return Labelled(image, _joined(*(each._replace(valid=each.valid & (share >= MIN_SHARE)) for each, share in pairs)))


def cutmix(key: Array, first: Labelled, second: Labelled) -> Labelled:
    """Yun et al., 2019: a rectangle of `first`, of a uniform share of the area before clipping, shows `second`."""
    share_key, place_key = jax.random.split(key)
    rectangle = _draw_rectangle(place_key, jnp.sqrt(jax.random.uniform(share_key)), first.image)
    inside = _inside(rectangle, first.image)
    image = jnp.where(inside, second.image, first.image)
    if isinstance(first.labels, Truths):
        return Labelled(image, _joined(_around(first.labels, rectangle), _within(second.labels, rectangle)))
    return Labelled(image, first.labels + inside.mean() * (second.labels - first.labels))


def cutout(key: Array, sample: Labelled, side: float = 0.5) -> Labelled:
    """DeVries and Taylor, 2017: a square of `side` times the image's, centred anywhere, is made grey."""
    rectangle = _draw_rectangle(key, side, sample.image)
    image = jnp.where(_inside(rectangle, sample.image), DARKNET_GREY / 255, sample.image)
    return Labelled(image, _around(sample.labels, rectangle) if isinstance(sample.labels, Truths) else sample.labels)


def _draw_rectangle(key: Array, side: Float[Array, ""] | float, image: Array) -> Rectangle:
    extent = jnp.array(image.shape[1::-1], float)
    return jnp.clip(
        jnp.round(from_centre(extent * jax.random.uniform(key, (2,)), extent * side)), 0, jnp.tile(extent, 2)
    )


def _inside(rectangle: Rectangle, image: Array) -> Bool[Array, "height width 1"]:
    rows, columns = jnp.arange(image.shape[0])[:, None, None], jnp.arange(image.shape[1])[:, None]
    return ((columns >= rectangle[0]) & (columns < rectangle[2])) & ((rows >= rectangle[1]) & (rows < rectangle[3]))


def _within(truths: Truths, rectangle: Rectangle) -> Truths:
    boxes = _clipped(truths.boxes, rectangle)
    return _still_showing(truths, boxes, area(boxes))


def _around(truths: Truths, rectangle: Rectangle) -> Truths:
    """A box shrinks to the hull of what the rectangle leaves, so only where that covers a whole side."""
    boxes = truths.boxes
    reached = jnp.concatenate([rectangle[:2] <= boxes[:, :2], rectangle[2:] >= boxes[:, 2:]], axis=-1)
    spans_other_axis = jnp.tile((reached[:, :2] & reached[:, 2:])[:, ::-1], 2)
    opposite_edges = _clipped(jnp.roll(rectangle, 2), boxes)
    hull = jnp.where(reached & spans_other_axis, opposite_edges, boxes)
    return _still_showing(truths, hull, area(boxes) - area(_clipped(boxes, rectangle)))


def _clipped(boxes: Float[Array, "*#n 4"], limits: Float[Array, "*#n 4"]) -> Float[Array, "*n 4"]:
    return jnp.clip(boxes, jnp.tile(limits[..., :2], 2), jnp.tile(limits[..., 2:], 2))


def _still_showing(truths: Truths, boxes: Float[Array, "n 4"], showing: Float[Array, "n"]) -> Truths:
    enough = (showing >= MIN_SHARE * area(truths.boxes)) & (size(boxes) > MIN_SIDE).all(axis=-1)
    return Truths(boxes, truths.labels, truths.valid & enough)


def _joined(*truths: Truths) -> Truths:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *truths)
