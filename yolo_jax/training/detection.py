"""Detection, as a task."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import Array, Float, Key

from yolo_jax.augment import Canvases, Sample, augment, objects_seen
from yolo_jax.config import EVALUATION, Inference
from yolo_jax.evaluation import evaluate
from yolo_jax.inference import Detector
from yolo_jax.losses import DetectionLoss, Term
from yolo_jax.models import Level
from yolo_jax.ops import Truths
from yolo_jax.report.pictures import draw_truths
from yolo_jax.training.image_objective import ImageObjective
from yolo_jax.training.image_task import ImageTask
from yolo_jax.weights import Weights

PICTURES = Inference(square=True)


@dataclass(frozen=True)
class DetectionObjective(ImageObjective):
    detection_loss: DetectionLoss

    def prepare(
        self, key: Key[Array, ""], shared: Canvases, sample: Sample, progress: Float[Array, ""], size: int
    ) -> tuple[Float[Array, "size size 3"], Truths]:
        return augment(key, shared, sample, progress, self.augmentation, size)

    def loss(self, outputs: Sequence[Level], targets: Truths, progress: Float[Array, ""]) -> Mapping[str, Term]:
        wanted = {"progress": progress} if "progress" in inspect.signature(self.detection_loss).parameters else {}
        return self.detection_loss(outputs, targets, **wanted)

    def _seen(self, outputs: Sequence[Level], targets: Truths) -> Float[Array, ""]:
        return objects_seen(outputs)


class DetectionTask(ImageTask):
    def evaluate(self, variables: dict[str, Any]) -> dict[str, float]:
        settings = EVALUATION if self.config.model.nms == "auto" else dataclasses.replace(EVALUATION, nms=None)
        metrics = evaluate(self._predictor(variables, settings), self.validation, metric=self.config.metric)
        return {"ap": metrics["ap"], "ap50": metrics["ap50"], "fitness": 0.9 * metrics["ap"] + 0.1 * metrics["ap50"]}

    def _draw_sample(self, image: Any, targets: Truths) -> Any:
        return draw_truths(image, targets, self.spec.classes)

    def _predictor(self, variables: dict[str, Any], settings: Inference = PICTURES) -> Detector:
        settings = dataclasses.replace(settings, precision=self.config.precision)
        detector = Detector(Weights(self.spec, variables), settings, self.builder)
        detector.warn_at_limit = False  # here it is part of the protocol, and not the user's to set
        return detector
