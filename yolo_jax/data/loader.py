"""The training stream. The host only decodes images and pads labels; the step does the rest."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from jaxtyping import Array, Int

from yolo_jax.augment import Canvases, Sample
from yolo_jax.config import Resize
from yolo_jax.data.example import Split
from yolo_jax.data.fitting import fitted_size, stretch
from yolo_jax.data.sampling import Sampler, Update
from yolo_jax.ops import Truths

UPDATES_AHEAD = 2


@jax.tree_util.register_static
class InputSize(int):
    """Part of a Batch's structure and not one of its arrays, so the step compiles once for each."""


class Batch(NamedTuple):
    """One update's data for one host. Every leaf has a leading axis over the host's devices."""

    shared: Any  # what all of a device's mini-batches draw on
    samples: Any  # leaves are (devices, mini-batches, samples, …)
    positions: Int[Array, "devices mini_batches samples"]  # in the whole update; they seed the augmentation
    size: InputSize  # the side of the samples that are to be made


def label_counts(split: Split) -> Int[np.ndarray, "images"]:
    """A crowd is a region, not an object: it is not trained on."""
    return np.array([np.count_nonzero(~annotation.crowd) for annotation in split.annotations])


@dataclass(frozen=True)
class Loader:
    """A device gets consecutive samples of an update, and deals them out to its mini-batches in turn.

    So each mini-batch holds the same samples on any number of devices.
    """

    split: Split
    sampler: Sampler
    side: int  # of the canvases
    accumulate: int = 1
    local_devices: int = 1
    host: int = 0
    hosts: int = 1
    resize: Resize = "letterbox"
    sizes: tuple[int, ...] = ()  # of the input, to draw among; by default, `side` alone

    def stream(self, start: int, stop: int) -> Iterator[Batch]:
        """This host's Batches for the steps from `start` up to `stop`."""
        samples = self._samples_by_device[self.host * self.local_devices :][: self.local_devices]
        decoded = self.sampler.images_used_by(range(samples[0].start, samples[-1].stop))
        ahead = max(UPDATES_AHEAD * len(decoded), 2 * self.split.readers)
        update_at = functools.lru_cache(maxsize=ahead // len(decoded) + 4 * UPDATES_AHEAD)(self.sampler.update)

        def decode(index: int) -> dict[str, Any]:
            step, position = divmod(index, len(decoded))
            image = self.split.shrunk_image(int(update_at(step).images[decoded[position]]), self.side)
            size = (self.side, self.side) if self.resize == "stretch" else fitted_size(image, self.side)
            return {"step": step, "pixels": stretch(image, size)[0], "size": size}

        def collate(images: Sequence[dict[str, Any]]) -> Batch:
            step = images[0]["step"]
            size = InputSize(self.sampler.input_size(step, self.sizes or (self.side,)))
            return self._collate(update_at(step), dict(zip(decoded, images, strict=True)), samples, size)

        reading = grain.ReadOptions(self.split.readers, ahead)
        images = grain.MapDataset.range(start * len(decoded), stop * len(decoded)).map(decode)
        batches = images.to_iter_dataset(reading).batch(len(decoded), batch_fn=collate)
        return iter(grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=UPDATES_AHEAD))

    @functools.cached_property
    def _samples_by_device(self) -> list[range]:
        share = self.sampler.update_size // (self.hosts * self.local_devices)
        return [range(start, start + share) for start in range(0, self.sampler.update_size, share)]

    @functools.cached_property
    def _pool_size(self) -> int:
        """The most images that any host's device draws on: all must run the same program."""
        return max(len(self.sampler.images_used_by(samples)) for samples in self._samples_by_device)

    def _collate(
        self, update: Update, images: dict[int, dict[str, Any]], samples: list[range], size: InputSize
    ) -> Batch:
        devices, share, capacity = len(samples), len(samples[0]), self.sampler.capacity(update)
        pools = [self.sampler.images_used_by(device_samples) for device_samples in samples]
        pixels = np.zeros((devices, self._pool_size, self.side, self.side, 3), np.uint8)
        sizes = np.ones((*pixels.shape[:2], 2), np.int32)
        chosen = np.zeros((devices, share, self.sampler.layers, 4), np.int32)
        boxes = np.zeros((devices, share, capacity, 4), np.float32)
        labels, tiles = np.zeros((2, devices, share, capacity), np.int32)
        valid = np.zeros((devices, share, capacity), bool)

        for device, pool in enumerate(pools):
            for slot, position in enumerate(pool):
                sizes[device, slot] = width, height = images[position]["size"]
                pixels[device, slot, :height, :width] = images[position]["pixels"]
            for row, sample in enumerate(samples[device]):
                chosen[device, row] = update.tiles[sample] - pool.start
                filled = 0
                for (layer, tile), position in np.ndenumerate(update.tiles[sample]):
                    annotation = self.split.annotations[update.images[position]]
                    objects = ~annotation.crowd
                    where = device, row, slice(filled, filled := filled + int(objects.sum()))
                    boxes[where] = annotation.boxes[objects] * (images[position]["size"] * 2)
                    labels[where], tiles[where], valid[where] = annotation.labels[objects], 4 * layer + tile, True

        def deal(array: np.ndarray) -> Any:
            return array.reshape(devices, -1, self.accumulate, *array.shape[2:]).swapaxes(1, 2)

        dealt = Sample(
            deal(chosen.reshape(devices, share, -1)), Truths(deal(boxes), deal(labels), deal(valid)), deal(tiles)
        )
        return Batch(Canvases(pixels, sizes), dealt, deal(np.array(samples, np.int32)), size)  # type: ignore[arg-type]
