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

    return functools.partial(marked, initial_state=initial_state, update=update)


def marked(part: Any, **attributes: Any) -> Any:
    """A copy with these attributes. The original may be another variant's too."""
    if isinstance(part, type):
        own = {name: staticmethod(value) if callable(value) else value for name, value in attributes.items()}
        return type(part.__name__, (part,), own | {"__module__": part.__module__})
    copy = functools.update_wrapper(functools.partial(part), part, updated=())
    vars(copy).update(attributes)
    return copy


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
    if (update := attribute(part, "update")) is None:
        raise TypeError("It has an `initial_state`, and no `update(state, means)`.")
    empty = jnp.isnan(jnp.array(list(means.values()))).any()

    def kept(old: Array, new: Array) -> Array:
        if jnp.issubdtype(jnp.result_type(new), jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
            raise TypeError("Its state starts as a whole number, and `update` gives a fraction. Write 0.0 for 0.")
        return jnp.where(empty & jnp.isnan(new), old, new).astype(old.dtype).reshape(old.shape)

    return jax.tree.map(kept, state, update(state, means))
