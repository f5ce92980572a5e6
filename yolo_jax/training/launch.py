"""`train`: check the inputs, put a run together, and see it to its end."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from yolo_jax.config import Config
from yolo_jax.data.checking import check_images
from yolo_jax.data.classes import find_classes
from yolo_jax.data.example import Split
from yolo_jax.data.loader import Loader, label_counts
from yolo_jax.data.sampling import Partners, Sampler
from yolo_jax.data.sources import open_dataset
from yolo_jax.errors import UserError
from yolo_jax.evaluation.coco import warn_of_dense_images
from yolo_jax.evaluation.evaluate import check_scorable
from yolo_jax.losses import Assigner, BoxLoss, DetectionLoss
from yolo_jax.models import ModelBuilder, build_model, initialise
from yolo_jax.recipes import load_config, validate
from yolo_jax.report.plots import save_curves
from yolo_jax.training.checkpoints import Checkpoint, Checkpoints
from yolo_jax.training.detection import DetectionObjective, DetectionTask, build_loss
from yolo_jax.training.devices import AXIS, choose_devices
from yolo_jax.training.identity import digest, identify_part, identify_split, name_of
from yolo_jax.training.loop import Loop
from yolo_jax.training.optimiser import Optimiser
from yolo_jax.training.run_folder import RunFolder
from yolo_jax.training.scaling import describe_scaling, resolve_auto
from yolo_jax.training.start import check_weights, first_variables, model_spec
from yolo_jax.training.step import first_state
from yolo_jax.weights import Weights, read_weights, save_model

logger = logging.getLogger(__name__)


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
        config = load_config(overrides=config) if isinstance(config, Mapping) else load_config(config)
    config = validate(Config, config, "config")
    if config.data is None:
        raise UserError("The config names no data. Set `data` to a dataset.")
    if loss and (box_loss or assigner):
        raise UserError(
            "`loss` replaces the whole loss, so `box_loss` and `assigner` would not be used. Pass them to it."
        )
    devices = choose_devices(config.batch_size, jax.local_devices())
    weights = read_weights(config.weights) if config.weights else None
    training, validation = open_dataset(config.data, config.data_dir).for_training()
    check_scorable(validation)
    warn_of_dense_images(validation)

    sampler = Sampler(label_counts(training), config.batch_size * config.accumulate, _partners(config), config.seed)
    spec = model_spec(config, training.classes, weights, model and name_of(model))
    new_share = float(np.mean(find_classes(spec.classes, weights.spec.classes) < 0)) if weights else None
    config = dataclasses.replace(config, model=spec.architecture)
    config = resolve_auto(config, sampler.steps_per_epoch, len(spec.classes), new_share)
    network = build_model(spec, model, precision=config.precision, momentum=float(config.norm.momentum), axis_name=AXIS)
    if weights:
        check_weights(network, weights, str(config.weights))
    parts = {"loss": loss, "box_loss": box_loss, "assigner": assigner, "model": model}
    folder = RunFolder(config, _identify(training, validation, weights, parts))

    objective = DetectionObjective(
        network, loss or build_loss(config.loss, box_loss, assigner), config.augment, config.image_size
    )
    loader = Loader(training, sampler, config.image_size, config.accumulate, len(devices))
    task = DetectionTask(objective, loader, validation, spec, config, model)
    optimiser = Optimiser(config.optimiser, config.epochs * sampler.steps_per_epoch)
    logger.info(
        "Training on %d images with %d boxes of %d classes, and validating on %d, on %d %s device(s), into %s",
        *(len(training), sampler.label_counts.sum(), len(spec.classes), len(validation)),
        *(len(devices), devices[0].platform.upper(), folder.path),
    )
    logger.info(describe_scaling(config, optimiser.steps))

    with contextlib.closing(Checkpoints(folder.checkpoints)) as checkpoints:
        template = jax.eval_shape(lambda: first_state(initialise(network, jax.random.key(0)), optimiser))
        start = checkpoints.latest(template)
        folder.rewind_log(int(start.state.step) if start else 0)
        if start:
            logger.info("Resuming after update %d of %d.", start.state.step, optimiser.steps)
        else:
            check_images([training, validation])
            start = Checkpoint(first_state(first_variables(network, spec, weights, config.seed), optimiser), {})
            task.draw_batch(folder.batch_picture)

        def save_best(variables: dict[str, Any]) -> None:
            save_model(folder.best_model, Weights(spec, variables))

        best = Loop(task, config, optimiser, devices, folder, checkpoints, save_best).run(start)

    save_curves(folder.curves, folder.lines)
    task.draw_predictions(read_weights(folder.best_model).variables, folder.predictions_picture)
    logger.info("Best: AP %.3f, AP50 %.3f, at epoch %d: %s", best["ap"], best["ap50"], best["epoch"], folder.best_model)
    return Result(folder.path, best)


def _partners(config: Config) -> Partners:
    if not (config.augment.mosaic and config.augment.mosaic_until):
        return "none"
    return "fresh" if config.augment.fresh_partners else "shared"


def _identify(
    training: Split, validation: Split, weights: Weights | None, parts: dict[str, Any]
) -> dict[str, str | None]:
    return {
        "training data": identify_split(training),
        "validation data": identify_split(validation),
        "weights": digest(jax.tree.leaves(weights.variables)) if weights else None,
        **{f"{role}=": part and identify_part(part) for role, part in parts.items()},
    }
