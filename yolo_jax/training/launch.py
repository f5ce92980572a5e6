"""`train`: start a run or resume it, and see it to its end."""

import contextlib
import dataclasses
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
from yolo_jax.training.detection import DetectionTask
from yolo_jax.training.devices import Step, parallel_step
from yolo_jax.training.identity import digest, identify_part, identify_split
from yolo_jax.training.loop import Loop
from yolo_jax.training.losses import KEYWORDS
from yolo_jax.training.origin import choose_config
from yolo_jax.training.run_folder import PREDICTIONS, RunFolder, fingerprint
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
    run = Run(config, loss=loss, box_loss=box_loss, assigner=assigner, model=model)
    return run.start(run.config.out or f"runs/{epath.Path(str(run.config.data)).stem or 'run'}-{run.fingerprint()}")


class Run:
    """One that is checked and ready, and has written nothing yet. `parts` are the keywords of `train`."""

    def __init__(self, config: Config, **parts: Any) -> None:
        config = validate(Config, config, "config")
        if config.data is None:
            raise UserError("The config names no data. Set `data` to a dataset.")
        if config.task == "classification" and any(parts.get(keyword) for keyword in KEYWORDS.values()):
            raise UserError("`loss`, `box_loss` and `assigner` are for detection. Leave them out, or change the task.")
        self._setup = setup = set_up(config, **parts)
        self.config, self.inputs, sampler = setup.task.config, _identify(setup, parts), setup.task.loader.sampler
        self.epoch_images = sampler.steps_per_epoch * sampler.update_size

    def fingerprint(self, label: str | None = None, *, with_seed: bool = True) -> str:
        config = self.config if with_seed else dataclasses.replace(self.config, seed=0)
        return fingerprint(config, self.inputs | ({"label": label} if label else {}))

    def make_step(self) -> Step:
        """It compiles at its first call."""
        return parallel_step(self._setup.task.objective, self._setup.optimiser, self._setup.devices)

    def is_finished(self, path: epath.Path) -> bool:
        return (path / PREDICTIONS).exists()

    def start(self, path: epath.PathLike, step: Step | None = None) -> Result:
        """Or resume. `step` is one that an equal run has compiled."""
        folder = RunFolder(path, self.config, self.inputs)
        folder.keep_copies(self._setup.sources)
        _announce(self._setup, folder)
        return _run(self._setup, folder, step or self.make_step())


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


def _run(setup: Setup, folder: RunFolder, step: Step) -> Result:
    task, optimiser, devices = setup.task, setup.optimiser, setup.devices
    config, spec, network = task.config, task.spec, task.objective.model
    with contextlib.closing(Checkpoints(folder.checkpoints)) as checkpoints:
        template = jax.eval_shape(
            lambda: first_state(initialise(network, jax.random.key(0)), optimiser, task.objective)
        )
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

        last, best = Loop(task, config, optimiser, devices, step, folder, checkpoints, save_best).run(start)

    save_curves(folder.curves, folder.lines)
    if config.diagnose and isinstance(task, DetectionTask):
        task.draw_assignment(last.averaged_variables(), last.loss_state, folder.assignment_picture)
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
        **{f"{role}=": parts.get(role) and identify_part(parts[role]) for role in (*KEYWORDS.values(), "model")},
        **{
            f"the file of loss.{role}": f"{', '.join(each)} ({digest(each.values())})"
            for role, each in setup.sources.items()
        },
    }
