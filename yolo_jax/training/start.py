"""A new run's model and first variables: made anew, or taken from weights as far as they fit."""

import dataclasses
import logging
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from yolo_jax.config import Config
from yolo_jax.data.classes import find_classes
from yolo_jax.models import ModelSpec, initialise
from yolo_jax.weights import Weights
from yolo_jax.weights.loading import check_fit, shapes_of, variable_shapes

logger = logging.getLogger(__name__)

HEAD = "params/head/"


def model_spec(config: Config, classes: tuple[str, ...], weights: Weights | None, builder: str | None) -> ModelSpec:
    """The recipe decides the architecture. Anchors that it leaves open are those that the weights were trained with."""
    spec = ModelSpec(config.model, classes, config.image_size, epsilon=config.norm.epsilon, builder=builder)
    anchors = weights.spec.anchors if weights and config.model.anchors == "auto" else spec.anchors
    return dataclasses.replace(spec, architecture=dataclasses.replace(config.model, anchors=anchors))


def check_weights(model: nn.Module, weights: Weights, source: str) -> None:
    """Everything but the head must fit."""
    found, needed = (
        {name: shape for name, shape in shapes.items() if not name.startswith(HEAD)}
        for shapes in (shapes_of(weights.variables), variable_shapes(model))
    )
    theirs = weights.spec.architecture
    check_fit(
        found,
        needed,
        source,
        f"Choose the recipe of its size, or --model.depth {theirs.depth} --model.width {theirs.width}.",
    )


def first_variables(model: nn.Module, spec: ModelSpec, weights: Weights | None, seed: int) -> dict[str, Any]:
    def made_anew(prefix: str) -> dict[str, np.ndarray]:
        def make(key: jax.Array) -> dict[str, jax.Array]:
            arrays = traverse_util.flatten_dict(initialise(model, key), sep="/")
            return {name: array for name, array in arrays.items() if name.startswith(prefix)}

        return jax.device_get(jax.jit(make)(jax.random.key(seed)))

    if weights is None:
        return traverse_util.unflatten_dict(made_anew(""), sep="/")
    loaded, head = traverse_util.flatten_dict(weights.variables, sep="/"), made_anew(HEAD)
    rows = find_classes(spec.classes, weights.spec.classes)
    if [len(level) for level in spec.anchors] == [len(level) for level in weights.spec.anchors]:
        head = {name: _keep_rows(new, loaded[name], rows, len(weights.spec.classes)) for name, new in head.items()}
        logger.info(
            "Loaded the backbone, the neck, and the head for boxes, objectness and %d of %d classes. Made anew: %s.",
            np.sum(rows >= 0),
            len(rows),
            ", ".join(name for name, row in zip(spec.classes, rows, strict=True) if row < 0) or "nothing",
        )
    else:
        logger.info("Loaded the backbone and the neck. The head is made anew, for another number of anchors.")
    body = {name: array for name, array in loaded.items() if not name.startswith(HEAD)}
    return traverse_util.unflatten_dict(body | head, sep="/")


def _keep_rows(new: np.ndarray, old: np.ndarray, rows: np.ndarray, old_classes: int) -> np.ndarray:
    """A head's last axis is anchors × (x, y, w, h, objectness, classes). `rows` finds each class among the old."""
    sources = np.concatenate([np.arange(5), 5 + rows])
    kept = np.concatenate([np.ones(5, bool), rows >= 0])
    old_rows = old.reshape(*old.shape[:-1], -1, 5 + old_classes)[..., sources]
    return np.where(kept, old_rows, new.reshape(old_rows.shape)).reshape(new.shape)
