"""What a part of a loss, or a whole one, may do besides its job: see the run's progress, keep state, and report.

- A parameter named `progress` gets the share of the run that is done, and one named `state` the part's state.
- A part with state has the attributes `initial_state` and `update(state, means)`. `means` holds the mean of each of its
  statistics over the whole update, on all devices.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Part = TypeVar("Part", bound=Callable[..., Any])
Means = Mapping[str, Float[Array, ""]]

GIVEN = ("progress", "state")  # by the trainer


def with_state(initial_state: Any, update: Callable[[Any, Means], Any]) -> Callable[[Part], Part]:
    """Gives a function state. A class can simply have the two attributes."""

    def mark(part: Part) -> Part:
        vars(part).update(initial_state=initial_state, update=update)
        return part

    return mark


def attribute(part: Any, name: str, default: Any = None) -> Any:
    """Also of the function inside a functools.partial."""
    if isinstance(part, functools.partial) and not hasattr(part, name):
        return attribute(part.func, name, default)
    return getattr(part, name, default)


def initial_state(part: Any) -> Any:
    """A pytree of arrays; an empty one if the part keeps no state."""
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), attribute(part, "initial_state", {}))


def call_part(part: Callable[..., Any], *arguments: Any, progress: Float[Array, ""] | float, state: Any) -> Any:
    """With those of the two keywords that it asks for."""
    asked = inspect.signature(part).parameters
    return part(*arguments, **{name: x for name, x in zip(GIVEN, (progress, state), strict=True) if name in asked})


def next_state(part: Any, state: Any, means: Means) -> Any:
    """A mean of nothing, as in an update with no objects, is NaN. What depends on it stays as it was."""
    if not jax.tree.leaves(state):
        return state
    empty = jnp.isnan(jnp.array(list(means.values()))).any()
    return jax.tree.map(
        lambda old, new: jnp.where(empty & jnp.isnan(new), old, new).astype(old.dtype).reshape(old.shape),
        state,
        attribute(part, "update")(state, means),
    )
