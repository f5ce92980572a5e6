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

WEIGHTS_OF_THREE_LEVELS = (4.0, 1.0, 0.4)


@dataclass(frozen=True)
class Yolov5Loss(ComposedLoss):
    """Box, objectness and class terms, each a mean within a level and a sum over levels.

    Gains are stated for 3 levels, 80 classes and 640 px, and are scaled to the input as the reference scales them.
    """

    box_loss: BoxLoss = ciou_loss
    assigner: Assigner = assign_by_side_ratio
    objectness_loss: ScoreLoss = binary_cross_entropy
    class_gain: float = 0.5
    level_weights: tuple[float, ...] = WEIGHTS_OF_THREE_LEVELS  # of objectness, finest first; see `_objectness_weights`

    trains_lone_class = False  # as in the reference

    def _terms(self, levels: Sequence[Level], matches: Sequence[Matches], calls: Calls) -> dict[str, Term]:
        per_level = [self._level_terms(*pair, calls) for pair in zip(levels, matches, strict=True)]
        terms = jax.tree.map(lambda *parts: jnp.stack(parts), *per_level)

        (width, height), stride = levels[0].grid, levels[0].stride
        level_weights = jnp.array(self._objectness_weights(len(levels)))
        gains = {
            "box": default_gain(self.box_loss) if self.box_gain is None else self.box_gain,
            "objectness": self.objectness_gain * width * height * (stride / 640) ** 2 * level_weights,
            "class": self.class_gain * (levels[0].raw.shape[-1] - 5) / 80,
        }
        return {
            name: Term(terms[name].total * gain * 3 / len(levels), terms[name].count) for name, gain in gains.items()
        }

    def _objectness_weights(self, num_levels: int) -> Sequence[float]:
        """With another number of levels than three, the default weights are 4, 1, 1/4 and so on, like their areas."""
        if len(self.level_weights) == num_levels:
            return self.level_weights
        if self.level_weights != WEIGHTS_OF_THREE_LEVELS:
            raise ValueError(f"level_weights has {len(self.level_weights)} values, and the model {num_levels} levels.")
        return [4.0 ** (1 - index) for index in range(num_levels)]

    def _level_terms(self, level: Level, matches: Matches, calls: Calls) -> dict[str, Term]:
        (raw, predicted, target), weights = matches.gather(level), matches.weights
        box = calls.values("box", predicted, target, weights)

        # The target is a match's CIoU, and 0 elsewhere. In a shared slot the best match sets it, on every backend.
        quality, counted = (
            matches.per_slot(ciou(jax.lax.stop_gradient(predicted), target), level),
            matches.counted(level),
        )
        objectness = calls.values("objectness", level.objectness, quality, counted)

        num_classes = raw.shape[-1] - 5
        classes = jnp.zeros_like(weights)
        if num_classes > 1 or self.trains_lone_class:
            one_hot = jax.nn.one_hot(matches.labels, num_classes)
            classes = self._class_losses(level, raw[..., 5:], one_hot, weights, calls) / num_classes
        return {
            "box": Term(jnp.sum(box * weights), weights.sum()),
            "objectness": Term(jnp.sum(objectness, where=counted), jnp.array(objectness.size, float)),
            "class": Term(jnp.sum(classes * weights), weights.sum()),
        }


class Yolov5LossWithLoneClass(Yolov5Loss):
    """The form that training uses. A single class's probability multiplies every score, so it is trained too."""

    trains_lone_class = True
