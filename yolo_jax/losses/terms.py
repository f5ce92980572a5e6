"""What a loss gives: named terms, each a total and a count, so that means can be taken over many devices."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class Term(NamedTuple):
    """Worth the sum of total / max(count, 1) over its parts, such as a head's levels. Gains are inside the total."""

    total: Float[Array, "*parts"]
    count: Float[Array, "*parts"]  # type: ignore[assignment]  # hides tuple.count


class Statistic(NamedTuple):
    """A mean that is logged, and handed to the `update` of whoever reported it. It is no part of the loss."""

    total: Float[Array, ""]
    count: Float[Array, ""]  # type: ignore[assignment]


# From (levels, truths). It may also take `progress` and `state`: see `parts.py`.
DetectionLoss = Callable[..., Mapping[str, Term | Statistic]]


def per_image(totals: Sequence[Mapping[str, Float[Array, ""]]], images: int) -> dict[str, Term]:
    """Darknet's reduction: each term is summed over slots and levels, and averaged over images."""
    return {
        name: Term(jnp.sum(jnp.array([level[name] for level in totals])), jnp.array(images, float))
        for name in totals[0]
    }


def reduce_terms(terms: Mapping[str, Term | Statistic], axis_name: str | None = None) -> dict[str, Float[Array, ""]]:
    """Each Term's value over the whole mini-batch, which lies on the devices of `axis_name`."""
    terms = {name: term for name, term in terms.items() if not isinstance(term, Statistic)}
    if axis_name is not None:
        terms = jax.lax.psum(terms, axis_name)
    return {
        name: jnp.sum(term.total / jnp.maximum(jax.lax.stop_gradient(term.count), 1)) for name, term in terms.items()
    }


def statistics_among(terms: Mapping[str, Term | Statistic]) -> dict[str, Statistic]:
    """As float scalars with no gradient."""
    statistics = {name: each for name, each in terms.items() if isinstance(each, Statistic)}
    return jax.tree.map(lambda x: jax.lax.stop_gradient(jnp.sum(x, dtype=float)), statistics)


def means_of(terms: Mapping[str, Term | Statistic]) -> dict[str, Float[Array, ""]]:
    """Of the Statistics among them. A mean of nothing is NaN."""
    return {name: total / jnp.where(count, count, jnp.nan) for name, (total, count) in statistics_among(terms).items()}
