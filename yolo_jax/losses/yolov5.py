"""YOLOv5's detection loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from optax.losses import sigmoid_binary_cross_entropy

from yolo_jax.losses.assignment import Assigner, Matches, assign_by_side_ratio
from yolo_jax.losses.box import BoxLoss, checked, ciou_loss, default_gain
from yolo_jax.losses.classes import smoothed
from yolo_jax.losses.terms import Term
from yolo_jax.models import Level
from yolo_jax.ops import Truths, ciou


@dataclass(frozen=True)
class Yolov5Loss:
    """Box, objectness and class terms, each a mean within a level and a sum over levels.

    Gains are stated for 3 levels, 80 classes and 640 px, and are scaled to the input as the reference scales them.
    """

    box_loss: BoxLoss = ciou_loss
    assigner: Assigner = assign_by_side_ratio
    box_gain: float | None = None  # by default, the box loss's own
    objectness_gain: float = 1.0
    class_gain: float = 0.5
    level_weights: tuple[float, ...] = (4.0, 1.0, 0.4)  # of objectness
    label_smoothing: float = 0.0

    def __call__(self, levels: Sequence[Level], truths: Truths) -> dict[str, Term]:
        matches = self.assigner(jax.lax.stop_gradient(levels), truths)
        per_level = [self._level_terms(*pair) for pair in zip(levels, matches, strict=True)]
        terms = jax.tree.map(lambda *parts: jnp.stack(parts), *per_level)

        (width, height), stride = levels[0].grid, levels[0].stride
        gains = {
            "box": default_gain(self.box_loss) if self.box_gain is None else self.box_gain,
            "objectness": self.objectness_gain * width * height * (stride / 640) ** 2 * jnp.array(self.level_weights),
            "class": self.class_gain * (levels[0].raw.shape[-1] - 5) / 80,
        }
        return {
            name: Term(terms[name].total * gain * 3 / len(levels), terms[name].count) for name, gain in gains.items()
        }

    def _level_terms(self, level: Level, matches: Matches) -> dict[str, Term]:
        raw, predicted, target = matches.gather(level)
        box, quality = checked(self.box_loss, predicted, target), ciou(jax.lax.stop_gradient(predicted), target)
        count = matches.weights.sum()
        return {
            "box": Term(jnp.sum(box * matches.weights), count),
            "objectness": _objectness_term(level, matches, quality),
            "class": Term(jnp.sum(self._class_loss(raw[..., 5:], matches) * matches.weights), count),
        }

    def _class_loss(
        self, logits: Float[Array, "batch matches classes"], matches: Matches
    ) -> Float[Array, "batch matches"]:
        if logits.shape[-1] == 1:
            return jnp.zeros_like(matches.weights)
        target = smoothed(jax.nn.one_hot(matches.labels, logits.shape[-1]), self.label_smoothing)
        return sigmoid_binary_cross_entropy(logits, target).mean(axis=-1)


def _objectness_term(level: Level, matches: Matches, quality: Float[Array, "batch matches"]) -> Term:
    """The target is a match's CIoU, and 0 elsewhere. In a shared slot the best match sets it, on every backend."""
    losses = sigmoid_binary_cross_entropy(level.slots[..., 4], matches.per_slot(quality, level))
    return Term(jnp.sum(losses, where=matches.counted(level)), jnp.array(losses.size, float))
