"""The geometry of one sample. Mosaic, zoom, shift, rotation, shear and flips are all values of one Layout.

Four tiles lie in a scene, and a camera maps the scene to the output. Points are (x, y); pixel i covers [i, i + 1).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from yolo_jax.config import Augment
from yolo_jax.ops import Truths, area, size

# Whether each tile lies after the cut in x and in y: top left, top right, bottom left, bottom right.
QUADRANTS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])

# YOLOv5's test of whether enough of a box is left to learn from.
MIN_SIDE, MAX_ASPECT, MIN_VISIBLE = 2.0, 100.0, 0.1


class Layout(NamedTuple):
    scales: Float[Array, "4 2"]  # scene = tile's pixel × scale + offset
    offsets: Float[Array, "4 2"]
    cut: Float[Array, "2"]  # where the four quadrants meet; a tile shows only in its own
    extent: Float[Array, "2"]  # the scene runs from (0, 0) to here
    camera: Float[Array, "2 2"]  # output = camera @ scene + shift
    shift: Float[Array, "2"]

    def windows(self, sizes: Int[Array, "4 2"]) -> tuple[Float[Array, "4 2"], Float[Array, "4 2"]]:
        """The corners of the part of the scene that each tile covers."""
        low = jnp.maximum(self.offsets, jnp.where(QUADRANTS, self.cut, 0))
        high = jnp.minimum(self.offsets + sizes * self.scales, jnp.where(QUADRANTS, self.extent, self.cut))
        return low, high


def draw_layout(
    key: Array, sizes: Int[Array, "4 2"], output_size: int, settings: Augment, mosaic_rate: Float[Array, ""] | float
) -> Layout:
    """YOLOv5's distribution, for tiles of (width, height) `sizes`. Without Mosaic, the first tile is shown alone."""
    u = jax.random.uniform(key, (11,))
    is_mosaic, flipped = u[0] < mosaic_rate, u[1:3] < jnp.array([settings.flip, settings.flip_vertical])
    cut, translate, shear, (zoom, angle) = jnp.split(2 * u[3:] - 1, 4)  # each in (−1, 1)

    extent = jnp.full(2, 2.0 * output_size)
    scales = jnp.full((4, 2), output_size) / sizes.max(axis=1, keepdims=True)
    cut = jnp.floor((1 + cut / 2) * output_size)
    touching_the_cut = cut - (1 - QUADRANTS) * sizes * scales
    centred = jnp.floor((extent - sizes * scales) / 2)

    zoom, angle = 1 + settings.scale * zoom, jnp.radians(settings.rotate * angle)
    shear = jnp.tan(jnp.radians(settings.shear * shear))
    rotation = jnp.array([[jnp.cos(angle), jnp.sin(angle)], [-jnp.sin(angle), jnp.cos(angle)]])
    camera = jnp.where(flipped, -zoom, zoom)[:, None] * (rotation + shear[:, None] * rotation[::-1])
    middle = (0.5 + settings.translate * translate) * output_size  # where the scene's centre lands
    return Layout(
        scales=scales,
        offsets=jnp.where(is_mosaic, touching_the_cut, centred),
        cut=jnp.where(is_mosaic, cut, extent),
        extent=extent,
        camera=camera,
        shift=middle - transform(camera, extent / 2),
    )


def place_truths(
    truths: Truths, tiles: Int[Array, "capacity"], sizes: Int[Array, "4 2"], layout: Layout, output_size: int
) -> Truths:
    """Move truths from their tiles' pixels to the output's. One that is too little in view becomes padding."""
    low, high = layout.windows(sizes)
    corners = truths.boxes.reshape(-1, 2, 2) * layout.scales[tiles, None] + layout.offsets[tiles, None]
    in_scene = jnp.clip(corners, low[tiles, None], high[tiles, None]).reshape(-1, 4)
    corners = transform(layout.camera, in_scene[:, [[0, 1], [2, 1], [0, 3], [2, 3]]]) + layout.shift
    boxes = jnp.clip(jnp.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=-1), 0, output_size)
    whole_area = area(in_scene) * jnp.abs(jnp.linalg.det(layout.camera))
    valid = truths.valid & (size(in_scene) > 0).all(axis=-1) & _enough_is_left(boxes, whole_area)
    return Truths(jnp.where(valid[:, None], boxes, 0), truths.labels, valid)


def transform(matrix: Float[Array, "2 2"], points: Float[Array, "... 2"]) -> Float[Array, "... 2"]:
    """Not a matrix product, which accelerators would round to a few bits: whole pixels, at these magnitudes."""
    return points[..., :1] * matrix[:, 0] + points[..., 1:] * matrix[:, 1]


def _enough_is_left(boxes: Float[Array, "n 4"], whole_area: Float[Array, "n"]) -> Bool[Array, "n"]:
    short, long = size(boxes).min(axis=-1), size(boxes).max(axis=-1)
    return (short > MIN_SIDE) & (long < MAX_ASPECT * short) & (area(boxes) > MIN_VISIBLE * whole_area)
