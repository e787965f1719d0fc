"""Matmuls of one input by several weights, such as attention's q, k and v, become one."""

from collections import Counter, defaultdict

import numpy as np
import onnx
from onnx import helper

from strategies.tasks.dtypes import Array

MIN_OPSET = 10
"""From which Slice takes its bounds as inputs."""


def merge_sibling_matmuls(
    nodes: list[onnx.NodeProto],
    weights: dict[str, Array],
    uses: Counter[str],
    opset: int,
) -> list[onnx.NodeProto]:
    """Adds the joined weights to `weights`. Slicing the result apart costs no kernel."""
    consumers = {name: node for node in nodes for name in node.input}

    def bias_of(matmul: onnx.NodeProto) -> tuple[str | None, onnx.NodeProto]:
        """The bias that is added to the product, if any, and the node that gives the result."""
        add = consumers.get(matmul.output[0])
        if add is not None and add.op_type == "Add" and uses[matmul.output[0]] == 1:
            for name in add.input:
                if name in weights and weights[name].shape == weights[matmul.input[1]].shape[1:]:
                    return name, add
        return None, matmul

    def constant(name: str, array: np.typing.ArrayLike) -> str:
        weights[name] = np.asarray(array)
        return name

    def joined(name: str, parts: list[str]) -> str:
        return constant(name, np.concatenate([weights[p] for p in parts], -1))

    families = defaultdict(list)
    for node in nodes:
        if (
            node.op_type == "MatMul"
            and node.input[1] in weights
            and len(weights[node.input[1]].shape) == 2
        ):
            bias, last = bias_of(node)
            # Anything but a change of shape is better off fused into a matmul of its own.
            if getattr(consumers.get(last.output[0]), "op_type", "") in (
                "Reshape",
                "Transpose",
                "Shape",
            ):
                families[node.input[0], bias is None].append(node)
    replaced: dict[str, list[onnx.NodeProto]] = {}
    for (source, unbiased), family in families.items():
        if len(family) == 1 or opset < MIN_OPSET:
            continue
        stem, (biases, lasts) = f"{family[0].output[0]}\0", zip(*map(bias_of, family), strict=True)
        matrix = joined(f"{stem}matrix", [node.input[1] for node in family])
        merged = [helper.make_node("MatMul", [source, matrix], [f"{stem}product"])]
        if not unbiased:
            merged.append(
                helper.make_node(
                    "Add", [f"{stem}product", joined(f"{stem}bias", list(biases))], [f"{stem}sum"]
                )
            )
        whole, start = merged[-1].output[0], 0
        for node, last in zip(family, lasts, strict=True):
            end = start + weights[node.input[1]].shape[1]
            bounds = [constant(f"{stem}{bound}", [bound]) for bound in (start, end, -1)]
            merged.append(helper.make_node("Slice", [whole, *bounds], last.output))
            replaced[node.output[0]] = replaced[last.output[0]] = []
            start = end
        replaced[family[0].output[0]] = merged
    return [new for node in nodes for new in replaced.get(node.output[0], [node])]
