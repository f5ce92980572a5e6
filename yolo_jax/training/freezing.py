"""A frozen part of a model keeps its weights and its statistics, bit for bit, and runs as it does in inference."""

import contextlib
from collections.abc import Collection
from typing import Any

import flax.linen as nn
import jax

from yolo_jax.config import Config
from yolo_jax.errors import UserError
from yolo_jax.weights.shapes import variable_shapes

Parts = tuple[str, ...]  # names of a model's own modules


def frozen_parts(config: Config, model: nn.Module, loaded: Collection[str]) -> Parts:
    """`loaded` names the variables that the weights give."""
    if config.freeze == "none":
        return ()
    parts = getattr(model, "backbone_parts", ("backbone",))
    if not (variables := [name for name in variable_shapes(model) if name.split("/")[1] in parts]):
        raise UserError("--freeze backbone finds no module called `backbone` in your model. Name it so.")
    if new := next((name for name in variables if name not in loaded), None):
        raise UserError(f"--freeze backbone would keep {new} at random values. Give --weights that hold the backbone.")
    return parts


def without_gradients(params: dict[str, Any], parts: Parts) -> dict[str, Any]:
    return {"params": {name: jax.lax.stop_gradient(x) if name in parts else x for name, x in params["params"].items()}}


def as_in_inference(parts: Parts) -> contextlib.AbstractContextManager[Any]:
    """Within it, those parts are called with `train=False`."""

    def intercept(call: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], context: Any) -> Any:
        is_frozen = "train" in keywords and any(name in parts for name in context.module.path[:1])
        return call(*arguments, **keywords | ({"train": False} if is_frozen else {}))

    return nn.intercept_methods(intercept) if parts else contextlib.nullcontext()
