"""Finds the node at which a model's import goes wrong, so that a refusal can name it."""

from bisect import bisect_left
from collections.abc import Callable

import onnx
from onnx import helper

from tuner.errors import InputError


def _beginning(model: onnx.ModelProto, count: int) -> onnx.ModelProto:
    """Its first nodes. The outputs are what those make from the inputs for later use."""
    graph = model.graph
    varying = {value.name for value in graph.input} - {w.name for w in graph.initializer}
    needed = {name for node in graph.node[count:] for name in node.input if name}
    needed |= {value.name for value in graph.output}
    outputs = []
    for node in graph.node[:count]:
        if varying.intersection(node.input):
            varying.update(node.output)
            outputs += [helper.make_empty_tensor_value_info(n) for n in node.output if n in needed]
    part = helper.make_graph(graph.node[:count], "part", graph.input, outputs, graph.initializer)
    return helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version)


def culprit(model: onnx.ModelProto, attempt: Callable[[onnx.ModelProto], object]) -> str:
    """`attempt` raises InputError for the whole model."""

    def fails(last: int) -> bool:
        try:
            if (part := _beginning(model, last + 1)).graph.output:
                attempt(part)
        except InputError:
            return True
        return False

    node = model.graph.node[bisect_left(range(len(model.graph.node) - 1), True, key=fails)]
    attributes = ", ".join(attribute.name for attribute in node.attribute)
    return f"{node.op_type}{f' (with {attributes})' * bool(attributes)} at {node.output[0]!r}"
