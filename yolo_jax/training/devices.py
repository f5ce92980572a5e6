"""Which devices a run uses, and how the step is driven on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from yolo_jax.data.loader import Batch
from yolo_jax.errors import UserError
from yolo_jax.training.optimiser import Optimiser
from yolo_jax.training.step import Measurements, TrainState, train_step
from yolo_jax.training.task import Objective

AXIS = "devices"

Step = Callable[[TrainState, Batch, jax.Array], tuple[TrainState, Measurements]]


def choose_devices(batch_size: int, devices: Sequence[Any]) -> Sequence[Any]:
    """All accelerators, or as many CPU devices as divide the batch."""
    count = len(devices)
    if devices[0].platform == "cpu":
        return devices[: max(used for used in range(1, count + 1) if batch_size % used == 0)]
    if batch_size % count:
        nearest = count * max(round(batch_size / count), 1)
        raise UserError(f"A batch of {batch_size} doesn't divide among {count} devices. Use --batch-size {nearest}.")
    return devices


def parallel_step(objective: Objective, optimiser: Optimiser, devices: Sequence[Any]) -> Step:
    """The state is donated, and has no device axis. The step compiles once for each input size and label capacity."""
    step = functools.partial(train_step, objective=objective, optimiser=optimiser, axis_name=AXIS)
    return jax.pmap(step, AXIS, in_axes=(None, 0, None), out_axes=None, donate_argnums=0, devices=devices)


def replicate(tree: Any, devices: Sequence[Any]) -> Any:
    """Place a state as the step returns it. Otherwise the second step would compile again."""
    return jax.device_put(tree, NamedSharding(Mesh(devices, (AXIS,)), PartitionSpec()), may_alias=False)
