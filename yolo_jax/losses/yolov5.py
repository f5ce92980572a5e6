"""YOLOv5's detection loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from yolo_jax.losses.assignment import Assigner, Matches, assign_by_side_ratio
from yolo_jax.losses.box import BoxLoss, ciou_loss, default_gain
from yolo_jax.losses.classes import ScoreLoss, binary_cross_entropy
from yolo_jax.losses.composed import Calls, ComposedLoss
from yolo_jax.losses.terms import Term
from yolo_jax.models import Level
from yolo_jax.ops import ciou


@dataclass(frozen=True)
class Yolov5Loss(ComposedLoss):
    """Box, objectness and class terms, each a mean within a level and a sum over levels.

    Gains are stated for 3 levels, 80 classes and 640 px, and are scaled to the input as the reference scales them.
    """

    box_loss: BoxLoss = ciou_loss
    assigner: Assigner = assign_by_side_ratio
    objectness_loss: ScoreLoss = binary_cross_entropy
    class_gain: float = 0.5
    level_weights: tuple[float, ...] = (4.0, 1.0, 0.4)  # of objectness

    def _terms(self, levels: Sequence[Level], matches: Sequence[Matches], calls: Calls) -> dict[str, Term]:
        per_level = [self._level_terms(*pair, calls) for pair in zip(levels, matches, strict=True)]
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

    def _level_terms(self, level: Level, matches: Matches, calls: Calls) -> dict[str, Term]:
        (raw, predicted, target), weights = matches.gather(level), matches.weights
        box = calls.values("box", predicted, target, weights)

        # The target is a match's CIoU, and 0 elsewhere. In a shared slot the best match sets it, on every backend.
        quality, counted = (
            matches.per_slot(ciou(jax.lax.stop_gradient(predicted), target), level),
            matches.counted(level),
        )
        objectness = calls.values("objectness", level.slots[..., 4], quality, counted)

        num_classes = raw.shape[-1] - 5
        classes = jnp.zeros_like(weights)
        if num_classes > 1:
            one_hot = jax.nn.one_hot(matches.labels, num_classes)
            classes = self._class_losses(level, raw[..., 5:], one_hot, weights, calls) / num_classes
        return {
            "box": Term(jnp.sum(box * weights), weights.sum()),
            "objectness": Term(jnp.sum(objectness, where=counted), jnp.array(objectness.size, float)),
            "class": Term(jnp.sum(classes * weights), weights.sum()),
        }
