"""What a Detector and a Classifier share: a folded model, fed from threads in batches of a few shapes."""

import abc
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from yolo_jax.config import Inference
from yolo_jax.data.fitting import Pixels, Placement
from yolo_jax.errors import UserError
from yolo_jax.inference.batching import batch_alike, in_order, map_ahead
from yolo_jax.inference.inputs import Source, each_image, name_of, read_pixels
from yolo_jax.layers import fold_norms
from yolo_jax.machine import usable_cores
from yolo_jax.models import ModelBuilder, build_model
from yolo_jax.weights import Weights

ACCELERATOR_BATCH = 32

Result = TypeVar("Result")
Images = Shaped[Array, "*batch height width 3"]


@dataclass(frozen=True)
class Unreadable:
    image: str | None
    error: str


class Fitted(NamedTuple):
    name: str | None
    pixels: Pixels
    placement: Placement


class Predictor(abc.ABC, Generic[Result]):
    """It compiles once for each input shape and device that it meets."""

    def __init__(self, weights: Weights, settings: Inference | None = None, model: ModelBuilder | None = None) -> None:
        self.spec, self.settings = weights.spec, settings or Inference()
        self.classes = self.spec.classes
        self.image_size = self.settings.image_size or self.spec.image_size
        self.input_shape = self.spec.input_shape(self.image_size)
        self.model = build_model(self.spec, model, precision=self.settings.precision)
        self.variables = fold_norms(jax.device_get(weights.variables), self.spec.epsilon)

        # A CPU is fastest on single images, one a core. Its virtual devices would only add compilations.
        self._on_cpu = jax.default_backend() == "cpu"
        devices = jax.local_devices()[:1] if self._on_cpu else jax.local_devices()
        self.batch_size = self.settings.batch_size or (1 if self._on_cpu else ACCELERATOR_BATCH)
        self._copies = [jax.device_put(self.variables, device) for device in devices]

    def apply(self, images: Images) -> Any:
        """Pure and padded, for use inside `jit` or `vmap`. Images are RGB, uint8 or in [0, 1], and are not resized."""
        outputs = self._run(self.variables, jnp.reshape(images, (-1, *images.shape[-3:])))
        return jax.tree.map(lambda x: x.reshape(images.shape[:-3] + x.shape[1:]), outputs)

    def predict(self, sources: Source | Iterable[Source]) -> Iterator[Result]:
        """Lazy, batched and in order. A source is a file, a folder, an RGB uint8 array, or a function giving one."""
        for result in self.try_predict(sources):
            if isinstance(result, Unreadable):
                raise UserError(result.error)
            yield result

    def try_predict(self, sources: Source | Iterable[Source]) -> Iterator[Result | Unreadable]:
        """Like `predict`, but an image that can't be read gives an Unreadable, and the job goes on."""
        cores = usable_cores()
        fitted = map_ahead(self._read, each_image(sources), threads=min(cores, 32))
        batches = batch_alike(fitted, lambda item: isinstance(item, Fitted) and item.pixels.shape, self.batch_size)
        in_flight = min(cores, 16) + 1 if self._on_cpu else 2 * len(self._copies)
        return in_order(map_ahead(self._run_batch, enumerate(batches), in_flight))

    @abc.abstractmethod
    def _fit(self, image: Pixels) -> tuple[Pixels, Placement]: ...

    @abc.abstractmethod
    def _run(self, variables: Any, images: Any) -> Any:
        """One compiled call."""

    @abc.abstractmethod
    def _result(self, item: Fitted, outputs: Any) -> Result: ...

    def _read(self, source: Source) -> Fitted | Unreadable:
        try:
            image = read_pixels(source)
        except UserError as error:
            return Unreadable(name_of(source), str(error))
        return Fitted(name_of(source), *self._fit(image))

    def _run_batch(self, numbered: tuple[int, list[tuple[int, Any]]]) -> list[tuple[int, Result | Unreadable]]:
        turn, batch = numbered
        if isinstance(batch[0][1], Unreadable):
            return batch
        images = np.zeros((self.batch_size, *batch[0][1].pixels.shape), np.uint8)
        np.stack([item.pixels for _, item in batch], out=images[: len(batch)])
        outputs = jax.device_get(self._run(self._copies[turn % len(self._copies)], images))
        return [
            (number, self._result(item, jax.tree.map(operator.itemgetter(row), outputs)))
            for row, (number, item) in enumerate(batch)
        ]


def as_fractions(images: Images) -> Float[Array, "*batch height width 3"]:
    return images if jnp.issubdtype(images.dtype, jnp.floating) else images / 255
