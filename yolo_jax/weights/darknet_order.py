"""A model's convs in the order of a Darknet file, which has no names: only this order says what a number is."""

import math
from typing import NamedTuple

from yolo_jax.models import ModelSpec, build_model, is_head
from yolo_jax.models.darknet.graph import read_graph
from yolo_jax.weights.shapes import Shapes, variable_shapes


class Conv(NamedTuple):
    label: str  # for messages
    arrays: Shapes  # bias and kernel; with a norm: β, γ, mean, variance and kernel
    level: int | None  # if it makes an output

    @property
    def floats(self) -> int:
        return sum(map(math.prod, self.arrays.values()))


def convs_in_file_order(spec: ModelSpec) -> list[Conv]:
    """Our YOLOv2 and YOLOv4 make their blocks in that order. A level's output conv follows `neck/output{level}`."""
    shapes = variable_shapes(build_model(spec))
    convs = [_conv(name, shapes, spec) for name in shapes if name.rstrip("0123456789").endswith("/kernel")]
    if spec.cfg is not None:
        return convs
    places = {conv.label: index for index, conv in enumerate(convs)}
    return sorted(convs, key=lambda conv: places.get(f"neck/output{conv.level}", places[conv.label]))


def _conv(kernel: str, shapes: Shapes, spec: ModelSpec) -> Conv:
    block, _, number = kernel.removeprefix("params/").rpartition("/kernel")
    norm = [f"params/{block}/norm/bias", f"params/{block}/norm/scale"]
    norm += [f"batch_stats/{block}/norm/mean", f"batch_stats/{block}/norm/variance"]
    names = [name for name in (f"params/{block}/bias{number}", *norm, kernel) if name in shapes]
    label = block + number
    level = int(label.removeprefix("head")) if is_head(kernel) else None
    if spec.cfg is not None:
        label = f"layer {block.removeprefix('layer') if level is None else read_graph(spec.cfg).heads[level]}"
    return Conv(label, {name: shapes[name] for name in names}, level)
