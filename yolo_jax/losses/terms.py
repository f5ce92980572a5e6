"""What a loss gives: named terms, each a total and a count, so that means can be taken over many devices."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.models import Level
from yolo_jax.ops import Truths


class Term(NamedTuple):
    """Worth the sum of total / max(count, 1) over its parts, such as a head's levels. Gains are inside the total."""

    total: Float[Array, "*parts"]
    count: Float[Array, "*parts"]  # type: ignore[assignment]  # hides tuple.count


# One that has a parameter named `progress` also gets the share of the run that is done.
DetectionLoss = Callable[[Sequence[Level], Truths], Mapping[str, Term]]


def per_image(totals: Sequence[Mapping[str, Float[Array, ""]]], images: int) -> dict[str, Term]:
    """Darknet's reduction: each term is summed over slots and levels, and averaged over images."""
    return {
        name: Term(jnp.sum(jnp.array([level[name] for level in totals])), jnp.array(images, float))
        for name in totals[0]
    }


def reduce_terms(terms: Mapping[str, Term], axis_name: str | None = None) -> dict[str, Float[Array, ""]]:
    """Each term's value over the whole mini-batch, which lies on the devices of `axis_name`."""
    if axis_name is not None:
        terms = jax.lax.psum(dict(terms), axis_name)
    return {
        name: jnp.sum(term.total / jnp.maximum(jax.lax.stop_gradient(term.count), 1)) for name, term in terms.items()
    }
