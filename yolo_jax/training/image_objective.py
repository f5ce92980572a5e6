"""What the pure halves of the two tasks share."""

import abc
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array, Float, Key

from yolo_jax.augment import hide_objects
from yolo_jax.config import Augment
from yolo_jax.layers.arrays import Images


@dataclass(frozen=True)
class ImageObjective(abc.ABC):
    model: nn.Module
    augmentation: Augment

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
    def _seen(self, outputs: Any, targets: Any) -> Float[Array, ""]:
        """How much the model makes out in the images, summed over them."""
