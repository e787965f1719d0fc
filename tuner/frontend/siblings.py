"""Matmuls of one input by several weights, such as attention's q, k and v, become one.

A projection is a matmul by a matrix of weights. Siblings are projections of one input whose results
lead to the same next projection. So the layers of a decoder, which all project the encoder's
states, each keep a matmul of their own. Were those joined, each layer would read the result at
another offset, and equal layers would be tuned one by one.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from strategies.tasks.dtypes import Array

Weights = dict[ir.Value | None, Array]

MIN_OPSET = 10
"""From which Slice takes its bounds as inputs."""
_CHANGES_OF_SHAPE = "Reshape", "Transpose", "Shape"


@dataclass(frozen=True)
class _Projection:
    matmul: ir.Node
    matrix: Array
    bias: Array | None
    last: ir.Node
    """The node that adds the bias, or else the matmul."""

    @property
    def columns(self) -> int:
        return int(self.matrix.shape[1])


def only_consumer(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def _projection(node: ir.Node, weights: Weights) -> _Projection | None:
    if node.op_type != "MatMul":
        return None
    matrix = weights.get(node.inputs[1])
    if matrix is None or matrix.ndim != 2:
        return None
    add = only_consumer(node.outputs[0])
    if add is not None and add.op_type == "Add":
        for term in add.inputs:
            if term in weights and weights[term].shape == matrix.shape[1:]:
                return _Projection(node, matrix, weights[term], add)
    return _Projection(node, matrix, None, node)


def _families(graph: ir.Graph, weights: Weights) -> list[list[_Projection]]:
    projections = {node: found for node in graph if (found := _projection(node, weights))}
    positions = {node: position for position, node in enumerate(graph)}
    # For each node, the position of the first projection that its results lead to.
    leads_to: dict[ir.Node, int] = {}
    for node in reversed(graph):
        ahead = (
            positions[later] if later in projections or later.op_type == "Gemm" else leads_to[later]
            for later in node.successors()
        )
        leads_to[node] = min(ahead, default=len(positions))
    families = defaultdict(list)
    for node, projection in projections.items():
        # Anything but a change of shape is better off fused into a matmul of its own.
        consumer = max(projection.last.successors(), key=positions.__getitem__, default=None)
        if consumer is not None and consumer.op_type in _CHANGES_OF_SHAPE:
            families[node.inputs[0], leads_to[node]].append(projection)
    return [family for family in families.values() if len(family) > 1]


def _join(graph: ir.Graph, family: list[_Projection], weights: Weights) -> None:
    first = family[0].matmul
    stem = f"{first.outputs[0].name}\0"

    def constant(role: str, array: Array) -> ir.Value:
        value = ir.Value(name=stem + role)
        weights[value] = array
        return value

    def emit(operator: str, inputs: list[ir.Value | None], name: str | None) -> ir.Value:
        result = ir.Value(name=name)
        graph.insert_before(first, ir.node(operator, inputs, outputs=[result]))
        return result

    matrix = constant("matrix", np.concatenate([member.matrix for member in family], axis=1))
    whole = emit("MatMul", [first.inputs[0], matrix], f"{stem}product")
    if any(member.bias is not None for member in family):
        biases = [
            np.zeros(member.columns, np.float32) if member.bias is None else member.bias
            for member in family
        ]
        whole = emit("Add", [whole, constant("bias", np.concatenate(biases))], f"{stem}sum")
    last_axis = constant("axis", np.array([-1]))
    start = 0
    for member in family:
        end = start + member.columns
        starts = constant(f"from {start}", np.array([start]))
        ends = constant(f"to {end}", np.array([end]))
        result = member.last.outputs[0]
        part = emit("Slice", [whole, starts, ends, last_axis], result.name)
        result.replace_all_uses_with(part, replace_graph_outputs=True)
        start = end
    graph.remove({node for member in family for node in (member.matmul, member.last)}, safe=True)


def merge_sibling_matmuls(graph: ir.Graph, weights: Weights, opset: int) -> None:
    """Adds the joined weights to `weights`. Slicing the result apart costs no kernel."""
    if opset >= MIN_OPSET:
        for family in _families(graph, weights):
            _join(graph, family, weights)
