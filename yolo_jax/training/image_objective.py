"""What the pure halves of the two tasks share."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from yolo_jax.augment import hide_objects
from yolo_jax.config import Augment
from yolo_jax.layers.arrays import Images
from yolo_jax.losses import Means, Statistic
from yolo_jax.losses.diagnosis import gradient_norms


@dataclass(frozen=True)
class ImageObjective(abc.ABC):
    model: nn.Module
    augmentation: Augment
    diagnosing: bool = field(default=False, kw_only=True)
    frozen: tuple[str, ...] = field(default=(), kw_only=True)

    def alter(
        self, key: Key[Array, ""], variables: dict[str, Any], inputs: Images, targets: Any, progress: Float[Array, ""]
    ) -> Images:
        """Self-adversarial training, stronger as the run goes on. A mini-batch that is left alone costs nothing."""
        settings = self.augmentation
        if not settings.sat:
            return inputs

        def seen(images: Images) -> Float[Array, ""]:
            return self._seen(self.model.apply(variables, images, train=False), targets)

        chosen = jax.random.bernoulli(key, settings.sat)
        return jax.lax.cond(
            chosen, lambda: hide_objects(inputs, seen, settings.sat_strength * progress), lambda: inputs
        )

    @abc.abstractmethod
    def loss(self, outputs: Any, targets: Any, progress: Float[Array, ""], state: Any) -> Mapping[str, Any]: ...

    def diagnose(
        self, outputs: Any, targets: Any, progress: Float[Array, ""], state: Any, axis_name: str | None
    ) -> dict[str, Statistic]:
        if not self.diagnosing:
            return {}
        norms = gradient_norms(lambda outputs: self.loss(outputs, targets, progress, state), outputs, axis_name)
        return {f"gradient/{name}": Statistic(norm, jnp.ones(())) for name, norm in norms.items()}

    def first_loss_state(self) -> Any:
        return {}

    def next_loss_state(self, state: Any, means: Means) -> Any:
        return state

    @abc.abstractmethod
    def _seen(self, outputs: Any, targets: Any) -> Float[Array, ""]:
        """How much the model makes out in the images, summed over them."""
