"""Draw a Layout: one bilinear resampling, straight from the tiles to the output."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from yolo_jax.augment.layout import Layout
from yolo_jax.config import GREY

Pool = UInt8[Array, "pool side side 3"]
Image = Float[Array, "size size 3"]


def resample(
    pool: Pool,
    images: Int[Array, "4"],
    sizes: Int[Array, "4 2"],
    layout: Layout,
    output_size: int,
    *,
    upright: bool,
    fill: Float[Array, "*#size 3"] | float = GREY,
) -> Image:
    """Tile t is the top-left `sizes[t]` of `pool[images[t]]`. The result is in [0, 255], and `fill` where no tile is.

    `upright` promises that the camera neither turns nor shears. Whole rows and columns are then moved at once.
    Either way it ends in a gather of rows, or XLA's CPU backend would do it all again for each use of a pixel.
    """
    x, y = layout.scene_points(output_size, upright=upright)
    right, below = (x >= layout.cut[0]).astype(int), (y >= layout.cut[1]).astype(int)

    def interpolate(scene: Array, axis: int, tile: Array, read: Callable[[Array], Array]) -> Array:
        position = (scene - layout.offsets[tile, axis]) / layout.scales[tile, axis] - 0.5
        first = jnp.floor(position)
        before, after = (read(jnp.clip(first.astype(int) + tap, 0, sizes[tile, axis] - 1)) for tap in (0, 1))
        weight = jnp.expand_dims(position - first, range(position.ndim, before.ndim))
        return before * (1 - weight) + after * weight

    covered = jnp.zeros((), bool)
    for (left, top), (end, bottom) in zip(*layout.windows(sizes), strict=True):
        covered |= ((x >= left) & (x < end)) & ((y >= top) & (y < bottom))

    if not upright:
        tile = 2 * below + right
        pixels = interpolate(
            y, 1, tile, lambda row: interpolate(x, 0, tile, lambda column: pool[images[tile], row, column])
        )
        return jnp.where(covered[..., None], pixels, fill)[jax.lax.optimization_barrier(jnp.arange(output_size))]

    # Rows first: for each output row, the row of the left tile beside that of the right one. Then columns.
    tile = 2 * below + jnp.arange(2)
    strips = interpolate(y, 1, tile, lambda row: pool[images[tile], row])  # (size, 2, side, 3)
    columns = strips.transpose(1, 2, 0, 3)
    halves = interpolate(x, 0, 2 * jnp.arange(2)[:, None] + right, lambda column: columns[right, column])
    return jnp.where(covered[..., None], halves.swapaxes(1, 2), fill)[below[:, 0], jnp.arange(output_size)]
