"""The one box format: (x1, y1, x2, y2), with x1 ≤ x2 and y1 ≤ y2."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Truths(NamedTuple):
    """Labelled boxes in input pixels, padded to a fixed capacity. Padding may hold any finite value."""

    boxes: Float[Array, "*batch capacity 4"]
    labels: Int[Array, "*batch capacity"]
    valid: Bool[Array, "*batch capacity"]


def size(boxes: Float[Array, "... 4"]) -> Float[Array, "... 2"]:
    return boxes[..., 2:] - boxes[..., :2]


def centre(boxes: Float[Array, "... 4"]) -> Float[Array, "... 2"]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Float[Array, "... 4"]) -> Float[Array, "..."]:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def enclosing(a: Float[Array, "... 4"], b: Float[Array, "... 4"]) -> Float[Array, "... 4"]:
    """The smallest box that holds both."""
    return jnp.concatenate([jnp.minimum(a[..., :2], b[..., :2]), jnp.maximum(a[..., 2:], b[..., 2:])], axis=-1)


def from_centre(centres: Float[Array, "... 2"], sizes: Float[Array, "... 2"]) -> Float[Array, "... 4"]:
    return jnp.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)
