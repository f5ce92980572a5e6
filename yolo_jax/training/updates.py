"""The compiled step, kept busy: each update is read back only after the next is on its way."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from yolo_jax.compiling import to_host
from yolo_jax.data.loader import Batch
from yolo_jax.training.devices import Step, replicate
from yolo_jax.training.step import Measurements, TrainState


class Updates:
    def __init__(
        self, step: Step, state: TrainState, seed: int, batches: Iterator[Batch], devices: Sequence[Any]
    ) -> None:
        self.done = int(state.step)
        self._step, self._batches = step, batches
        self._state, self._key = replicate((state, jax.random.key(seed)), devices)
        self._unread: list[Measurements] = []
        self._fetcher = ThreadPoolExecutor(1)
        self._upcoming = self._fetcher.submit(next, batches, None)

    def advance(self) -> tuple[int, float]:
        """Gives the input's side, and the seconds for which the devices had nothing to do."""
        if not self._upcoming.done():
            jax.block_until_ready(self._unread)
        began, batch = time.perf_counter(), self._upcoming.result()
        waited = time.perf_counter() - began
        assert batch is not None
        self._upcoming = self._fetcher.submit(next, self._batches, None)
        self._state, measurements = self._step(self._state, batch, self._key)
        self._unread.append(measurements)
        self.done += 1
        return int(batch.size), waited

    def read(self, *, leave: int = 0) -> Iterator[tuple[int, Measurements]]:
        """Those not yet read, after their numbers."""
        while len(self._unread) > leave:
            yield self.done - len(self._unread) + 1, to_host(self._unread.pop(0))

    def state(self) -> TrainState:
        """A copy: on a CPU, `to_host` gives views of what the next step is to overwrite."""
        return jax.tree.map(lambda x: x.copy(), to_host(self._state))

    def close(self) -> None:
        self._fetcher.shutdown(wait=False)
