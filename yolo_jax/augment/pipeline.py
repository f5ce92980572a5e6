"""From decoded images to one training sample."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from yolo_jax.augment.colour import draw_darknet_colours, jitter_hsv, turn_hsv
from yolo_jax.augment.layout import Layout, Visibility, place_truths
from yolo_jax.augment.placement import draw_crop, draw_layout
from yolo_jax.augment.resample import resample
from yolo_jax.config import DARKNET_GREY, Augment
from yolo_jax.ops import Truths

DARKNET_VISIBILITY = Visibility(min_side=1.0, max_aspect=float("inf"), min_share=0.0)
MEAN_STEP = 8  # pixels between those that make an image's mean colour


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
    needed = Visibility() if settings.kind == "yolov5" else DARKNET_VISIBILITY
    image = _render(colour_key, canvases, sample, layout, settings, size)
    return image, place_truths(sample.truths, sample.tiles, sizes, layout, size, needed)


def augment_classified(
    key: Array, canvases: Canvases, sample: Sample, settings: Augment, size: int
) -> tuple[Float[Array, "size size 3"], Int[Array, ""]]:
    """A random crop in [0, 1], and its image's class."""
    layout_key, colour_key = jax.random.split(key)
    layout = draw_crop(layout_key, canvases.sizes[sample.images[0]], size, settings)
    return _render(colour_key, canvases, sample, layout, settings, size), sample.truths.labels[0]


def _render(
    key: Array, canvases: Canvases, sample: Sample, layout: Layout, settings: Augment, size: int
) -> Float[Array, "size size 3"]:
    upright, recoloured = settings.rotate == settings.shear == 0, settings.hue or settings.saturation or settings.value
    draw = partial(
        resample, canvases.pixels, sample.images, canvases.sizes[sample.images], layout, size, upright=upright
    )
    if settings.kind == "yolov5":
        return jitter_hsv(key, draw() / 255, settings) if recoloured else draw() / 255

    # Darknet augments the four images apart, so each has its own fill and its own change of colour.
    by_quadrant = partial(layout.by_quadrant, output_size=size, upright=upright)
    fill = by_quadrant(_mean_colours(canvases)[sample.images]) if settings.kind == "yolov4" else DARKNET_GREY
    image = draw(fill=fill) / 255
    return turn_hsv(image, by_quadrant(draw_darknet_colours(key, 4, settings))) if recoloured else image


def _mean_colours(canvases: Canvases) -> Float[Array, "pool 3"]:
    places = jnp.arange(0, canvases.pixels.shape[1], MEAN_STEP)
    columns, rows = (places < canvases.sizes[:, axis, None] for axis in (0, 1))
    filled = rows[:, :, None, None] & columns[:, None, :, None]
    return jnp.mean(canvases.pixels[:, ::MEAN_STEP, ::MEAN_STEP], axis=(1, 2), where=filled)
