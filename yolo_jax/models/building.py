"""From a description to a module and its first variables."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from yolo_jax.config import Precision
from yolo_jax.layers.block import ACTIVATIONS, Style
from yolo_jax.models.classifier import BackboneClassifier, ClassHead
from yolo_jax.models.darknet.network import from_cfg
from yolo_jax.models.spec import ModelSpec
from yolo_jax.models.yolo import Yolo
from yolo_jax.models.yolov2 import yolov2, yolov2_tiny
from yolo_jax.models.yolov4 import yolov4, yolov4_tiny
from yolo_jax.models.yolov5 import yolov5

# The module maps (images, *, train) to Levels. For classification it gives logits, or is a Yolo whose backbone is used.
ModelBuilder = Callable[[ModelSpec, Style], nn.Module]

FAMILIES: dict[str, ModelBuilder] = {
    "yolov5": yolov5,
    "yolov4": yolov4,
    "yolov4-tiny": yolov4_tiny,
    "yolov2": yolov2,
    "yolov2-tiny": yolov2_tiny,
    "cfg": from_cfg,
}


def build_model(
    spec: ModelSpec,
    builder: ModelBuilder | None = None,
    *,
    precision: Precision = "auto",
    momentum: float = Style.momentum,
    axis_name: str | None = None,
) -> nn.Module:
    if precision == "auto":
        precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    activation = spec.architecture.activation
    style = Style(
        activation=ACTIVATIONS[spec.traits.activation if activation == "auto" else activation],
        epsilon=spec.epsilon,
        momentum=momentum,
        axis_name=axis_name,
        dtype=jnp.dtype(precision),
    )
    model = (builder or FAMILIES[spec.architecture.family])(spec, style)
    if spec.task == "classification" and isinstance(model, Yolo):
        return BackboneClassifier(model.backbone, ClassHead(len(spec.classes)))
    return model


def initialise(model: nn.Module, key: jax.Array) -> dict[str, Any]:
    """New variables. They don't depend on the input's size, but a model may name the `input_shape` that it runs at."""
    width, height = getattr(model, "input_shape", (64, 64))
    return dict(model.init(key, jnp.zeros((1, height, width, 3)), train=False))


def is_head(name: str) -> bool:
    """Whether a variable, such as `params/head/bias0`, is of an output conv. A cfg's are head0, head1, …"""
    return name.split("/")[1].rstrip("0123456789") == "head"
