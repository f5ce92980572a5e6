"""The loop around the compiled step: measure, log, validate, save, and stop when asked."""

import contextlib
import copy
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from etils import epath

from yolo_jax import hosts
from yolo_jax.config import Config
from yolo_jax.errors import Diverged, Stopped
from yolo_jax.report.progress import Progress, describe_epoch
from yolo_jax.stopping import StopRequest
from yolo_jax.training.checkpoints import Checkpoint
from yolo_jax.training.devices import Step, Vote
from yolo_jax.training.keeper import Keeper
from yolo_jax.training.step import Measurements
from yolo_jax.training.tally import Tally
from yolo_jax.training.task import Task
from yolo_jax.training.updates import Updates

logger = logging.getLogger(__name__)

LOG_EVERY = 200  # updates, within an epoch; its end always gets a line
MOST_SKIPPED = 10  # updates in a row that are not finite
REDRAW_SECONDS = 120
WARM_UPDATES, PROFILED_UPDATES = 2, 5

Callback = Callable[[dict[str, Any]], object]  # gets each line of the log, on the first host


@dataclass
class Loop:
    task: Task
    config: Config
    steps: int
    devices: Sequence[Any]
    step: Step
    keeper: Keeper
    flops_per_pixel: float  # of one sample's forward and backward pass
    callback: Callback | None = None

    def __post_init__(self) -> None:
        self._steps_per_epoch = self.steps // self.config.epochs
        self._update_size = self.config.batch_size * self.config.accumulate

    def run(self, start: Checkpoint) -> Checkpoint:
        """Train from any checkpoint to the end."""
        first = int(start.state.step)
        self._saved = first, len(start.history.lines)
        self._best_average, self._history = start.best_average, start.history
        self._divergence: tuple[int, Diverged] | None = None
        self._saved_at = self._drawn_at = self._timed_at = time.perf_counter()
        batches = self.task.batches(first, self.steps)
        self._updates = updates = Updates(self.step, start.state, self.config.seed, batches, self.devices)
        self._progress = Progress(self.steps, first, self._update_size, shown=self.keeper.active)
        with contextlib.closing(updates), self._progress, StopRequest() as self._request:
            self._vote = Vote(self.devices)
            try:
                self._log_and_save()  # it may have stopped during a validation
                if self.config.profile and first < self.steps:
                    self._train_until(min(first + WARM_UPDATES, self.steps - 1))
                    self._profile(min(updates.done + PROFILED_UPDATES, self.steps))
                self._train_until(self.steps)
                if updates.done < self.steps:
                    logger.info("Stopping early: %d epochs have brought no better model.", self.config.patience)
            except Stopped:
                self._save()
                with hosts.together():  # a launcher may kill all hosts when the first exits
                    self.keeper.wait()
                logger.info("Saved after update %d. The same command resumes the run.", updates.done)
                raise
            self.keeper.wait()
        return Checkpoint(updates.state(), self._best_average, self._history)

    def _train_until(self, stop: int) -> None:
        while self._updates.done < stop and not self._is_stale():
            side, waited = self._updates.advance()
            self._history.tally.waiting += waited
            self._history.tally.flops += self.flops_per_pixel * side**2 * self._update_size
            self._read(leave=1)
            self._stop_if_diverged(by=self._updates.done - 1)
            self.keeper.check()
            if signal := self._vote.greatest(self._request.signal):
                raise Stopped(signal)
            self._log_and_save()

    def _is_stale(self) -> bool:
        """Only right after a validation. A tie is no gain, but a run that has scored nothing yet goes on."""
        lines, patience = self._history.lines, self.config.patience
        if not (patience and lines and lines[-1]["step"] == self._updates.done and "fitness" in lines[-1]):
            return False
        best = max(lines, key=lambda line: line.get("fitness", -math.inf))
        return best["fitness"] > 0 and lines[-1]["epoch"] - best["epoch"] >= patience

    def _profile(self, stop: int) -> None:
        def trace(folder: epath.Path) -> None:
            with jax.profiler.trace(folder, create_perfetto_trace=True):
                self._train_until(stop)
                self._read()

        self.keeper.add("profile", trace)
        self._train_until(stop)  # on the other hosts

    def _read(self, *, leave: int = 0) -> None:
        for step, measurements in self._updates.read(leave=leave):
            self._check_finite(step, measurements)
            self._history.tally.add(measurements)
            self._progress.advance(math.ceil(step / self._steps_per_epoch))
        before, self._timed_at = self._timed_at, time.perf_counter()
        self._history.tally.seconds += self._timed_at - before

    def _log_and_save(self) -> None:
        """The log's steps are fixed, and saves change nothing, so each host may decide on them alone."""
        done, lines = self._updates.done, self._history.lines
        within_epoch, every = done % self._steps_per_epoch, self.config.save_every
        if logs := within_epoch % LOG_EVERY == 0 and done > (lines[-1]["step"] if lines else 0):
            self._log(math.ceil(done / self._steps_per_epoch), ends_epoch=not within_epoch)
        is_due = done == self.steps or self._is_stale() or not (within_epoch if every == "auto" else done % every)
        if is_due or time.perf_counter() > self._saved_at + self.config.save_seconds:
            self._save()
        if logs and self.callback and self.keeper.active:  # after the save, as it may fail
            self.callback(copy.deepcopy(lines[-1]))

    def _log(self, epoch: int, *, ends_epoch: bool) -> None:
        self._read()
        self._stop_if_diverged(by=self._updates.done)
        history, metrics, tally = self._history, {}, self._history.tally
        with hosts.together():
            timings = hosts.gather(tally.timings(self._update_size), "a line of the log")
            if ends_epoch and (epoch % self.config.validate_every == 0 or epoch == self.config.epochs):
                state = self._updates.state()
                metrics = self.task.evaluate(state.averaged_variables(), self._request.watch)
        slowest = max(timings, key=lambda each: each["waiting_for_data"])
        history.lines.append({"step": self._updates.done, "epoch": epoch, **tally.means(), **slowest, **metrics})
        history.tally, self._timed_at = Tally(), time.perf_counter()
        is_best = metrics and metrics["fitness"] >= history.best.get("fitness", -math.inf)
        if is_best:
            history.best, self._best_average = {"epoch": epoch, **metrics}, state.average
        if not self._saved[0]:  # a folder with results and no checkpoint is refused
            self._save()
        self.keeper.log(history.lines)
        if is_best:
            self.keeper.save_best(self._best_average)
        if ends_epoch:
            self.keeper.log_events(history.lines, epoch)
            logger.info(describe_epoch(history.lines[-1], self.config.epochs))
        if self._timed_at > self._drawn_at + REDRAW_SECONDS:
            self.keeper.draw_curves(history.lines)
            self._drawn_at = self._timed_at

    def _save(self) -> None:
        reached = self._updates.done, len(self._history.lines)
        if self.keeper.active and reached > self._saved:
            self._read()
            self.keeper.save(Checkpoint(self._updates.state(), self._best_average, self._history))
        self._saved, self._saved_at = reached, time.perf_counter()

    def _stop_if_diverged(self, *, by: int) -> None:
        """The first host reads further when it saves, so `by` is the update up to which every host has read."""
        if self._divergence and self._divergence[0] <= by:
            with hosts.together():  # a launcher may kill all hosts when the first exits
                raise self._divergence[1]

    def _check_finite(self, step: int, measurements: Measurements) -> None:
        skipped = self._history.skipped_in_a_row = 0 if measurements.applied else self._history.skipped_in_a_row + 1
        if skipped >= min(MOST_SKIPPED, self.steps) and not self._divergence:
            values = {f"the {name} term": value for name, value in measurements.terms.items()}
            wrong = [name for name, value in values.items() if not np.isfinite(value)]
            self._divergence = (
                step,
                Diverged(
                    f"Training stopped at step {step}: {' and '.join(wrong) or 'the gradient'} was not finite, and "
                    f"{skipped} updates in a row were skipped. Lower --optimiser.rate, or mend the loss."
                ),
            )
