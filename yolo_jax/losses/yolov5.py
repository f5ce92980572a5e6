"""YOLOv5's detection loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from optax.losses import sigmoid_binary_cross_entropy

from yolo_jax.losses.assignment import Assigner, Matches, assign_by_side_ratio
from yolo_jax.losses.box import BoxLoss, ciou_loss, default_gain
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
        matched = matches.weights > 0
        raw = jax.vmap(lambda slots, chosen: slots[chosen])(level.slots, matches.slots)
        predicted = level.decode(raw, matches.slots)
        # Padding gets a harmless target: a weight of 0 would not stop a NaN in a box loss's gradient.
        target = jnp.where(matched[..., None], matches.boxes, jnp.array([0.0, 0.0, 1.0, 1.0]))
        box = self.box_loss(predicted, target)
        chex.assert_shape(box, matched.shape, custom_message="A box loss gives one value for each pair of boxes.")
        quality = jnp.where(matched, ciou(jax.lax.stop_gradient(predicted), target), 0)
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
        target = (
            jax.nn.one_hot(matches.labels, logits.shape[-1]) * (1 - self.label_smoothing) + self.label_smoothing / 2
        )
        return sigmoid_binary_cross_entropy(logits, target).mean(axis=-1)


def _objectness_term(level: Level, matches: Matches, quality: Float[Array, "batch matches"]) -> Term:
    """The target is a match's CIoU, and 0 elsewhere. In a shared slot the best match sets it, on every backend."""
    logits = level.slots[..., 4]

    def per_slot(values: Float[Array, "batch matches"]) -> Float[Array, "batch slots"]:
        return jax.vmap(lambda zeros, slots, values: zeros.at[slots].max(values))(
            jnp.zeros_like(logits), matches.slots, values
        )

    counted = (
        jnp.ones_like(logits, bool) if matches.ignored is None else ~matches.ignored | (per_slot(matches.weights) > 0)
    )
    losses = sigmoid_binary_cross_entropy(logits, per_slot(quality))
    return Term(jnp.sum(losses, where=counted), jnp.array(logits.size, float))
