"""Cuts a model at some of its tensors, which become its outputs."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

import onnx
from onnx import helper

from tuner.choices import Choices
from tuner.errors import InputError
from tuner.frontend.nodes import names_read_by
from tuner.frontend.sample import Sample


def _require_computed(name: str, graph: onnx.GraphProto) -> None:
    computed = [out for node in graph.node for out in node.output if out]
    if name in computed:
        return
    message = f"--output {name!r}: no node of the model gives a tensor of that name"
    of_node = [out for node in graph.node if node.name == name for out in node.output if out]
    if similar := of_node or get_close_matches(name, computed):
        message += f"; did you mean {' or '.join(map(repr, similar))}?"
    raise InputError(message)


def cut_at(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """With only the nodes, weights and inputs that those need. With none named, the whole."""
    if not outputs:
        return model
    graph = model.graph
    for name in outputs:
        _require_computed(name, graph)
    producers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set[str](), list(outputs)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += names_read_by(producers[name]) if name in producers else []
    declared = {value.name: value for value in graph.output}
    cut = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    cut.graph.name = graph.name
    cut.graph.node.extend(node for node in graph.node if not needed.isdisjoint(node.output))
    cut.graph.input.extend(value for value in graph.input if value.name in needed)
    cut.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name in needed)
    for name in outputs:
        cut.graph.output.append(declared.get(name) or helper.make_empty_tensor_value_info(name))
    return cut


def cut_as_chosen(
    model: onnx.ModelProto, choices: Choices, sample: Sample | None
) -> tuple[onnx.ModelProto, Choices, Sample | None]:
    """The shapes and the sample may be those of the whole model. They lose what the cut does."""
    cut = cut_at(model, choices.outputs)
    dropped = {v.name for v in model.graph.input} - {v.name for v in cut.graph.input}
    shapes = {name: given for name, given in choices.shapes.items() if name not in dropped}
    if sample:
        sample = Sample({name: x for name, x in sample.arrays.items() if name not in dropped})
    return cut, replace(choices, shapes=shapes), sample
