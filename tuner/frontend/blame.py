"""Finds the node at which a model's import goes wrong, so that a refusal can name it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from onnx import helper

from tuner.errors import InputError
from tuner.frontend.nodes import names_read_by, result_of
from tuner.frontend.source import Source


def _beginning(source: Source, count: int) -> Source:
    """Its first nodes. The outputs are what those make from the inputs for later use."""
    model, graph = source.model, source.model.graph
    varying = set(source.inputs)
    needed = {name for node in graph.node[count:] for name in names_read_by(node)}
    needed |= {value.name for value in graph.output}
    outputs = []
    for node in graph.node[:count]:
        if varying.intersection(names_read_by(node)):
            varying.update(node.output)
            outputs += [helper.make_empty_tensor_value_info(n) for n in node.output if n in needed]
    part = helper.make_graph(graph.node[:count], "part", graph.input, outputs, graph.initializer)
    model = helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version)
    return replace(source, model=model)


def culprit(source: Source, attempt: Callable[[Source], object]) -> str:
    """`attempt` raises InputError for the whole model."""

    def fails(last: int) -> bool:
        try:
            if (part := _beginning(source, last + 1)).model.graph.output:
                attempt(part)
        except InputError:
            return True
        return False

    nodes = source.model.graph.node
    node = nodes[bisect_left(range(len(nodes) - 1), True, key=fails)]
    attributes = ", ".join(attribute.name for attribute in node.attribute)
    operator = f"{node.op_type} (with {attributes})" if attributes else node.op_type
    return f"{operator} at {result_of(node)!r}"
