"""The Classifier: files or arrays in, each image's likeliest classes out."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float, Float32

from yolo_jax.data.fitting import Pixels, Placement, central_crop
from yolo_jax.inference.predictor import Fitted, Images, Predictor, as_fractions
from yolo_jax.inference.results import Classified

TOP = 5


class Classifier(Predictor[Classified]):
    """It sees an image's central square. `apply` gives every class's probability."""

    def fit(self, image: Pixels) -> tuple[Pixels, Placement]:
        return central_crop(image, self.input_shape)

    @property
    def program(self) -> "Classification":
        return Classification(self.model)

    def _result(self, item: Fitted, outputs: Float32[np.ndarray, "classes"]) -> Classified:
        labels = np.argsort(-outputs, kind="stable")[:TOP].astype(np.int32)
        names = [self.classes[label] for label in labels.tolist()]
        return Classified(**item.about, scores=outputs[labels], labels=labels, names=names)


@dataclass(frozen=True)
class Classification:
    model: nn.Module

    def __call__(self, variables: Any, images: Images) -> Float[Array, "batch classes"]:
        logits: Any = self.model.apply(variables, as_fractions(images), train=False)
        return jax.nn.softmax(logits)
