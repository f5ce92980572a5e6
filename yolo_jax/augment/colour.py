"""Colour jitter."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.config import Augment

Image = Float[Array, "height width 3"]


def jitter_hsv(key: Array, image: Image, settings: Augment) -> Image:
    limits = jnp.array([settings.hue, settings.saturation, settings.value])
    return scale_hsv(image, 1 + limits * jax.random.uniform(key, (3,), minval=-1))


def scale_hsv(image: Image, gains: Float[Array, "3"]) -> Image:
    """Multiply the hue (round the circle), saturation and value (both clipped) of an RGB image in [0, 1]."""
    red, green, blue = jnp.unstack(image, axis=-1)
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    lead = jnp.where(
        value == red, green - blue, jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )

    hue = _wrap(lead / jnp.maximum(chroma, 1e-12)) * gains[0]  # in sixths of the circle
    saturation = jnp.minimum(chroma / jnp.maximum(value, 1e-12) * gains[1], 1)
    value = jnp.minimum(value * gains[2], 1)

    phases = (_wrap(hue + start) for start in (5, 3, 1))
    return jnp.stack([value * (1 - saturation * jnp.clip(jnp.minimum(k, 4 - k), 0, 1)) for k in phases], axis=-1)


def _wrap(sixths: Array) -> Array:
    return sixths - 6 * jnp.floor(sixths / 6)  # `%` is a slow library call on CPUs
