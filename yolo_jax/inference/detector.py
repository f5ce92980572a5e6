"""The Detector: files or arrays in, boxes in each image's own pixels out."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from yolo_jax.config import DARKNET_GREY, GREY, Inference, Suppression
from yolo_jax.data.classes import choose_classes
from yolo_jax.data.fitting import Pixels, Placement, fitted_size, letterbox, stretch
from yolo_jax.errors import UserError
from yolo_jax.inference.batching import bucket_for
from yolo_jax.inference.inputs import Source, Unreadable
from yolo_jax.inference.predictor import Fitted, Images, Predictor, as_fractions
from yolo_jax.inference.results import Found
from yolo_jax.models import ModelBuilder, detect
from yolo_jax.models.input_sizes import input_stride
from yolo_jax.ops import Detections
from yolo_jax.weights import Weights

logger = logging.getLogger(__name__)


class Detector(Predictor[Found]):
    """`apply` gives padded `Detections`."""

    warn_at_limit = True
    chose_max_boxes = False  # whether the user named that setting, so that evaluation leaves it alone

    def __init__(self, weights: Weights, settings: Inference | None = None, model: ModelBuilder | None = None) -> None:
        super().__init__(weights, settings, model)
        chosen = dataclasses.asdict(self.settings)
        chosen |= {name: value for name, value in self.spec.own_nms.items() if chosen[name] is None}
        for name, kind in {"diou_exponent": "diou", "soft_sigma": "soft"}.items():
            if chosen["nms"] != kind and getattr(self.settings, name) != getattr(Inference, name):
                raise UserError(f"{name} would do nothing, as the NMS is {chosen['nms']}. Add --nms {kind}.")
        if self.settings.classes is not None:
            chosen["classes"] = choose_classes(self.settings.classes, self.classes)
        self._suppression = Suppression(**{field.name: chosen[field.name] for field in dataclasses.fields(Suppression)})
        # Darknet always runs a model at its whole input shape, and pads with another grey.
        is_yolov5 = self.spec.architecture.family == "yolov5"
        self._bucketed, self._grey = is_yolov5 and not self.settings.square, GREY if is_yolov5 else DARKNET_GREY
        self._stride = input_stride(self.model, self.spec)  # `program` pads any other size up to a multiple of it

    def try_predict(self, sources: Source | Iterable[Source]) -> Iterator[Found | Unreadable]:
        full = 0
        for result in super().try_predict(sources):
            full += isinstance(result, Found) and len(result.scores) == self.settings.max_boxes
            yield result
        if full and self.warn_at_limit:
            logger.warning("%d images reached the limit of %d detections (max_boxes).", full, self.settings.max_boxes)

    def fit(self, image: Pixels) -> tuple[Pixels, Placement]:
        if self.spec.resize == "stretch":
            return stretch(image, self.input_shape)
        side = self.image_size
        shape = bucket_for(fitted_size(image, side), side) if self._bucketed else self.input_shape
        return letterbox(image, shape, grey=self._grey)

    @functools.cached_property
    def program(self) -> "Detection":
        return Detection(self.model, self._suppression, self._stride, self._grey)

    def _result(self, item: Fitted, outputs: Any) -> Found:
        boxes, scores, labels = (each[outputs.valid] for each in outputs[:3])
        names = [self.classes[label] for label in labels.tolist()]
        return Found(**item.about, boxes=item.placement.to_original(boxes), scores=scores, labels=labels, names=names)


@dataclass(frozen=True)
class Detection:
    model: nn.Module
    suppression: Suppression
    stride: int
    grey: int

    def __call__(self, variables: Any, images: Images) -> Detections:
        return detect(self.levels(variables, images), self.suppression)

    def levels(self, variables: Any, images: Images) -> Any:
        padding = [(0, 0), *((0, -side % self.stride) for side in images.shape[1:3]), (0, 0)]
        padded = jnp.pad(as_fractions(images), padding, constant_values=self.grey / 255)
        return self.model.apply(variables, padded, train=False)
