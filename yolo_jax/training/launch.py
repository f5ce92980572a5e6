"""`train`: start a run or resume it, and see it to its end."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from etils import epath

from yolo_jax.config import Config
from yolo_jax.data.checking import check_images
from yolo_jax.errors import UserError
from yolo_jax.losses import Assigner, BoxLoss, DetectionLoss
from yolo_jax.models import ModelBuilder, initialise
from yolo_jax.models.darknet.graph import read_graph
from yolo_jax.recipes import validate
from yolo_jax.report.plots import save_curves
from yolo_jax.report.progress import describe_scores
from yolo_jax.training.cfg_settings import describe_unused_keys
from yolo_jax.training.checkpoints import Checkpoint, Checkpoints
from yolo_jax.training.identity import digest, identify_part, identify_split
from yolo_jax.training.loop import Loop
from yolo_jax.training.origin import choose_config
from yolo_jax.training.run_folder import RunFolder
from yolo_jax.training.scaling import describe_scaling
from yolo_jax.training.setup import Setup, set_up
from yolo_jax.training.step import first_state
from yolo_jax.training.switches import describe_switches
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
    parts: dict[str, Any] = {"loss": loss, "box_loss": box_loss, "assigner": assigner, "model": model}
    setup = set_up(config, **parts)
    folder = RunFolder(setup.task.config, _identify(setup, parts))
    _announce(setup, folder)
    return _run(setup, folder)


def _announce(setup: Setup, folder: RunFolder) -> None:
    task, devices, described = setup.task, setup.devices, setup.origin.described
    spec, loader = task.spec, task.loader
    logger.info(
        "Training %s at %s px on %d images with %d labels of %d classes, and validating on %d, "
        "on %d %s device(s), into %s",
        "the cfg's model" if spec.cfg else spec.builder or spec.architecture.family,
        *(", ".join(map(str, loader.sizes)), len(loader.split), loader.sampler.label_counts.sum(), len(spec.classes)),
        *(len(task.validation), len(devices), devices[0].platform.upper(), folder.path),
    )
    logger.info(describe_scaling(task.config, setup.optimiser.steps))
    if switches := describe_switches(task.config):
        logger.info("%s", switches)
    if spec.cfg and described and (unused := describe_unused_keys(described, task.config)):
        logger.info("%s", unused)


def _run(setup: Setup, folder: RunFolder) -> Result:
    task, optimiser, devices = setup.task, setup.optimiser, setup.devices
    config, spec, network = task.config, task.spec, task.objective.model
    with contextlib.closing(Checkpoints(folder.checkpoints)) as checkpoints:
        template = jax.eval_shape(lambda: first_state(initialise(network, jax.random.key(0)), optimiser))
        start = checkpoints.latest(template)
        folder.rewind_log(int(start.state.step) if start else 0)
        if start:
            logger.info("Resuming after update %d of %d.", start.state.step, optimiser.steps)
        else:
            check_images([task.loader.split, task.validation])
            start = Checkpoint(setup.first_state(), {})
            task.draw_batch(folder.batch_picture)

        def save_best(variables: dict[str, Any]) -> None:
            save_model(folder.best_model, Weights(spec, variables))

        best = Loop(task, config, optimiser, devices, folder, checkpoints, save_best).run(start)

    save_curves(folder.curves, folder.lines)
    task.draw_predictions(read_weights(folder.best_model).variables, folder.predictions_picture)
    logger.info("Best: %s, at epoch %d: %s", ", ".join(describe_scores(best)), best["epoch"], folder.best_model)
    return Result(folder.path, best)


def _identify(setup: Setup, parts: dict[str, Any]) -> dict[str, str | None]:
    task, spec, weights = setup.task, setup.task.spec, setup.origin.weights
    return {
        "training data": identify_split(task.loader.split),
        "validation data": identify_split(task.validation),
        "weights": digest(jax.tree.leaves(weights.variables)) if weights else None,
        "cfg": spec.cfg and digest([repr(read_graph(spec.cfg))]),
        **{f"{role}=": part and identify_part(part) for role, part in parts.items()},
    }
