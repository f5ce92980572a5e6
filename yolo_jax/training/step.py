"""One weight update, as a plain function: augment, model, loss, gradients, optimiser, moving average."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, Key

from yolo_jax.data.loader import Batch
from yolo_jax.losses import reduce_terms
from yolo_jax.training.optimiser import Optimiser
from yolo_jax.training.task import Objective

Variables = dict[str, Any]


class TrainState(NamedTuple):
    """Everything that a run needs to go on. Every leaf is the same on all devices."""

    step: Int[Array, ""]
    variables: Variables  # `params`, and the norms' statistics
    optimiser: optax.OptState
    average: Variables  # the moving average of `variables`: what is validated and saved


class Measurements(NamedTuple):
    terms: dict[str, Float[Array, ""]]
    gradient_norm: Float[Array, ""]  # before clipping
    rate: Float[Array, ""]
    applied: Bool[Array, ""]  # False if something was not finite


def first_state(variables: Variables, optimiser: Optimiser) -> TrainState:
    return TrainState(jnp.zeros((), jnp.int32), variables, optimiser.init(variables["params"]), variables)


def train_step(
    state: TrainState,
    batch: Batch,
    key: Key[Array, ""],
    *,
    objective: Objective,
    optimiser: Optimiser,
    axis_name: str | None,
) -> tuple[TrainState, Measurements]:
    """`batch` is one device's share, and `key` is the run's. An update that is not finite changes only the step."""
    key, progress = jax.random.fold_in(key, state.step), state.step / optimiser.steps
    gradients, statistics, terms = accumulate_gradients(objective, state.variables, batch, key, progress, axis_name)
    params, optimiser_state = optimiser.update(state.step, gradients, state.optimiser, state.variables["params"])
    variables = {"params": params, **statistics}
    updated = TrainState(
        state.step, variables, optimiser_state, optimiser.average(state.step, state.average, variables)
    )

    gradient_norm = optax.tree.norm(gradients)
    applied = jnp.isfinite(gradient_norm + optax.tree.sum((terms, statistics)))
    kept = optax.tree.where(applied, updated, state)
    return kept._replace(step=state.step + 1), Measurements(terms, gradient_norm, optimiser.rate(state.step), applied)


def accumulate_gradients(
    objective: Objective,
    variables: Variables,
    batch: Batch,
    key: Key[Array, ""],
    progress: Float[Array, ""],
    axis_name: str | None,
) -> tuple[Any, Variables, dict[str, Float[Array, ""]]]:
    """The mean gradient over all mini-batches and devices, the norms' new statistics, and the mean of each term."""
    params, statistics = variables["params"], {name: tree for name, tree in variables.items() if name != "params"}

    def loss(params: Any, statistics: Variables, inputs: Array, targets: Any) -> tuple[Array, Any]:
        outputs, statistics = objective.model.apply(
            {"params": params, **statistics}, inputs, train=True, mutable=list(statistics)
        )
        terms = reduce_terms(objective.loss(outputs, targets), axis_name)
        return optax.tree.sum(terms), (statistics, terms)

    def add_mini_batch(carry: tuple[Any, Variables], mini_batch: tuple[Any, Array]) -> tuple[Any, Any]:
        total, statistics = carry
        inputs, targets = prepare_mini_batch(objective, key, batch.shared, *mini_batch, progress)
        gradients, (statistics, terms) = jax.grad(loss, has_aux=True)(params, statistics, inputs, targets)
        return (optax.tree.add(total, gradients), statistics), terms

    start = optax.tree.zeros_like(params), statistics
    (total, statistics), terms = jax.lax.scan(add_mini_batch, start, (batch.samples, batch.positions))
    gradients = optax.tree.scale(1 / len(batch.positions), total)
    if axis_name is not None:
        # A user's own norm may not pool over devices, and a checkpoint holds only one copy.
        gradients, statistics = jax.lax.pmean((gradients, statistics), axis_name)
    return gradients, statistics, jax.tree.map(jnp.mean, terms)


def prepare_mini_batch(
    objective: Objective,
    key: Key[Array, ""],
    shared: Any,
    samples: Any,
    positions: Int[Array, "samples"],
    progress: Float[Array, ""],
) -> tuple[Array, Any]:
    def prepare(sample: Any, position: Int[Array, ""]) -> tuple[Array, Any]:
        return objective.prepare(jax.random.fold_in(key, position), shared, sample, progress)

    return jax.vmap(prepare)(samples, positions)
