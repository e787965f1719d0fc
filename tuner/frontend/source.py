"""The user's model in the form that both the importer and the yardstick start from.

Its nodes are in running order, and its large weights are inputs, so that nothing copies them.
Every float is fp32. The file's 16-bit types are only noted: they say how tensors may be stored,
not how they are computed, and so a sum or an angle is not rounded on its way.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.nodes import (
    RUNTIME_DOMAIN,
    STANDARD_DOMAINS,
    graphs_in,
    in_running_order,
    label_of,
    operator_of,
    with_inner_nodes,
)
from tuner.frontend.onnx_model import attributes_of, dtype_of, inputs_of, opset_of
from tuner.frontend.operators import RESULTS_OF_ANOTHER_TYPE, RUNTIME_OPERATORS

MAX_SMALL_ELEMENTS = 4096
"""Larger constants are left to the fused kernels, which need no copy of them."""
_NARROW: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
_FLOATS = {TensorProto.FLOAT, *_NARROW}
_FIRST_WITH_PLAIN_INITIALIZERS = 4


@dataclass(frozen=True)
class Source:
    model: onnx.ModelProto
    weights: Mapping[str, Array]
    """The large float constants, in the file's own types."""
    narrow: Mapping[str, str]
    """The tensors that have a 16-bit type in the file, and which."""

    @property
    def inputs(self) -> dict[str, str]:
        """The user's own, with their types in the file."""
        values = (value for value in self.model.graph.input if value.name not in self.weights)
        return {value.name: self.narrow.get(value.name) or dtype_of(value) for value in values}

    @property
    def layers(self) -> dict[str, str]:
        """For each tensor that a node gives, that node as a message names it."""
        return {name: label_of(node) for node in self.model.graph.node for name in node.output}

    def feeds(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """What `model` takes, for the user's inputs."""
        return {
            name: array.astype(
                np.float32 if DTYPES[array.dtype.name].is_float else array.dtype, copy=False
            )
            for name, array in {**self.weights, **inputs}.items()
        }


def _narrow_results_of_branch(
    node: onnx.NodeProto, narrow: Mapping[str, int], opset: int
) -> dict[str, int]:
    """Of an If, both of whose branches give the same types."""
    branch = attributes_of(node).get("then_branch", onnx.GraphProto())
    inner = dict(narrow) | {
        t.name: t.data_type for t in branch.initializer if t.data_type in _NARROW
    }
    for part in branch.node:
        inner |= _narrow_results(part, inner, opset)
    pairs = zip(node.output, branch.output, strict=False)
    return {name: inner[value.name] for name, value in pairs if value.name in inner}


def _narrow_results_without_schema(
    node: onnx.NodeProto, narrow: Mapping[str, int]
) -> dict[str, int]:
    """Of one of ONNX Runtime's operators, whose float inputs share a type."""
    code = next((narrow[name] for name in node.input if name in narrow), None)
    others = RESULTS_OF_ANOTHER_TYPE.get(node.op_type, ())
    return {name: code for n, name in enumerate(node.output) if code and name and n not in others}


def _narrow_results(node: onnx.NodeProto, narrow: Mapping[str, int], opset: int) -> dict[str, int]:
    """The 16-bit types of a node's outputs, from those of its inputs."""
    if node.op_type == "If":
        return _narrow_results_of_branch(node, narrow, opset)
    if operator_of(node) in RUNTIME_OPERATORS:
        return _narrow_results_without_schema(node, narrow)
    code = None
    if node.op_type == "Cast":
        code = attributes_of(node).get("to")
    elif node.op_type in ("Constant", "ConstantOfShape"):
        code = attributes_of(node).get("value", TensorProto()).data_type
    if code is not None:
        return {node.output[0]: code} if code in _NARROW else {}
    if narrow.keys().isdisjoint(node.input) or not onnx.defs.has(node.op_type, opset):
        return {}
    schema = onnx.defs.get_schema(node.op_type, opset)

    def variables(
        names: Sequence[str], formal: Sequence[onnx.defs.OpSchema.FormalParameter]
    ) -> dict[str, str]:
        """The type variable of each; a variadic last parameter stands for all that follow."""
        return {name: formal[min(n, len(formal) - 1)].type_str for n, name in enumerate(names)}

    bound = {
        variable: narrow[name]
        for name, variable in variables(node.input, schema.inputs).items()
        if name in narrow
    }
    results = variables(node.output, schema.outputs).items()
    return {name: bound[variable] for name, variable in results if name and variable in bound}


def retyped_tensor(tensor: TensorProto, codes: Collection[int], to: int) -> TensorProto:
    if tensor.data_type not in codes:
        return tensor
    array = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(to))
    return numpy_helper.from_array(array, tensor.name)


def retype_node(node: onnx.NodeProto, codes: Collection[int], to: int) -> None:
    """Where it makes values of one of the types in `codes`, it is to make them of type `to`."""
    for attribute in node.attribute:
        if attribute.name == "to" and attribute.i in codes:
            attribute.i = to
        elif attribute.HasField("t") and attribute.t.data_type in codes:
            attribute.t.CopyFrom(retyped_tensor(attribute.t, codes, to))
    for graph in graphs_in(node):
        for inner in graph.node:
            retype_node(inner, codes, to)
        for tensor in graph.initializer:
            if tensor.data_type in codes:
                tensor.CopyFrom(retyped_tensor(tensor, codes, to))
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in codes:
                value.type.tensor_type.elem_type = to


def _widened(nodes: list[onnx.NodeProto], narrow: Mapping[str, int]) -> list[onnx.NodeProto]:
    """As in ONNX Runtime, a cast to 16 bits rounds only where it is cast straight back."""
    widened, narrowed = [], set[str]()
    for node in nodes:
        retype_node(node, _NARROW, TensorProto.FLOAT)
        if node.op_type in ("Cast", "CastLike") and node.input and node.output:
            operand, result = node.input[0], node.output[0]
            if operand in narrowed and narrow[operand] != narrow.get(result):
                node.input[0] = f"{result} rounded"
                widened.append(
                    helper.make_node("Cast", [operand], node.input[:1], to=narrow[operand])
                )
            if result in narrow and narrow[result] != narrow.get(operand):
                narrowed.add(result)
        widened.append(node)
    return widened


def _declared_wide(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    copy = onnx.ValueInfoProto(name=value.name, type=value.type)
    if copy.type.tensor_type.elem_type in _NARROW:
        copy.type.tensor_type.elem_type = TensorProto.FLOAT
    return copy


def _copy_of(node: onnx.NodeProto) -> onnx.NodeProto:
    """With the one name for the standard's domain that every tool knows."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for part in with_inner_nodes([copy]):
        if part.domain in STANDARD_DOMAINS:
            part.domain = ""
    return copy


def source_of(model: onnx.ModelProto) -> Source:
    graph, opset = model.graph, opset_of(model)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in map(_copy_of, in_running_order(graph)):
        if node.op_type == "Constant" and node.output and "value" in attributes_of(node):
            constants[node.output[0]] = tensor = attributes_of(node)["value"]
            tensor.name = node.output[0]
        else:
            nodes.append(node)

    codes = {value.name: value.type.tensor_type.elem_type for value in inputs_of(model)}
    codes |= {name: tensor.data_type for name, tensor in constants.items()}
    narrow = {name: code for name, code in codes.items() if code in _NARROW}
    for node in nodes:
        narrow |= _narrow_results(node, narrow, opset)

    inputs, small, weights = list(map(_declared_wide, inputs_of(model))), [], {}
    for name, tensor in constants.items():
        try:
            if tensor.data_type in _FLOATS and math.prod(tensor.dims) > MAX_SMALL_ELEMENTS:
                weights[name] = numpy_helper.to_array(tensor)
                inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, tensor.dims))
            else:
                small.append(retyped_tensor(tensor, _NARROW, TensorProto.FLOAT))
        except (ValueError, TypeError) as error:
            raise InputError(f"the weight {name!r} is damaged: {error}") from error
    outputs = list(map(_declared_wide, graph.output))
    opsets = [helper.make_opsetid("", opset)]
    if any(node.domain == RUNTIME_DOMAIN for node in with_inner_nodes(nodes)):
        opsets.append(helper.make_opsetid(RUNTIME_DOMAIN, 1))
    light = helper.make_model(
        helper.make_graph(_widened(nodes, narrow), graph.name or "model", inputs, outputs, small),
        opset_imports=opsets,
        ir_version=max(model.ir_version, _FIRST_WITH_PLAIN_INITIALIZERS),
    )
    return Source(light, weights, {name: _NARROW[code] for name, code in narrow.items()})
