"""Batch normalisation, with its running statistics as explicit state in the `batch_stats` collection."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from yolo_jax.layers.arrays import Features, PerChannel
from yolo_jax.layers.convolution import Convolution


class Moments(NamedTuple):
    mean: PerChannel
    variance: PerChannel
    values: Int[Array, ""] | int  # how many lie behind them


class BatchNorm(nn.Module):
    """Ioffe and Szegedy, 2015. In training, the statistics cover the whole mini-batch on all devices of `axis_name`."""

    epsilon: float = 1e-3
    momentum: float = 0.97  # the weight of the old running value
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Features, *, train: bool, conv: Convolution | None = None) -> Features:
        """`conv` is the convolution that made `x`, if one did."""
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "variance", jnp.ones, shape)

        mean, variance = running_mean.value, running_variance.value
        if self.is_initializing():
            self._memory(x, conv)
        elif train:
            (mean, variance, _), tracked = self._moments(x.astype(jnp.float32), conv)
            unbiased = tracked.variance * (tracked.values / jnp.maximum(tracked.values - 1, 1))
            running_mean.value += (1 - self.momentum) * (tracked.mean - running_mean.value)
            running_variance.value += (1 - self.momentum) * (unbiased - running_variance.value)
        gain = scale * jax.lax.rsqrt(variance + self.epsilon)
        return (x * gain + (bias - mean * gain)).astype(x.dtype)  # so the backward pass needs no centred copy of x

    @nn.nowrap
    def _memory(self, x: Features, conv: Convolution | None) -> Any:
        """Declares what a norm remembers of earlier mini-batches."""

    @nn.nowrap
    def _moments(self, x: Features, conv: Convolution | None) -> tuple[Moments, Moments]:
        """Those to normalise by, and those that the running statistics follow."""
        own = batch_moments(x, self.axis_name)
        return own, own


def batch_moments(x: Features, axis_name: str | None) -> Moments:
    """Variances are centred before they are pooled: in float32, E[x²] − E[x]² can be negative."""
    mean = x.mean(axis=(0, 1, 2))
    # The variance is stationary in the mean, so that path's gradient is zero and needn't be computed.
    variance = jnp.square(x - jax.lax.stop_gradient(mean)).mean(axis=(0, 1, 2))
    values = math.prod(x.shape[:-1])
    if axis_name is None:
        return Moments(mean, variance, values)
    means, variances = jax.lax.all_gather(jnp.stack([mean, variance]), axis_name, axis=1)
    return Moments(means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0), values * len(means))
