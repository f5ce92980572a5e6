"""The Detector: files or arrays in, boxes in each image's own pixels out."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, Float32, Int32, Shaped

from yolo_jax.config import GREY, Inference, Suppression
from yolo_jax.data.fitting import Pixels, Placement, fitted_size, letterbox
from yolo_jax.errors import UserError
from yolo_jax.inference.batching import STRIDE, batch_alike, bucket_for, in_order, map_ahead
from yolo_jax.inference.inputs import Source, each_image, name_of, read_pixels
from yolo_jax.layers import fold_norms
from yolo_jax.machine import usable_cores
from yolo_jax.models import ModelBuilder, build_model, detect
from yolo_jax.ops import Detections
from yolo_jax.recipes import validate
from yolo_jax.weights import Weights, read_weights
from yolo_jax.weights.loading import check_fit, shapes_of, variable_shapes

logger = logging.getLogger(__name__)

ACCELERATOR_BATCH = 32


@dataclass(frozen=True)
class Found:
    """One image's detections, best first."""

    image: str | None  # the path, if it came from a file
    width: int
    height: int
    boxes: Float32[np.ndarray, "n 4"]  # (x1, y1, x2, y2) in the upright image's pixels
    scores: Float32[np.ndarray, "n"]
    labels: Int32[np.ndarray, "n"]
    names: list[str]


@dataclass(frozen=True)
class Unreadable:
    image: str | None
    error: str


class _Fitted(NamedTuple):
    name: str | None
    pixels: Pixels
    placement: Placement


def load(weights: epath.PathLike, *, model: ModelBuilder | None = None, **settings: Any) -> "Detector":
    """A Detector from a run's folder, a saved model or a YOLOv5 .pt. `settings` are the fields of `Inference`."""
    checked, loaded = validate(Inference, settings, "settings"), read_weights(weights)
    if loaded.spec.builder and model is None:
        raise UserError(
            f"{weights} was trained with your own model. Open it with load(…, model={loaded.spec.builder})."
        )
    detector = Detector(loaded, checked, model)
    check_fit(shapes_of(loaded.variables), variable_shapes(detector.model), str(weights), "Use an unmodified model.")
    return detector


class Detector:
    """A model with its norms folded. It compiles once for each input shape and device that it meets."""

    warn_at_limit = True

    def __init__(self, weights: Weights, settings: Inference | None = None, model: ModelBuilder | None = None) -> None:
        self.spec, self.settings = weights.spec, settings or Inference()
        self.classes = self.spec.classes
        self.image_size = self.settings.image_size or self.spec.image_size
        self.model = build_model(self.spec, model, precision=self.settings.precision)
        self.variables = fold_norms(jax.device_get(weights.variables), self.spec.epsilon)

        # A CPU is fastest on single images, one a core. Its virtual devices would only add compilations.
        self._on_cpu = jax.default_backend() == "cpu"
        devices = jax.local_devices()[:1] if self._on_cpu else jax.local_devices()
        self.batch_size = self.settings.batch_size or (1 if self._on_cpu else ACCELERATOR_BATCH)
        self._copies = [jax.device_put(self.variables, device) for device in devices]
        self._suppression = Suppression(
            **{f.name: getattr(self.settings, f.name) for f in dataclasses.fields(Suppression)}
        )

    def apply(self, images: Shaped[Array, "*batch height width 3"]) -> Detections:
        """Pure and padded, for use inside `jit` or `vmap`. Images are RGB, uint8 or in [0, 1], and are not resized."""
        batch = jnp.reshape(images, (-1, *images.shape[-3:]))
        detections = _detect(self.model, self._suppression, self.variables, batch)
        return jax.tree.map(lambda x: x.reshape(images.shape[:-3] + x.shape[1:]), detections)

    def predict(self, sources: Source | Iterable[Source]) -> Iterator[Found]:
        """Lazy, batched and in order. A source is a file, a folder, an RGB uint8 array, or a function giving one."""
        for result in self.try_predict(sources):
            if isinstance(result, Unreadable):
                raise UserError(result.error)
            yield result

    def try_predict(self, sources: Source | Iterable[Source]) -> Iterator[Found | Unreadable]:
        """Like `predict`, but an image that can't be read gives an Unreadable, and the job goes on."""
        cores = usable_cores()
        fitted = map_ahead(self._fit, each_image(sources), threads=min(cores, 32))
        batches = batch_alike(fitted, lambda item: isinstance(item, _Fitted) and item.pixels.shape, self.batch_size)
        in_flight = min(cores, 16) + 1 if self._on_cpu else 2 * len(self._copies)
        full = 0
        for result in in_order(map_ahead(self._run_batch, enumerate(batches), in_flight)):
            full += isinstance(result, Found) and len(result.scores) == self.settings.max_boxes
            yield result
        if full and self.warn_at_limit:
            logger.warning("%d images reached the limit of %d detections (max_boxes).", full, self.settings.max_boxes)

    def _fit(self, source: Source) -> _Fitted | Unreadable:
        try:
            image = read_pixels(source)
        except UserError as error:
            return Unreadable(name_of(source), str(error))
        side = self.image_size
        shape = (side, side) if self.settings.square else bucket_for(fitted_size(image, side), side)
        return _Fitted(name_of(source), *letterbox(image, shape))

    def _run_batch(self, numbered: tuple[int, list[tuple[int, Any]]]) -> list[tuple[int, Found | Unreadable]]:
        turn, batch = numbered
        if isinstance(batch[0][1], Unreadable):
            return batch
        images = np.zeros((self.batch_size, *batch[0][1].pixels.shape), np.uint8)
        np.stack([item.pixels for _, item in batch], out=images[: len(batch)])
        variables = self._copies[turn % len(self._copies)]
        detections = jax.device_get(_detect(self.model, self._suppression, variables, images))
        return [(number, self._found(item, *(x[row] for x in detections))) for row, (number, item) in enumerate(batch)]

    def _found(
        self, item: _Fitted, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, valid: np.ndarray
    ) -> Found:
        names = [self.classes[label] for label in labels[valid].tolist()]
        placement = item.placement
        return Found(
            item.name, *placement.original, placement.to_original(boxes[valid]), scores[valid], labels[valid], names
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _detect(
    model: nn.Module, settings: Suppression, variables: Any, images: Shaped[Array, "batch height width 3"]
) -> Detections:
    scaled = images if jnp.issubdtype(images.dtype, jnp.floating) else images / 255
    padding = [(0, 0), *((0, -side % STRIDE) for side in images.shape[1:3]), (0, 0)]
    levels: Any = model.apply(variables, jnp.pad(scaled, padding, constant_values=GREY / 255), train=False)
    return detect(levels, settings)
