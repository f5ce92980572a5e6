"""`train`: check the inputs, put a run together, and see it to its end."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from yolo_jax.config import Config
from yolo_jax.data.checking import check_images
from yolo_jax.data.classes import are_nameless, pair_classes
from yolo_jax.data.example import Split
from yolo_jax.data.loader import Loader, label_counts
from yolo_jax.data.sampling import Partners, Sampler
from yolo_jax.data.sources import open_classified, open_dataset
from yolo_jax.data.sources.yolo import read_names
from yolo_jax.errors import UserError
from yolo_jax.evaluation.coco import warn_of_dense_images
from yolo_jax.evaluation.evaluate import check_scorable
from yolo_jax.losses import Assigner, BoxLoss, DetectionLoss
from yolo_jax.models import ModelBuilder, ModelSpec, build_model, initialise
from yolo_jax.models.darknet.graph import read_graph
from yolo_jax.recipes import validate
from yolo_jax.report.plots import save_curves
from yolo_jax.report.progress import describe_scores
from yolo_jax.training.anchors import checked_anchors
from yolo_jax.training.cfg_settings import describe_unused_keys
from yolo_jax.training.checkpoints import Checkpoint, Checkpoints
from yolo_jax.training.classification import ClassificationObjective, ClassificationTask
from yolo_jax.training.detection import DetectionObjective, DetectionTask
from yolo_jax.training.devices import AXIS, choose_devices
from yolo_jax.training.identity import digest, identify_part, identify_split, name_of
from yolo_jax.training.image_task import ImageTask
from yolo_jax.training.loop import Loop
from yolo_jax.training.losses import build_loss
from yolo_jax.training.optimiser import Optimiser
from yolo_jax.training.origin import choose_config, model_spec, read_origin
from yolo_jax.training.run_folder import RunFolder
from yolo_jax.training.scaling import describe_scaling, resolve_auto, training_sizes
from yolo_jax.training.start import check_weights, first_variables
from yolo_jax.training.step import first_state
from yolo_jax.weights import Weights, read_weights, save_model

logger = logging.getLogger(__name__)

CROP_ROOM = 1.5  # a classifier's canvas is this much larger than its input, so that a crop stays sharp


class Result(NamedTuple):
    folder: epath.Path  # `yolo_jax.load(folder)` opens the best model
    best: dict[str, Any]  # its epoch and validation metrics


def train(
    config: Config | Mapping[str, Any] | epath.PathLike,
    *,
    loss: DetectionLoss | None = None,
    box_loss: BoxLoss | None = None,
    assigner: Assigner | None = None,
    model: ModelBuilder | None = None,
) -> Result:
    """Start the run that a Config, its settings or a recipe describes, or resume it. Each keyword replaces one part."""
    if not isinstance(config, Config):
        config = choose_config(None, config) if isinstance(config, Mapping) else choose_config(config, {})
    config = validate(Config, config, "config")
    if config.data is None:
        raise UserError("The config names no data. Set `data` to a dataset.")
    if loss and (box_loss or assigner):
        raise UserError(
            "`loss` replaces the whole loss, so `box_loss` and `assigner` would not be used. Pass them to it."
        )
    if config.task == "classification" and (loss or box_loss or assigner):
        raise UserError("`loss`, `box_loss` and `assigner` are for detection. Leave them out, or change the task.")
    devices, origin = choose_devices(config.batch_size, jax.local_devices()), read_origin(config)
    weights, (training, validation) = origin.weights, _open_splits(config)

    sampler = Sampler(label_counts(training), config.batch_size * config.accumulate, _partners(config), config.seed)
    spec = model_spec(config, training.classes, origin, model and name_of(model))
    new_share = _new_share(spec, weights)
    if config.task == "detection":
        may_refit, trained = config.model.anchors == "auto", new_share is not None
        spec = spec.with_anchors(checked_anchors(spec, training, may_refit=may_refit, trained=trained))
    config = dataclasses.replace(config, model=spec.architecture, resize=spec.resize)
    config = resolve_auto(config, sampler.steps_per_epoch, len(spec.classes), new_share, spec.traits.loss)
    network = build_model(spec, model, precision=config.precision, momentum=float(config.norm.momentum), axis_name=AXIS)
    if weights:
        check_weights(network, spec, weights, str(config.weights))

    optimiser, sizes = (
        Optimiser(config.optimiser, config.epochs * sampler.steps_per_epoch),
        training_sizes(config, spec.traits.stride),
    )
    loader = Loader(training, sampler, max(sizes), config.accumulate, len(devices), resize=spec.resize, sizes=sizes)
    task: ImageTask
    if config.task == "detection":
        chosen = loss or build_loss(config.loss, optimiser.steps * sampler.update_size, box_loss, assigner)
        task = DetectionTask(
            DetectionObjective(network, chosen, config.augment), loader, validation, spec, config, model
        )
    else:
        objective = ClassificationObjective(network, config.loss.label_smoothing, config.augment)
        loader = dataclasses.replace(loader, side=round(CROP_ROOM * loader.side))
        task = ClassificationTask(objective, loader, validation, spec, config, model)

    parts = {"loss": loss, "box_loss": box_loss, "assigner": assigner, "model": model}
    folder = RunFolder(config, _identify(training, validation, spec, weights, parts))
    logger.info(
        "Training %s at %s px on %d images with %d labels of %d classes, and validating on %d, "
        "on %d %s device(s), into %s",
        "the cfg's model" if spec.cfg else spec.builder or spec.architecture.family,
        *(", ".join(map(str, sizes)), len(training), sampler.label_counts.sum(), len(spec.classes), len(validation)),
        *(len(devices), devices[0].platform.upper(), folder.path),
    )
    logger.info(describe_scaling(config, optimiser.steps))
    if spec.cfg and origin.described and (unused := describe_unused_keys(origin.described, config)):
        logger.info("%s", unused)
    return _run(task, optimiser, devices, folder, weights)


def _run(
    task: ImageTask, optimiser: Optimiser, devices: Sequence[Any], folder: RunFolder, weights: Weights | None
) -> Result:
    config, spec, network = task.config, task.spec, task.objective.model
    with contextlib.closing(Checkpoints(folder.checkpoints)) as checkpoints:
        template = jax.eval_shape(lambda: first_state(initialise(network, jax.random.key(0)), optimiser))
        start = checkpoints.latest(template)
        folder.rewind_log(int(start.state.step) if start else 0)
        if start:
            logger.info("Resuming after update %d of %d.", start.state.step, optimiser.steps)
        else:
            check_images([task.loader.split, task.validation])
            start = Checkpoint(first_state(first_variables(network, spec, weights, config.seed), optimiser), {})
            task.draw_batch(folder.batch_picture)

        def save_best(variables: dict[str, Any]) -> None:
            save_model(folder.best_model, Weights(spec, variables))

        best = Loop(task, config, optimiser, devices, folder, checkpoints, save_best).run(start)

    save_curves(folder.curves, folder.lines)
    task.draw_predictions(read_weights(folder.best_model).variables, folder.predictions_picture)
    logger.info("Best: %s, at epoch %d: %s", ", ".join(describe_scores(best)), best["epoch"], folder.best_model)
    return Result(folder.path, best)


def _open_splits(config: Config) -> tuple[Split, Split]:
    opener = open_dataset if config.task == "detection" else open_classified
    training, validation = opener(str(config.data), config.data_dir).for_training()
    if config.names and are_nameless(training.classes):
        names = tuple(read_names(epath.Path(config.names).expanduser()))
        if len(names) == len(training.classes):
            logger.info("The dataset has no class names, so it takes those of %s.", config.names)
            training, validation = (dataclasses.replace(split, classes=names) for split in (training, validation))
    check_scorable(validation)
    if config.metric == "coco":
        warn_of_dense_images(validation)
    return training, validation


def _new_share(spec: ModelSpec, weights: Weights | None) -> float | None:
    """None if convs before the head may be new: they need the whole rate."""
    if weights is None or not weights.has_head or weights.spec.task != spec.task:
        return None
    return float(np.mean(pair_classes(spec.classes, weights.spec.classes) < 0))


def _partners(config: Config) -> Partners:
    if not (config.task == "detection" and config.augment.mosaic and config.augment.mosaic_until):
        return "none"
    return "fresh" if config.augment.fresh_partners else "shared"


def _identify(
    training: Split, validation: Split, spec: ModelSpec, weights: Weights | None, parts: dict[str, Any]
) -> dict[str, str | None]:
    return {
        "training data": identify_split(training),
        "validation data": identify_split(validation),
        "weights": digest(jax.tree.leaves(weights.variables)) if weights else None,
        "cfg": spec.cfg and digest([repr(read_graph(spec.cfg))]),
        **{f"{role}=": part and identify_part(part) for role, part in parts.items()},
    }
