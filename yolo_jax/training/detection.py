"""Detection, as a task."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
from etils import epath
from jaxtyping import Array, Float, Key

from yolo_jax.augment import Canvases, Sample, augment
from yolo_jax.config import EVALUATION, Augment, Config, Inference, Loss
from yolo_jax.data.example import Split
from yolo_jax.data.loader import Batch, Loader
from yolo_jax.evaluation import evaluate
from yolo_jax.inference import Detector
from yolo_jax.losses import BOX_LOSSES, Assigner, BoxLoss, DetectionLoss, Term, Yolov5Loss, assign_by_side_ratio
from yolo_jax.models import Level, ModelBuilder, ModelSpec
from yolo_jax.ops import Truths
from yolo_jax.report.pictures import MOST_PICTURES, draw_found, draw_truths, save_sheet
from yolo_jax.training.step import prepare_mini_batch
from yolo_jax.weights import Weights


def build_loss(settings: Loss, box_loss: BoxLoss | None = None, assigner: Assigner | None = None) -> Yolov5Loss:
    return Yolov5Loss(
        box_loss=box_loss or BOX_LOSSES[settings.box],
        assigner=assigner or partial(assign_by_side_ratio, limit=settings.anchor_ratio),
        box_gain=None if settings.box_gain == "auto" else settings.box_gain,
        objectness_gain=settings.objectness_gain,
        class_gain=float(settings.class_gain),
        label_smoothing=settings.label_smoothing,
    )


@dataclass(frozen=True)
class DetectionObjective:
    model: nn.Module
    detection_loss: DetectionLoss
    augmentation: Augment
    image_size: int

    def prepare(
        self, key: Key[Array, ""], shared: Canvases, sample: Sample, progress: Float[Array, ""]
    ) -> tuple[Float[Array, "size size 3"], Truths]:
        return augment(key, shared, sample, progress, self.augmentation, self.image_size)

    def loss(self, outputs: Sequence[Level], targets: Truths) -> Mapping[str, Term]:
        return self.detection_loss(outputs, targets)


@dataclass(frozen=True)
class DetectionTask:
    objective: DetectionObjective
    loader: Loader
    validation: Split
    spec: ModelSpec
    config: Config
    builder: ModelBuilder | None = None

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        return self.loader.stream(start, stop)

    def evaluate(self, variables: dict[str, Any]) -> dict[str, float]:
        metrics = evaluate(self._detector(variables, EVALUATION), self.validation)
        return {"ap": metrics["ap"], "ap50": metrics["ap50"], "fitness": 0.9 * metrics["ap"] + 0.1 * metrics["ap50"]}

    def draw_batch(self, path: epath.Path) -> None:
        """The first mini-batch, as the model sees it."""
        loader = dataclasses.replace(self.loader, local_devices=1)
        shared, *dealt = jax.tree.map(lambda x: x[0], next(loader.stream(0, 1)))
        samples, positions = jax.tree.map(lambda x: x[0, :MOST_PICTURES], dealt)
        key = jax.random.fold_in(jax.random.key(self.config.seed), 0)
        prepare = jax.jit(partial(prepare_mini_batch, self.objective))
        images, truths = jax.device_get(prepare(key, shared, samples, positions, 0.0))
        save_sheet(
            path,
            [
                draw_truths(image, Truths(*rest), self.spec.classes)
                for image, *rest in zip(images, *truths, strict=True)
            ],
        )

    def draw_predictions(self, variables: dict[str, Any], path: epath.Path) -> None:
        images = [self.validation[index].image for index in range(min(len(self.validation), MOST_PICTURES))]
        found = self._detector(variables, Inference(square=True)).predict(images)
        save_sheet(path, [draw_found(*pair, long_side=480) for pair in zip(images, found, strict=True)])

    def _detector(self, variables: dict[str, Any], settings: Inference) -> Detector:
        settings = dataclasses.replace(settings, precision=self.config.precision)
        detector = Detector(Weights(self.spec, variables), settings, self.builder)
        detector.warn_at_limit = False  # here it is part of the protocol, and not the user's to set
        return detector
