"""The arithmetic in a traced model."""

import math

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params


def count_flops(program: Jaxpr) -> float:
    """Of its convolutions and matrix products. A multiplication and its addition are two."""
    return sum(map(_flops, program.eqns))


def _flops(step: JaxprEqn) -> float:
    if step.primitive.name in ("conv_general_dilated", "dot_general"):
        left, right, result = (each.aval.shape for each in (*step.invars, *step.outvars))  # type: ignore[attr-defined]
        axes = step.params["dimension_numbers"]
        summed = [left[i] for i in axes[0][0]] if len(axes) == 2 else [right[i] for i in axes.rhs_spec[1:]]
        return 2 * math.prod(result) * math.prod(summed)
    if step.params.get("branches_platforms"):  # the last is the plain form; a CPU's may multiply by zeros
        return count_flops(step.params["branches"][-1].jaxpr)
    return step.params.get("length", 1) * max(map(count_flops, jaxprs_in_params(step.params)), default=0)
