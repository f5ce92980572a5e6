"""An ONNX graph as it is being built."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

Value = str | np.ndarray | np.generic  # a tensor's name, or a constant


class Graph:
    """Its one input has a free first side, `batch`, and every other free side is a multiple of that."""

    def __init__(self, input_name: str, batch: Any) -> None:
        self.input, self.batch = input_name, batch
        self.unflattened: dict[str, tuple[Value, tuple[Any, ...]]] = {}  # matrices, as the feature maps that they are
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Value, **attributes: Any) -> list[str]:
        name = f"{kind}_{len(self._nodes)}"
        outputs = [f"{name}_{index}" for index in range(count)]
        self._nodes.append(helper.make_node(kind, list(map(self._name, inputs)), outputs, name, **attributes))
        return outputs

    def shape(self, sides: Sequence[Any]) -> Value:
        if not any(map(jax.export.is_symbolic_dim, sides)):
            return np.array(sides, np.int64)
        batch = self.op("Shape", self.input, end=1)
        parts = [
            self.op("Mul", batch, np.int64(side // self.batch))
            if jax.export.is_symbolic_dim(side)
            else np.array([side])
            for side in sides
        ]
        return self.op("Concat", *parts, axis=0)

    def reshape(self, x: Value, sides: Sequence[Any]) -> str:
        return self.op("Reshape", x, np.array([-1 if jax.export.is_symbolic_dim(side) else side for side in sides]))

    def finish(self, images: Any, outputs: Mapping[str, tuple[Value, Any]]) -> onnx.GraphProto:
        """Each output comes with its shape and dtype. What none of them needs is left out."""
        ends = [helper.make_node("Identity", [self._name(value)], [name], name) for name, (value, _) in outputs.items()]
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes + ends):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        results = [_declare(name, like) for name, (_, like) in outputs.items()]
        constants = [each for each in self._constants if each.name in needed]
        return helper.make_graph(nodes[::-1], "yolo_jax", [_declare(self.input, images)], results, constants)

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        self._constants.append(numpy_helper.from_array(np.asarray(value), f"constant_{len(self._constants)}"))
        return self._constants[-1].name


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declare(name: str, like: Any) -> onnx.ValueInfoProto:
    sides = [str(side) if jax.export.is_symbolic_dim(side) else side for side in like.shape]
    return helper.make_tensor_value_info(name, element_type(like.dtype), sides)
