"""From a description to a module and its first variables."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from yolo_jax.config import Precision
from yolo_jax.layers.block import ACTIVATIONS, Style
from yolo_jax.models.spec import ModelSpec
from yolo_jax.models.yolov5 import yolov5

# The module maps (images, *, train) to Levels.
ModelBuilder = Callable[[ModelSpec, Style], nn.Module]

FAMILIES: dict[str, ModelBuilder] = {"yolov5": yolov5}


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
    style = Style(
        activation=ACTIVATIONS[spec.architecture.activation],
        epsilon=spec.epsilon,
        momentum=momentum,
        axis_name=axis_name,
        dtype=jnp.dtype(precision),
    )
    return (builder or FAMILIES[spec.architecture.family])(spec, style)


def initialise(model: nn.Module, key: jax.Array) -> dict[str, Any]:
    """New variables. They don't depend on the input's size."""
    return dict(model.init(key, jnp.zeros((1, 64, 64, 3)), train=False))
