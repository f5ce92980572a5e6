"""What a Detector and a Classifier share: a folded model, fed from threads in batches of a few shapes."""

import abc
import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from yolo_jax.compiling import Compiled, compiled
from yolo_jax.config import Inference
from yolo_jax.data.fitting import Pixels, Placement
from yolo_jax.data.frames import IN_MEMORY
from yolo_jax.data.image_decoders import CUT_JPEG, DAMAGED_JPEG
from yolo_jax.errors import UserError
from yolo_jax.forking import refuse_forked_process
from yolo_jax.identity import identifying_fields, identifying_repr
from yolo_jax.inference.batching import batch_alike, in_order
from yolo_jax.inference.inputs import each_image, read_image
from yolo_jax.inference.sources import Source, Unreadable
from yolo_jax.layers import fold_norms
from yolo_jax.machine import usable_cores
from yolo_jax.models import ModelBuilder, build_model
from yolo_jax.models.darknet.graph import read_graph
from yolo_jax.storage import digest
from yolo_jax.threads import UntilFailure, map_ahead
from yolo_jax.weights import Weights

logger = logging.getLogger(__name__)

ACCELERATOR_BATCH = 32

Result = TypeVar("Result")
Images = Shaped[Array, "*batch height width 3"]


class Fitted(NamedTuple):
    about: dict[str, Any]  # the fields that every Result has of its image
    pixels: Pixels
    placement: Placement
    is_labelled: bool = False


class Predictor(abc.ABC, Generic[Result]):
    """It compiles once for each input shape and device that it meets."""

    def __init__(self, weights: Weights, settings: Inference | None = None, model: ModelBuilder | None = None) -> None:
        self.spec, self.settings, self._builder = weights.spec, settings or Inference(), model
        self.classes = self.spec.classes
        self.image_size = self.settings.image_size or self.spec.image_size
        self.input_shape = self.spec.input_shape(self.image_size)
        self.model = build_model(self.spec, model, precision=self.settings.precision)
        self.variables = fold_norms(jax.device_get(weights.variables), self.spec.epsilon)
        self._warned_of: set[str] = set()

        # A CPU is fastest on single images, one a core.
        self._on_cpu = jax.default_backend() == "cpu"
        self.batch_size = self.settings.batch_size or (1 if self._on_cpu else ACCELERATOR_BATCH)

    @functools.cached_property
    def _copies(self) -> list[Any]:
        """Holds the variables on each device. A CPU's virtual devices would only add compilations."""
        devices = jax.local_devices()[:1] if self._on_cpu else jax.local_devices()
        return [jax.device_put(self.variables, device) for device in devices]

    @functools.cached_property
    def _compiled(self) -> Compiled:
        return compiled(self.program)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no device and nothing compiled, so it opens on any machine."""
        return type(self), (Weights(self.spec, self.variables), self.settings, self._builder)

    def with_settings(self, settings: Inference) -> Self:
        return type(self)(Weights(self.spec, self.variables), settings, self._builder)

    def identity(self) -> dict[str, Any]:
        """All that its results depend on."""
        settings = identifying_fields(self.settings) | {"image_size": self.image_size, "batch_size": None}
        settings["classes"] = self.settings.classes and sorted(set(map(str, self.settings.classes)))
        layers = dataclasses.replace(self.spec, cfg=self.spec.cfg and identifying_repr(read_graph(self.spec.cfg)))
        return {"the model": digest([identifying_repr(layers), *jax.tree.leaves(self.variables)])} | settings

    def apply(self, images: Images) -> Any:
        """Pure and padded, for use inside `jit` or `vmap`. Images are RGB, uint8 or in [0, 1], and are not resized."""
        refuse_forked_process()
        outputs = self._compiled.nested(self.variables, jnp.reshape(images, (-1, *images.shape[-3:])))
        return jax.tree.map(lambda x: x.reshape(images.shape[:-3] + x.shape[1:]), outputs)

    def predict(self, sources: Source | Iterable[Source]) -> Iterator[Result]:
        """Yields a result for each image or frame, lazily and in order.

        A source is a path as the command takes it, an RGB array, a Pillow image, or a file's bytes or open file.
        """
        for result in self.try_predict(sources):
            if isinstance(result, Unreadable):
                raise UserError(result.error)
            yield result

    def try_predict(self, sources: Source | Iterable[Source]) -> Iterator[Result | Unreadable]:
        """Like `predict`, but an image that can't be read gives an Unreadable, and the job goes on."""
        refuse_forked_process()
        cores = usable_cores()
        fitted = UntilFailure(map(self._warn, map_ahead(self._read, each_image(sources), threads=min(cores, 32))))
        batches = batch_alike(fitted, lambda item: isinstance(item, Fitted) and item.pixels.shape, self.batch_size)
        in_flight = min(cores, 16) + 1 if self._on_cpu else 2 * len(self._copies)
        yield from in_order(map_ahead(self._run_batch, enumerate(batches), in_flight))
        fitted.raise_failure()

    @abc.abstractmethod
    def fit(self, image: Pixels) -> tuple[Pixels, Placement]:
        """An image of any size, as `apply` should see it."""

    @property
    @abc.abstractmethod
    def program(self) -> Callable[[Any, Images], Any]:
        """From the variables and a batch. It equals that of any other predictor that computes the same."""

    @abc.abstractmethod
    def _result(self, item: Fitted, outputs: Any) -> Result: ...

    def _read(self, source: Any) -> Fitted | Unreadable:
        if isinstance(image := read_image(source, self.image_size), Unreadable):
            return image
        pixels, placement = self.fit(image.picture.pixels)
        width, height = (image.picture.shrinkage * side for side in placement.original)
        about: dict[str, Any] = {"image": image.name, "width": width, "height": height, "source": image.source}
        about |= {"frame": image.frame, "time": image.time}
        about |= {"warnings": image.picture.warnings, "oddities": image.picture.oddities}
        return Fitted(about, pixels, placement._replace(original=(width, height)), image.is_labelled)

    def _warn(self, item: Fitted | Unreadable) -> Fitted | Unreadable:
        """Logs every damaged image, and the first image that has any other warning."""
        if isinstance(item, Fitted) and not item.is_labelled:
            name = item.about["image"] or IN_MEMORY
            for warning in item.about["warnings"]:
                if warning in (CUT_JPEG, DAMAGED_JPEG):
                    logger.warning("%s: %s.", name, warning)
                elif warning not in self._warned_of:
                    self._warned_of.add(warning)
                    logger.warning("%s: %s. Others like it are marked only in their results.", name, warning)
        return item

    def _run_batch(self, numbered: tuple[int, list[tuple[int, Any]]]) -> list[tuple[int, Result | Unreadable]]:
        turn, batch = numbered
        if isinstance(batch[0][1], Unreadable):
            return batch
        images = np.zeros((self.batch_size, *batch[0][1].pixels.shape), np.uint8)
        np.stack([item.pixels for _, item in batch], out=images[: len(batch)])
        variables = self._copies[turn % len(self._copies)]
        outputs = jax.device_get(self._compiled.run(variables, images, wide_vectors=self._builder is None))
        return [
            (number, self._result(item, jax.tree.map(operator.itemgetter(row), outputs)))
            for row, (number, item) in enumerate(batch)
        ]


def as_fractions(images: Images) -> Float[Array, "*batch height width 3"]:
    return images if jnp.issubdtype(images.dtype, jnp.floating) else images / 255
