"""Activations, by name."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

MISH_IS_LINEAR = 20.0  # beyond this, in float32


@jax.custom_jvp
def mish(x: Array) -> Array:
    """x·tanh(softplus x) (Misra, 2019). One exponential gives both the value and the derivative."""
    return _mish_and_slope(jnp.asarray(x, jnp.result_type(x, 1.0)))[0]


def _mish_and_slope(x: Array) -> tuple[Array, Array]:
    capped = jnp.minimum(x, MISH_IS_LINEAR).astype(jnp.promote_types(x.dtype, jnp.float32))
    e = jnp.exp(capped)
    n = e * (e + 2)
    inverse = 1 / (n + 2)
    gate = n * inverse  # tanh(softplus x)
    slope = gate + capped * (4 * e * (e + 1) * inverse * inverse)
    return (x * gate).astype(x.dtype), slope.astype(x.dtype)


@mish.defjvp
def _mish_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value, slope = _mish_and_slope(*primals)
    return value, slope * tangents[0]


@jax.custom_jvp
def silu(x: Array) -> Array:
    """x·σ(x) (Elfwing et al., 2018)."""
    return x * jax.nn.sigmoid(x)


@silu.defjvp
def _silu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # σ again, in a form that XLA won't merge with the first: that would keep it in memory until the backward pass.
    x = primals[0].astype(jnp.promote_types(primals[0].dtype, jnp.float32))
    gate = (1 + jnp.tanh(x / 2)) / 2
    return silu(*primals), (gate * (1 + x * (1 - gate))).astype(tangents[0].dtype) * tangents[0]


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": silu,
    "leaky": partial(jax.nn.leaky_relu, negative_slope=0.1),
    "mish": mish,
    "hardswish": jax.nn.hard_swish,
    "relu": jax.nn.relu,
    # The rest are for Darknet's cfgs.
    "linear": lambda x: x,
    "logistic": jax.nn.sigmoid,
    "swish": silu,
    "hard_mish": lambda x: x * jnp.clip(x / 2 + 1, 0, 1),
    "relu6": jax.nn.relu6,
    "relie": partial(jax.nn.leaky_relu, negative_slope=0.01),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": jax.nn.gelu,
    "tanh": jnp.tanh,
}
