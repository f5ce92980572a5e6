"""Self-adversarial training (Bochkovskiy et al., 2020): the network alters its input so as to see less in it."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.layers.arrays import Images
from yolo_jax.models import Level
from yolo_jax.ops import area


def hide_objects(
    images: Images, seen: Callable[[Images], Float[Array, ""]], strength: Float[Array, ""] | float
) -> Images:
    """One step down the gradient of `seen`. Each image changes by `strength` in root mean square, before clipping.

    `seen` runs the model with `train=False`, so no weight and no statistic changes, and images don't affect each other.
    """
    gradient = jax.grad(seen)(images)
    # A new model's gradient can be so small that its square is zero.
    gradient /= jnp.maximum(jnp.abs(gradient).max(axis=(1, 2, 3), keepdims=True), 1e-30)
    typical = jnp.sqrt(jnp.mean(gradient**2, axis=(1, 2, 3), keepdims=True))
    return jnp.clip(images - strength * gradient / jnp.maximum(typical, 1e-6), 0, 1)


def objects_seen(levels: Sequence[Level]) -> Float[Array, ""]:
    """Darknet's: the objectness loss of an image with no objects, each slot weighted by the size of its box."""
    total = jnp.zeros(())
    for level in levels:
        shares = area(jax.lax.stop_gradient(level.boxes())) / (level.grid[0] * level.grid[1])
        total += jnp.sum(jnp.sqrt(jnp.minimum(shares, 1)) * jax.nn.softplus(level.slots[..., 4]))
    return total
