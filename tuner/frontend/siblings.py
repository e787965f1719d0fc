"""Matmuls of one input by several weights, such as attention's q, k and v, become one.

A projection is a matmul by a matrix of weights. Siblings are projections of one input whose results
lead to the same next projection. So the layers of a decoder, which all project the encoder's
states, each keep a matmul of their own. Were those joined, each layer would read the result at
another offset, and equal layers would be tuned one by one.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from strategies.tasks.dtypes import Array

MIN_OPSET = 10
"""From which Slice takes its bounds as inputs."""
_CHANGES_OF_SHAPE = "Reshape", "Transpose", "Shape"


@dataclass(frozen=True)
class _Projection:
    operand: str
    matrix: Array
    bias: Array | None
    product: str
    result: str
    """The product, or its sum with the bias."""

    @property
    def columns(self) -> int:
        return int(self.matrix.shape[1])


def _families(
    nodes: list[onnx.NodeProto], weights: dict[str, Array], outputs: Collection[str]
) -> list[list[_Projection]]:
    consumers = defaultdict(list)
    for node in nodes:
        for name in node.input:
            consumers[name].append(node)

    def is_projection(node: onnx.NodeProto) -> bool:
        if node.op_type not in ("MatMul", "Gemm") or node.input[1] not in weights:
            return False
        return weights[node.input[1]].ndim == 2

    def projection_of(matmul: onnx.NodeProto) -> _Projection:
        matrix = weights[matmul.input[1]]
        product = matmul.output[0]
        match consumers[product]:
            case [add] if add.op_type == "Add" and product not in outputs:
                for term in add.input:
                    if term in weights and weights[term].shape == matrix.shape[1:]:
                        return _Projection(
                            matmul.input[0], matrix, weights[term], product, add.output[0]
                        )
        return _Projection(matmul.input[0], matrix, None, product, product)

    # For each tensor, the position of the first projection that it leads to.
    leads_to = defaultdict[str, int](lambda: len(nodes))
    for position, node in reversed(list(enumerate(nodes))):
        ahead = position if is_projection(node) else min(leads_to[name] for name in node.output)
        for name in filter(None, node.input):
            leads_to[name] = min(leads_to[name], ahead)

    families = defaultdict(list)
    for node in nodes:
        if node.op_type == "MatMul" and is_projection(node):
            projection = projection_of(node)
            users = consumers[projection.result]
            # Anything but a change of shape is better off fused into a matmul of its own.
            if users and users[-1].op_type in _CHANGES_OF_SHAPE:
                families[projection.operand, leads_to[projection.result]].append(projection)
    return [family for family in families.values() if len(family) > 1]


def _joined(family: list[_Projection], weights: dict[str, Array]) -> list[onnx.NodeProto]:
    """The nodes that give the results of the whole family."""
    stem = f"{family[0].product}\0"

    def constant(role: str, array: Array) -> str:
        weights[stem + role] = array
        return stem + role

    matrix = constant("matrix", np.concatenate([member.matrix for member in family], axis=1))
    nodes = [helper.make_node("MatMul", [family[0].operand, matrix], [f"{stem}product"])]
    if any(member.bias is not None for member in family):
        biases = [
            np.zeros(member.columns, np.float32) if member.bias is None else member.bias
            for member in family
        ]
        bias = constant("bias", np.concatenate(biases))
        nodes.append(helper.make_node("Add", [f"{stem}product", bias], [f"{stem}sum"]))
    whole = nodes[-1].output[0]
    start = 0
    for member in family:
        end = start + member.columns
        bounds = [constant(str(bound), np.array([bound])) for bound in (start, end, -1)]
        nodes.append(helper.make_node("Slice", [whole, *bounds], [member.result]))
        start = end
    return nodes


def merge_sibling_matmuls(
    nodes: list[onnx.NodeProto], weights: dict[str, Array], outputs: Collection[str], opset: int
) -> list[onnx.NodeProto]:
    """Adds the joined weights to `weights`. Slicing the result apart costs no kernel."""
    if opset < MIN_OPSET:
        return nodes
    replaced: dict[str, list[onnx.NodeProto]] = {}
    for family in _families(nodes, weights, outputs):
        for member in family:
            replaced[member.product] = replaced[member.result] = []
        replaced[family[0].product] = _joined(family, weights)
    return [new for node in nodes for new in replaced.get(node.output[0], [node])]
