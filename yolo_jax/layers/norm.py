"""Batch normalisation, with its running statistics as explicit state in the `batch_stats` collection."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Features = Float[Array, "batch height width channels"]
PerChannel = Float[Array, "channels"]


class BatchNorm(nn.Module):
    """Ioffe and Szegedy, 2015. In training, the statistics cover the whole mini-batch on all devices of `axis_name`."""

    epsilon: float
    momentum: float  # the weight of the old running value
    axis_name: str | None = None

    @nn.compact
    def __call__(
        self, x: Features, *, train: bool, conv_input: Features | None = None, kernel: Array | None = None
    ) -> Features:
        """Every norm is shown the input and kernel of the conv that made `x`. This one needs neither."""
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "variance", jnp.ones, shape)

        mean, variance = running_mean.value, running_variance.value
        if train and not self.is_initializing():
            mean, variance, count = batch_moments(x.astype(jnp.float32), self.axis_name)
            unbiased = variance * (count / max(count - 1, 1))
            running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
            running_variance.value += (1 - self.momentum) * (unbiased - running_variance.value)
        return ((x - mean) * (scale * jax.lax.rsqrt(variance + self.epsilon)) + bias).astype(x.dtype)


def batch_moments(x: Features, axis_name: str | None) -> tuple[PerChannel, PerChannel, int]:
    """Mean, variance, and the number of values behind them.

    Variances are centred before they are pooled: in float32, E[x²] − E[x]² can be negative.
    """
    mean = x.mean(axis=(0, 1, 2))
    # The variance is stationary in the mean, so that path's gradient is zero and needn't be computed.
    variance = jnp.square(x - jax.lax.stop_gradient(mean)).mean(axis=(0, 1, 2))
    count = math.prod(x.shape[:-1])
    if axis_name is None:
        return mean, variance, count
    means, variances = jax.lax.all_gather(jnp.stack([mean, variance]), axis_name, axis=1)
    return means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0), count * len(means)
