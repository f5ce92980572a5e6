"""Dropout and DropBlock, whose masks don't depend on how the mini-batch is spread over devices.

In training, both need the random stream `dropout`, with the same key on every device of `axis_name`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from yolo_jax.layers.arrays import Features
from yolo_jax.layers.progress import run_progress
from yolo_jax.layers.spatial import max_pool


class Dropout(nn.Module):
    rate: float
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Features, *, train: bool) -> Features:
        if not train or self.rate == 0:
            return x
        kept = _toss(self.make_rng("dropout"), 1 - self.rate, x.shape, self.axis_name)
        return jnp.where(kept, x / (1 - self.rate), 0)


class DropBlock(nn.Module):
    """Ghiasi et al., 2018: each channel of each image loses whole squares. The rate rises from 0 over the run."""

    rate: float  # the share that is dropped at the end
    size: int = 7  # of a square; at most the feature map's
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Features, *, train: bool) -> Features:
        if not train or self.rate == 0:
            return x
        batch, height, width, channels = x.shape
        size = min(self.size, height, width)
        rows, columns = height - size + 1, width - size + 1  # where a whole block fits
        seed_rate = self.rate * run_progress(self) / size**2 * (height * width) / (rows * columns)
        seeds = _toss(self.make_rng("dropout"), seed_rate, (batch, rows, columns, channels), self.axis_name)
        kept = 1 - max_pool(seeds.astype(jnp.float32), size, padding=2 * (size - 1))
        share = jax.lax.pmean(kept.mean(), self.axis_name) if self.axis_name else kept.mean()
        return (x * (kept / jnp.maximum(share, 1e-9))).astype(x.dtype)


def _toss(
    key: Array, probability: Float[Array, ""] | float, shape: tuple[int, ...], axis_name: str | None
) -> Bool[Array, "batch ..."]:
    """Each image's draws come from its position in the whole mini-batch."""
    positions = jnp.arange(shape[0]) + (jax.lax.axis_index(axis_name) * shape[0] if axis_name else 0)
    return jax.vmap(lambda each: jax.random.bernoulli(jax.random.fold_in(key, each), probability, shape[1:]))(positions)
