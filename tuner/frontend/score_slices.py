"""Rewrites ONNX nodes so that a large attention takes its queries a slice at a time.

Our kernels never hold all the scores, but ONNX Runtime would, and for a long sequence no machine
has the memory. Each row of the scores depends only on the same row of what it is made from, so the
slices give exactly what the model gives.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tuner.frontend.nodes import names_read_by
from tuner.frontend.onnx_model import attributes_of

MAX_WHOLE_ELEMENTS = 1 << 26
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Min", "Max", "Neg", "Abs", "Tanh"}
_COMPARING = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"}
_CHOOSING = {"Where", "And", "Or", "Not", "Cast", "CastLike", "Identity"}
_ELEMENT_WISE = _ARITHMETIC | _COMPARING | _CHOOSING
_RESHAPING = {"Reshape", "Squeeze", "Unsqueeze"}
_OTHERS = {"Slice", "Expand", "ConstantOfShape", "Trilu", "Softmax", "MatMul"}
SLICEABLE = _ELEMENT_WISE | _RESHAPING | _OTHERS
Shapes = Mapping[str, Sequence[int]]


class _Slicer:
    def __init__(self, graph: onnx.GraphProto, shapes: Shapes) -> None:
        self.shapes = shapes
        self.producers = {name: node for node in graph.node for name in node.output}
        self._values = {tensor.name: tensor for tensor in graph.initializer}
        self.nodes: list[onnx.NodeProto] = []
        self._slices: dict[tuple[str, range], str] = {}

    def is_large(self, name: str) -> bool:
        return math.prod(self.shapes.get(name, ())) > MAX_WHOLE_ELEMENTS

    def emit(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"slice of queries {len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def integers(self, values: int | Sequence[int]) -> str:
        return self.emit("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def has_softmax_behind(self, name: str) -> bool:
        node = self.producers.get(name)
        if node is None or node.op_type == "MatMul" or not self.is_large(name):
            return False
        return node.op_type == "Softmax" or any(map(self.has_softmax_behind, node.input))

    def rows_of(self, name: str, rows: range) -> str:
        """Those rows of the tensor, or all of it if it is the same for every row."""
        shape = self.shapes[name]
        if len(shape) < 2 or shape[-2] == 1:
            return name
        if (name, rows) not in self._slices:
            computed = (
                self._computed(self.producers.get(name), rows) if self.is_large(name) else None
            )
            self._slices[name, rows] = computed or self._taken(name, rows)
        return self._slices[name, rows]

    def _taken(self, name: str, rows: range) -> str:
        return self.emit("Gather", name, self.integers(rows), axis=len(self.shapes[name]) - 2)

    def _may_reverse(self, slicing: onnx.NodeProto) -> bool:
        steps = [self._values.get(name) for name in slicing.input[4:]]
        return any(step is None or (numpy_helper.to_array(step) < 0).any() for step in steps)

    def _computed(self, node: onnx.NodeProto | None, rows: range) -> str | None:
        """From the same rows of the node's inputs, if it works row by row."""
        if node is None or not all(name in self.shapes for name in node.input):
            return None
        operator, inputs, attributes = node.op_type, list(node.input), attributes_of(node)
        first, whole = self.shapes[inputs[0]], list(self.shapes[node.output[0]])
        sliced_shape = [*whole[:-2], len(rows), whole[-1]]
        is_along_rows = attributes.get("axis", -1) in (-1, len(whole) - 1)
        keeps_rows = math.prod(first) == math.prod(whole) and list(first[-2:]) == whole[-2:]
        if operator in _ELEMENT_WISE or (operator == "Softmax" and is_along_rows):
            inputs = [self.rows_of(name, rows) for name in inputs]
        elif operator == "MatMul" and min(len(self.shapes[name]) for name in inputs) > 1:
            inputs[0] = self.rows_of(inputs[0], rows)
        elif operator == "Trilu":
            diagonal = self.integers(rows.start)
            diagonal = self.emit("Add", diagonal, inputs[1]) if inputs[1:] else diagonal
            inputs = [self.rows_of(inputs[0], rows), diagonal]
        elif operator == "ConstantOfShape":
            inputs = [self.integers(sliced_shape)]
        elif operator == "Expand":
            inputs = [self.rows_of(inputs[0], rows), self.integers(sliced_shape)]
        elif operator == "Slice" and list(first) == whole and not self._may_reverse(node):
            return self.rows_of(inputs[0], rows)
        elif operator in _RESHAPING and keeps_rows:
            operator, attributes = "Reshape", {}
            inputs = [self.rows_of(inputs[0], rows), self.integers(sliced_shape)]
        else:
            return None
        return self.emit(operator, *inputs, **attributes)

    def in_slices(self, product: onnx.NodeProto) -> onnx.NodeProto | None:
        """What gives the result of a MatMul of a large softmax, from slices of it."""
        shape, result = self.shapes[product.input[0]], product.output[0]
        if any(len(self.shapes.get(name, ())) < 2 for name in (*product.input, result)):
            return None
        step = max(MAX_WHOLE_ELEMENTS // 4 * shape[-2] // math.prod(shape), 1)
        slices = (range(shape[-2])[first : first + step] for first in range(0, shape[-2], step))
        left, right = product.input
        parts = [self.emit("MatMul", self.rows_of(left, rows), right) for rows in slices]
        return helper.make_node("Concat", parts, [result], axis=len(self.shapes[result]) - 2)


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Collection[str]) -> list[onnx.NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(names_read_by(node))
            kept.append(node)
    return kept[::-1]


def in_slices(graph: onnx.GraphProto, shapes: Shapes) -> list[onnx.NodeProto]:
    """The nodes that give the graph's outputs. `shapes` are those of its tensors, where known."""
    slicer = _Slicer(graph, shapes)
    for node in graph.node:
        replacement = None
        if node.op_type == "MatMul" and slicer.has_softmax_behind(node.input[0]):
            replacement = slicer.in_slices(node)
        elif node.op_type == "Shape" and slicer.is_large(node.input[0]):
            attributes = attributes_of(node)
            sides = shapes[node.input[0]][attributes.get("start") : attributes.get("end")]
            replacement = helper.make_node("Identity", [slicer.integers(sides)], node.output)
        slicer.nodes.append(replacement or node)
    return _needed(slicer.nodes, [value.name for value in graph.output])
