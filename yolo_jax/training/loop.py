"""The loop around the compiled step: measure, log, validate, save."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from yolo_jax.config import Config
from yolo_jax.errors import Diverged
from yolo_jax.report.plots import save_curves
from yolo_jax.report.progress import Progress, describe_epoch
from yolo_jax.training.checkpoints import Checkpoint, Checkpoints
from yolo_jax.training.devices import Step, replicate
from yolo_jax.training.optimiser import Optimiser
from yolo_jax.training.run_folder import RunFolder
from yolo_jax.training.step import Measurements, TrainState, Variables
from yolo_jax.training.task import Task

logger = logging.getLogger(__name__)

LOG_EVERY = 200  # updates, within an epoch; its end always gets a line
MOST_SKIPPED = 10  # updates in a row that are not finite
REDRAW_SECONDS = 120


@dataclass
class Loop:
    task: Task
    config: Config
    optimiser: Optimiser
    devices: Sequence[Any]
    step: Step
    folder: RunFolder
    checkpoints: Checkpoints
    save_best: Callable[[Variables], None]

    def __post_init__(self) -> None:
        self._steps_per_epoch = self.optimiser.steps // self.config.epochs
        self._update_size = self.config.batch_size * self.config.accumulate
        self._skipped_in_a_row = 0

    def run(self, start: Checkpoint) -> Checkpoint:
        """Train from a checkpoint, which lies at the end of an epoch, to the end."""
        done, best = int(start.state.step), start.best
        self._state, self._key = replicate((start.state, jax.random.key(self.config.seed)), self.devices)
        self._batches = self.task.batches(done, self.optimiser.steps)
        drawn = time.monotonic()
        with Progress(self.optimiser.steps, done, self._update_size) as progress:
            for epoch in range(done // self._steps_per_epoch + 1, self.config.epochs + 1):
                line = self._train_epoch(epoch, progress)
                state: TrainState = jax.device_get(self._state)
                validated = epoch % self.config.validate_every == 0 or epoch == self.config.epochs
                metrics = self.task.evaluate(state.averaged_variables()) if validated else {}
                self.folder.log(line := line | metrics)
                if metrics and metrics["fitness"] >= best.get("fitness", -math.inf):
                    best = {"epoch": epoch, **metrics}
                    self.save_best(state.averaged_variables())
                self.checkpoints.save(Checkpoint(state, best))
                logger.info(describe_epoch(line, self.config.epochs))
                if time.monotonic() > drawn + REDRAW_SECONDS:
                    save_curves(self.folder.curves, self.folder.lines)
                    drawn = time.monotonic()
        return Checkpoint(jax.device_get(self._state), best)

    def _train_epoch(self, epoch: int, progress: Progress) -> dict[str, Any]:
        """Logs all of the epoch's lines but the last, which it gives."""
        first, last = (epoch - 1) * self._steps_per_epoch, epoch * self._steps_per_epoch
        for start in range(first, last, LOG_EVERY):
            stop, began, measured = min(start + LOG_EVERY, last), time.perf_counter(), []
            for step, measurements in enumerate(self._updates(stop - start), start + 1):
                self._check_finite(step, measurements)
                measured.append(measurements)
                progress.advance(epoch)
            speed = len(measured) * self._update_size / (time.perf_counter() - began)
            line = {"step": stop, "epoch": epoch, **_summarise(measured), "images_per_second": round(speed, 1)}
            if stop < last:
                self.folder.log(line)
        return line

    def _updates(self, count: int) -> Iterator[Measurements]:
        """Each update is read back only after the next is on its way, so the devices don't wait for the host."""
        pending = []
        for _ in range(count):
            self._state, measurements = self.step(self._state, next(self._batches), self._key)
            pending.append(measurements)
            if len(pending) > 1:
                yield jax.device_get(pending.pop(0))
        yield jax.device_get(pending[0])

    def _check_finite(self, step: int, measurements: Measurements) -> None:
        self._skipped_in_a_row = 0 if measurements.applied else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= min(MOST_SKIPPED, self.optimiser.steps):
            values = {f"the {name} term": value for name, value in measurements.terms.items()}
            wrong = [name for name, value in values.items() if not np.isfinite(value)]
            raise Diverged(
                f"Training stopped at step {step}: {' and '.join(wrong) or 'the gradient'} was not finite, and "
                f"{self._skipped_in_a_row} updates in a row were skipped. Lower --optimiser.rate, or mend the loss."
            )


def _summarise(measured: Sequence[Measurements]) -> dict[str, Any]:
    """Means over the updates that were applied."""
    applied = [each for each in measured if each.applied]
    summary: dict[str, Any] = {"rate": float(measured[-1].rate), "skipped": len(measured) - len(applied)}
    if applied:
        summary["loss"] = {name: float(np.mean([each.terms[name] for each in applied])) for name in applied[0].terms}
        summary["gradient_norm"] = float(np.mean([each.gradient_norm for each in applied]))
        sums = {name: np.array([each.reported[name] for each in applied]).sum(axis=0) for name in applied[0].reported}
        means = {name: float(total / count) for name, (total, count) in sums.items() if count and np.isfinite(total)}
        summary |= {"reported": means} if means else {}
    return summary
