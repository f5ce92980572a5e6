"""Where a run's model comes from: the recipe, a Darknet cfg, or the weights that it starts from."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from yolo_jax.config import Config
from yolo_jax.errors import UserError
from yolo_jax.models import ModelSpec
from yolo_jax.recipes import flatten, load_config
from yolo_jax.training.cfg_settings import settings_from_cfg
from yolo_jax.weights import Weights
from yolo_jax.weights.darknet_files import read_cfg
from yolo_jax.weights.loading import read_first_weights


class Origin(NamedTuple):
    weights: Weights | None
    described: ModelSpec | None  # by `cfg`, or else by the weights


def read_origin(config: Config) -> Origin:
    weights = assumed = None
    if config.model.family not in ("yolov5", "cfg"):  # a .weights with no cfg is taken to be of the recipe's model
        model = dataclasses.replace(config.model, anchors="auto")
        assumed = ModelSpec.from_config(dataclasses.replace(config, model=model), ("0",))
    if config.weights:
        weights = read_first_weights(config.weights, config.cfg, config.names, assumed)
    return Origin(weights, read_cfg(config.cfg) if config.cfg else weights.spec if weights else None)


def config_without_recipe(settings: Mapping[str, Any]) -> Config:
    """The recipe that suits `weights` or `cfg`; over it, what they say of themselves; and over that, `settings`."""
    settings = flatten(settings)
    given = load_config("yolov5n", settings)
    if (spec := read_origin(given).described) is None:
        return load_config(_recipe_for(given.model.family, given.task), settings)
    task = given.task if "task" in settings else spec.task
    family = spec.traits.loss if spec.cfg else spec.architecture.family
    inherited: dict[str, Any] = {f"model.{name}": value for name, value in vars(spec.architecture).items()}
    inherited |= {"model.anchors": "auto", "norm.epsilon": spec.epsilon}
    if task == spec.task:
        inherited |= {"image_size": 32 * -(-spec.image_size // 32), **(settings_from_cfg(spec) if spec.cfg else {})}
    return load_config(_recipe_for(family, task), inherited | settings)


def model_spec(config: Config, classes: tuple[str, ...], origin: Origin, builder: str | None) -> ModelSpec:
    """A cfg gives the layers if it is for this task, and otherwise the recipe does. What the recipe leaves open is as
    the weights were trained."""
    weights, described = origin
    same_task = described if described and described.task == config.task else None
    cfg = same_task.cfg if same_task else None
    if cfg is None and config.model.family == "cfg":
        raise UserError(f"No cfg describes a model for {config.task}. Give one as --cfg, or a recipe as --config.")
    if cfg is None and config.cfg and not weights:
        raise UserError(f"--cfg {config.cfg} gives no layers for {config.task}. Leave it out, or change --task.")
    if cfg and config.model.family == "yolov5":
        raise UserError("The recipe is for YOLOv5, and the model is Darknet's. Leave out --config, or choose another.")
    spec = dataclasses.replace(ModelSpec.from_config(config, classes, cfg), builder=builder)
    if config.task == "classification":
        return dataclasses.replace(spec, resize="letterbox")

    anchors = spec.anchors
    if same_task and len(same_task.anchors) == len(spec.traits.anchors):
        anchors = same_task.anchors if config.model.anchors == "auto" else anchors
        spec = dataclasses.replace(spec, resize=same_task.resize) if config.resize == "auto" else spec
    if len(anchors) != len(spec.traits.anchors) and not builder:
        raise UserError(f"model.anchors has {len(anchors)} levels, and the model {len(spec.traits.anchors)}. Mend it.")
    return spec.with_anchors(anchors)


def _recipe_for(family: str, task: str) -> str:
    if task == "classification":
        return "darknet19"
    return "yolov5n" if family in ("yolov5", "cfg") else family
