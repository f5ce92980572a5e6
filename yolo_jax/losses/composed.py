"""The frame of the built-in detection losses: four replaceable parts, with their state and their reports."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.losses.assignment import Assigner, Matches
from yolo_jax.losses.box import BoxLoss
from yolo_jax.losses.classes import PerClass, ScoreLoss, cross_entropy, smoothed
from yolo_jax.losses.parts import Means, call_part, initial_state, next_state
from yolo_jax.losses.terms import Statistic, Term
from yolo_jax.models import Level
from yolo_jax.ops import Truths


class Calls:
    """One evaluation of a loss. It hands the parts what they ask for, and gathers their statistics as `role/name`."""

    def __init__(self, parts: Mapping[str, Any], progress: Float[Array, ""] | float, state: Mapping[str, Any]) -> None:
        self._parts, self.progress, self._state = parts, progress, state
        self.statistics: dict[str, Statistic] = {}

    def assign(self, levels: Sequence[Level], truths: Truths) -> Sequence[Matches]:
        matches, report = self._call("assigner", jax.lax.stop_gradient(levels), truths)
        self._gather("assigner", report)
        return jax.lax.stop_gradient(matches)

    def values(self, role: str, predicted: Array, target: Array, weights: Array) -> Array:
        """A box loss's or a score loss's. It reports a value for each pair too, and `weights` mask the padding."""
        values, report = self._call(role, predicted, target)
        shape = predicted.shape[:-1] if role == "box" else predicted.shape
        if jnp.shape(values) != shape:
            raise ValueError(f"It must give a value for each pair, of shape {shape}, and gave {jnp.shape(values)}.")
        for name, each in report.items():
            if jnp.shape(each) not in ((), shape):
                raise ValueError(f"Its report '{name}' must be one number, or have the shape {shape}.")
        weights = jnp.broadcast_to(weights, shape).astype(float)
        totals = {name: jnp.sum(value * weights, where=weights > 0) for name, value in report.items()}
        self._gather(role, {name: Statistic(total, weights.sum()) for name, total in totals.items()})
        return values

    def _call(self, role: str, *arguments: Any) -> tuple[Any, Mapping[str, Any]]:
        result = call_part(self._parts[role], *arguments, progress=self.progress, state=self._state.get(role))
        return result if isinstance(result, tuple) and isinstance(result[-1], Mapping) else (result, {})

    def _gather(self, role: str, report: Mapping[str, Statistic]) -> None:
        for name, (total, count) in report.items():
            before = self.statistics.get(f"{role}/{name}", Statistic(jnp.zeros(()), jnp.zeros(())))
            self.statistics[f"{role}/{name}"] = Statistic(before.total + jnp.sum(total), before.count + jnp.sum(count))


@dataclass(frozen=True)
class ComposedLoss(abc.ABC):
    box_loss: BoxLoss
    assigner: Assigner
    objectness_loss: ScoreLoss
    class_loss: ScoreLoss | None = None  # by default, the cross-entropy that suits the head
    box_gain: float | None = None  # by default, in proportion to the box loss's own
    objectness_gain: float = 1.0
    class_gain: float = 1.0
    label_smoothing: float = 0.0

    trains_lone_class: ClassVar[bool] = True  # whether there is a class term when there is only one class

    def __call__(
        self, levels: Sequence[Level], truths: Truths, progress: Float[Array, ""] | float = 1.0, state: Any = None
    ) -> dict[str, Term | Statistic]:
        calls = self.calls(progress, state)
        return {**self._terms(levels, calls.assign(levels, truths), calls), **calls.statistics}

    @property
    def parts(self) -> dict[str, Callable[..., Any]]:
        roles = {"box": self.box_loss, "assigner": self.assigner, "objectness": self.objectness_loss}
        return roles | ({"class": self.class_loss} if self.class_loss else {})  # type: ignore[return-value]

    @property
    def initial_state(self) -> dict[str, Any]:
        return {role: state for role, part in self.parts.items() if jax.tree.leaves(state := initial_state(part))}

    def update(self, state: dict[str, Any], means: Means) -> dict[str, Any]:
        def own(role: str) -> Means:
            return {name.partition("/")[2]: mean for name, mean in means.items() if name.startswith(f"{role}/")}

        return {role: next_state(self.parts[role], state[role], own(role)) for role in state}

    def calls(self, progress: Float[Array, ""] | float = 1.0, state: Any = None) -> Calls:
        return Calls(self.parts, progress, state or self.initial_state)

    def _class_losses(
        self, level: Level, logits: PerClass, targets: PerClass, weights: Float[Array, "batch matches"], calls: Calls
    ) -> Float[Array, "batch matches"]:
        """Summed over the classes."""
        if self.class_loss is None:
            return cross_entropy(logits, targets, self.label_smoothing, softmax=level.softmax)
        if level.softmax:
            raise ValueError("A class loss scores each class alone, and this head has a softmax over them.")
        return calls.values("class", logits, smoothed(targets, self.label_smoothing), weights[..., None]).sum(axis=-1)

    @abc.abstractmethod
    def _terms(self, levels: Sequence[Level], matches: Sequence[Matches], calls: Calls) -> dict[str, Term]: ...
