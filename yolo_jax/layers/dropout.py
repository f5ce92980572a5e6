"""Dropout whose masks don't depend on how the mini-batch is spread over devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from yolo_jax.layers.norm import Features


class Dropout(nn.Module):
    """In training, it needs the random stream `dropout`, with the same key on every device of `axis_name`."""

    rate: float
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Features, *, train: bool) -> Features:
        if not train or self.rate == 0:
            return x
        key, first = self.make_rng("dropout"), jax.lax.axis_index(self.axis_name) * len(x) if self.axis_name else 0
        keys = jax.vmap(lambda sample: jax.random.fold_in(key, sample))(first + jnp.arange(len(x)))
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.rate, x.shape[1:]))(keys)
        return jnp.where(kept, x / (1 - self.rate), 0)
