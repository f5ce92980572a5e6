"""`train`: start a run or resume it, and see it to its end."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
from etils import epath

from yolo_jax import hosts
from yolo_jax.config import Config
from yolo_jax.data.inspection import check_before_training
from yolo_jax.errors import UserError
from yolo_jax.losses import Assigner, BoxLoss, DetectionLoss
from yolo_jax.models import ModelBuilder, initialise
from yolo_jax.models.building import first_input_shape
from yolo_jax.models.cost import count_flops
from yolo_jax.models.darknet.graph import read_graph
from yolo_jax.recipes import validate
from yolo_jax.report.progress import describe_scores
from yolo_jax.scaling import describe_scaling
from yolo_jax.storage import Claim, absolute, digest, names_in, to_path
from yolo_jax.training import run_folder
from yolo_jax.training.cfg_settings import describe_unused_keys
from yolo_jax.training.checkpoints import Checkpoint, History
from yolo_jax.training.detection import DetectionTask
from yolo_jax.training.devices import Step, parallel_step
from yolo_jax.training.identity import identify_part
from yolo_jax.training.keeper import Keeper
from yolo_jax.training.loop import Callback, Loop
from yolo_jax.training.losses import KEYWORDS
from yolo_jax.training.origin import choose_config
from yolo_jax.training.setup import Setup, set_up
from yolo_jax.training.step import TrainState, first_state, unpack_average
from yolo_jax.training.switches import describe_switches
from yolo_jax.weights.saved import BEST_MODEL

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
    callback: Callback | None = None,
) -> Result:
    """Start the run that a Config, its settings or a recipe describes, or resume it.

    `callback` gets each line of the log, on the first host. The other keywords each replace one part.
    """
    if not isinstance(config, Config):
        config = choose_config(None, config) if isinstance(config, Mapping) else choose_config(config, {})
    run = Run(config, loss=loss, box_loss=box_loss, assigner=assigner, model=model)
    folder = run.config.out or f"runs/{epath.Path(str(run.config.data)).stem or 'run'}-{run.fingerprint()}"
    return run.start(folder, callback=callback)


class Run:
    """One that is checked and ready, and has written nothing yet. `parts` are the keywords of `train`."""

    def __init__(self, config: Config, **parts: Any) -> None:
        with hosts.together():
            config = validate(Config, config, "config")
            if config.data is None:
                raise UserError("The config names no data. Set `data` to a dataset.")
            if config.out and config.weights and absolute(config.out) == absolute(config.weights):
                raise UserError(f"--out {config.out} would hide the --weights of that name. Choose another.")
            if config.task == "classification" and any(parts.get(keyword) for keyword in KEYWORDS.values()):
                raise UserError(
                    "`loss`, `box_loss` and `assigner` are for detection. Leave them out, or change the task."
                )
            hosts.agree(
                run_folder.deciding_settings(config)
                | {"rematerialise": config.rematerialise, "patience": config.patience}
            )
            self._setup = setup = set_up(config, **parts)
            self.config, self.inputs, sampler = setup.task.config, _identify(setup, parts), setup.task.loader.sampler
            hosts.agree(self.inputs | run_folder.deciding_settings(self.config))
        self.epoch_images = sampler.steps_per_epoch * sampler.update_size

    def fingerprint(self, label: str | None = None, *, with_seed: bool = True) -> str:
        config = self.config if with_seed else dataclasses.replace(self.config, seed=0)
        return run_folder.fingerprint(config, self.inputs | ({"label": label} if label else {}))

    def make_step(self) -> Step:
        """It compiles at its first call."""
        return parallel_step(self._setup.task.objective, self._setup.optimiser, self._setup.devices)

    def is_finished(self, path: epath.Path) -> bool:
        return (path / run_folder.PREDICTIONS).exists()

    def start(self, path: epath.PathLike, step: Step | None = None, callback: Callback | None = None) -> Result:
        """Or resume. `step` is one that an equal run has compiled."""
        setup, folder = self._setup, to_path(path)
        task, (template, flops_per_pixel) = setup.task, _trace(setup)
        with contextlib.ExitStack() as cleanup:
            with hosts.together():
                # A command that is refused must not take the folder from a job that is running.
                resumes = hosts.is_first() and run_folder.holds_results(folder, self.config, self.inputs)
                if not hosts.gather(resumes, "the run's folder")[0]:
                    check_before_training(task.loader.split, task.validation, task.spec)
                claim = cleanup.enter_context(Claim(folder))
                _announce(setup, folder, template, flops_per_pixel)
                keeper = cleanup.enter_context(Keeper(claim, task.spec, active=hosts.is_first()))
                saved = hosts.from_first(self._open(claim, keeper, template) if keeper.active else None)
                start = saved or _first_checkpoint(setup, keeper)
            step = step or self.make_step()
            loop = Loop(
                task, self.config, setup.optimiser.steps, setup.devices, step, keeper, flops_per_pixel, callback
            )
            last = loop.run(start)
            with hosts.together():
                _draw_results(setup, keeper, last)
        best = last.history.best
        logger.info("Best: %s, at epoch %d: %s", ", ".join(describe_scores(best)), best["epoch"], folder / BEST_MODEL)
        return Result(folder, best)

    def _open(self, claim: Claim, keeper: Keeper, template: TrainState) -> Checkpoint | None:
        """The log and the best model may be ahead of the last checkpoint, or behind it."""
        if not run_folder.holds_results(claim.folder, self.config, self.inputs):
            run_folder.describe_run(claim, self.config, self.inputs, self._setup.sources)
        elif saved := keeper.checkpoints.latest(template):
            logger.info("Resuming after update %d of %d.", saved.state.step, self._setup.optimiser.steps)
            keeper.log(saved.history.lines)
            if saved.history.best:
                keeper.save_best(saved.best_average)
            return saved
        elif names_in(claim.folder) & {BEST_MODEL, run_folder.METRICS}:
            raise UserError(f"{claim.folder} holds a run, but no checkpoint to resume it from. Choose a new --out.")
        return None


def _announce(setup: Setup, folder: epath.Path, template: TrainState, flops_per_pixel: float) -> None:
    task, devices, described = setup.task, setup.devices, setup.origin.described
    spec, loader = task.spec, task.loader
    logger.info(
        "Training %s at %s px on %d images with %d labels of %d classes, and validating on %d, "
        "on %d %s device(s) of %d host(s), into %s",
        "the cfg's model" if spec.cfg else spec.builder or spec.architecture.family,
        *(", ".join(map(str, loader.sizes)), len(loader.split), loader.sampler.label_counts.sum(), len(spec.classes)),
        *(len(task.validation), len(devices), devices[0].platform.upper(), hosts.count(), folder),
    )
    parameters = sum(vector.size for vector in template.params.vectors.values())
    gigaflops = flops_per_pixel / 3 * task.config.image_size**2 / 1e9
    logger.info("It has %s parameters, and takes %.3g GFLOPs for an image.", f"{parameters:,}", gigaflops)
    logger.info(describe_scaling(task.config, setup.optimiser.steps))
    if switches := describe_switches(task.config):
        logger.info("%s", switches)
    if spec.cfg and described and (unused := describe_unused_keys(described, task.config)):
        logger.info("%s", unused)


def _trace(setup: Setup) -> tuple[TrainState, float]:
    """The state's shapes, and a sample's FLOPs per pixel. The backward pass is taken to be two forward ones."""
    objective = setup.task.objective
    traced = jax.jit(lambda: first_state(initialise(objective.model, jax.random.key(0)), setup.optimiser, objective))
    program = traced.trace()
    return program.out_info, 3 * count_flops(program.jaxpr.jaxpr) / math.prod(first_input_shape(objective.model))


def _first_checkpoint(setup: Setup, keeper: Keeper) -> Checkpoint:
    keeper.add(run_folder.BATCH, setup.task.draw_batch)
    state = jax.device_get(setup.first_state())
    return Checkpoint(state, state.average, History())


def _draw_results(setup: Setup, keeper: Keeper, last: Checkpoint) -> None:
    task, state = setup.task, last.state
    keeper.draw_curves(last.history.lines)
    if task.config.diagnose and isinstance(task, DetectionTask):
        keeper.add(run_folder.ASSIGNMENT, partial(task.draw_assignment, state.averaged_variables(), state.loss_state))
    keeper.wait()
    keeper.add(run_folder.PREDICTIONS, partial(task.draw_predictions, unpack_average(last.best_average)))


def _identify(setup: Setup, parts: dict[str, Any]) -> dict[str, str | None]:
    task, spec, weights = setup.task, setup.task.spec, setup.origin.weights
    return {
        "training data": task.loader.split.identity(),
        "validation data": task.validation.identity(),
        "weights": digest(jax.tree.leaves(weights.variables)) if weights else None,
        "cfg": spec.cfg and digest([repr(read_graph(spec.cfg))]),
        **{f"{role}=": parts.get(role) and identify_part(parts[role]) for role in (*KEYWORDS.values(), "model")},
        **{
            f"the file of loss.{role}": f"{', '.join(each)} ({digest(each.values())})"
            for role, each in setup.sources.items()
        },
    }
