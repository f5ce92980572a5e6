"""Wise-IoU v3 (Tong et al., 2023)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from yolo_jax.losses import Means
from yolo_jax.ops import EPSILON, Boxes, PerPair, centre, enclosing, iou, size


@dataclass(frozen=True)
class WiseIou:
    """Matches of ordinary quality weigh most. What is ordinary is a running mean of 1 − IoU: the state."""

    alpha: float = 1.9
    delta: float = 3.0
    momentum: float = 0.99  # the weight of the old mean

    initial_state = 1.0

    def __call__(self, predicted: Boxes, target: Boxes, state: Float[Array, ""]) -> tuple[PerPair, dict[str, PerPair]]:
        loss = 1 - iou(predicted, target)
        distance = jnp.sum((centre(predicted) - centre(target)) ** 2, axis=-1)
        diagonal = stop_gradient(jnp.sum(size(enclosing(predicted, target)) ** 2, axis=-1))
        outlier = stop_gradient(loss) / state
        focus = outlier / (self.delta * self.alpha ** (outlier - self.delta))
        return focus * jnp.exp(distance / (diagonal + EPSILON)) * loss, {"iou_loss": loss}

    def update(self, state: Float[Array, ""], means: Means) -> Float[Array, ""]:
        return self.momentum * state + (1 - self.momentum) * means["iou_loss"]
