"""From decoded images to one training sample."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from yolo_jax.augment.colour import jitter_hsv
from yolo_jax.augment.layout import draw_layout, place_truths
from yolo_jax.augment.resample import resample
from yolo_jax.config import Augment
from yolo_jax.ops import Truths


class Canvases(NamedTuple):
    """The images that a device's samples are made from. Each fills the top-left corner of its canvas."""

    pixels: UInt8[Array, "*pool side side 3"]
    sizes: Int[Array, "*pool 2"]  # (width, height) of the filled part


class Sample(NamedTuple):
    """What one sample is made of: its own image, three partners, and the labels of all four."""

    images: Int[Array, "*batch 4"]  # positions among the Canvases
    truths: Truths  # in the pixels of their own canvases
    tiles: Int[Array, "*batch capacity"]  # which of the four images each truth lies on


def augment(
    key: Array, canvases: Canvases, sample: Sample, progress: Float[Array, ""] | float, settings: Augment, size: int
) -> tuple[Float[Array, "size size 3"], Truths]:
    """An image in [0, 1] and its truths. `progress` runs from 0 to 1 over the run."""
    layout_key, colour_key = jax.random.split(key)
    sizes = canvases.sizes[sample.images]
    layout = draw_layout(
        layout_key, sizes, size, settings, jnp.where(progress < settings.mosaic_until, settings.mosaic, 0)
    )
    upright = settings.rotate == settings.shear == 0
    image = resample(canvases.pixels, sample.images, sizes, layout, size, upright=upright) / 255
    if settings.hue or settings.saturation or settings.value:
        image = jitter_hsv(colour_key, image, settings)
    return image, place_truths(sample.truths, sample.tiles, sizes, layout, size)
