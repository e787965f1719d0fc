"""One pass ahead of TVM's importer: shape arithmetic is done, since the importer loses track of
static shapes, and awkward operators are written out."""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.expansions import expansion_for
from tuner.frontend.limits import require_size
from tuner.frontend.onnx_model import opset_of
from tuner.frontend.operators import ONLY_ON_CONSTANTS, SUPPORTED_OPERATORS
from tuner.frontend.site import Site, static_shape

MAX_FOLDED_ELEMENTS = 4096
"""Larger constants are left to the fused kernels, which need no copy of them."""


class _Simplifier:
    def __init__(self, model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.opset = opset_of(model)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.types: dict[str, onnx.TypeProto] = {}
        self.small: dict[str, onnx.TensorProto] = {}
        for value in model.graph.input:
            if (shape := shapes.get(value.name)) is not None:
                require_size(value.name, math.prod(shape))
                code = value.type.tensor_type.elem_type
                self.types[value.name] = helper.make_tensor_type_proto(code, shape)
                if 0 in shape:
                    self.add(helper.make_tensor(value.name, code, shape, []))
        for tensor in model.graph.initializer:
            self._know(tensor)
        self.used = {name for node in model.graph.node for name in node.input}
        self.used |= {value.name for value in model.graph.output}

    def _know(self, tensor: onnx.TensorProto) -> None:
        self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if math.prod(tensor.dims) <= MAX_FOLDED_ELEMENTS:
            self.small[tensor.name] = tensor

    def _infer(self, node: onnx.NodeProto, inputs: list[str]) -> None:
        """What goes wrong here is left to the importer, which names the operator."""
        failures = onnx.shape_inference.InferenceError, onnx.checker.ValidationError
        # What is written out may use an operator that is younger than the model.
        for opset in (self.opset, onnx.defs.onnx_opset_version()):
            with suppress(KeyError, ValueError, onnx.defs.SchemaError, *failures):
                self.types |= onnx.shape_inference.infer_node_outputs(
                    onnx.defs.get_schema(node.op_type, opset),
                    node,
                    {name: self.types[name] for name in inputs},
                    {name: self.small[name] for name in inputs if name in self.small},
                    opset_imports=[helper.make_opsetid("", opset)],
                )
                break
        for name in node.output:
            require_size(name, math.prod(static_shape(self.types.get(name)) or ()))

    def _operands(self, node: onnx.NodeProto, inputs: list[str]) -> dict[str, Array] | None:
        if node.op_type in ("Shape", "Size") and inputs:
            shape = static_shape(self.types.get(inputs[0]))
            return None if shape is None else {inputs[0]: np.broadcast_to(0, shape)}
        shapes = [static_shape(self.types.get(name)) for name in node.output]
        stays_small = all(s is not None and math.prod(s) <= MAX_FOLDED_ELEMENTS for s in shapes)
        is_wanted = stays_small or not inputs or node.op_type == "NonZero"
        if is_wanted and all(name in self.small for name in inputs):
            return {name: numpy_helper.to_array(self.small[name]) for name in inputs}
        return None

    def _folded(self, node: onnx.NodeProto, inputs: list[str]) -> list[Array]:
        """The node's outputs as constants; none if it has to stay."""
        shapes = [static_shape(self.types.get(name)) for name in node.output]
        if len(shapes) == 1 and shapes[0] is not None and 0 in shapes[0]:
            code = self.types[node.output[0]].tensor_type.elem_type
            return [np.empty(shapes[0], helper.tensor_dtype_to_np_dtype(code))]
        if (operands := self._operands(node, inputs)) is None:
            return []
        # As a graph, since a lone node is taken to be of the latest opset.
        graph = helper.make_graph([node], "", [], [])
        graph.input.extend(map(helper.make_empty_tensor_value_info, operands))
        graph.output.extend(map(helper.make_empty_tensor_value_info, node.output))
        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, operands)
        except Exception:  # Its exceptions share no base class.
            return []
        return list(map(np.asarray, results))

    def add(self, part: onnx.NodeProto | onnx.TensorProto) -> None:
        if isinstance(part, onnx.TensorProto):
            self._know(part)
            self.constants.append(part)
            return
        inputs = [name for name in part.input if name]
        self._infer(part, inputs)
        site = Site(part, self.opset, self.types, self.small, self.add)
        if arrays := self._folded(part, inputs):
            for array, name in zip(arrays, part.output, strict=False):
                self.add(numpy_helper.from_array(array, name))
        elif expansion := expansion_for(site):
            expansion(site)
        elif part.op_type in SUPPORTED_OPERATORS:
            self.nodes.append(part)
        else:
            on_constants = " on anything but small constants" * (part.op_type in ONLY_ON_CONSTANTS)
            raise InputError(f"unsupported operator: {part.op_type}{on_constants}")

    def add_original(self, original: onnx.NodeProto) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        node.domain = ""
        if node.op_type in ("Dropout", "LayerNormalization", "MaxPool"):
            while len(node.output) > 1 and node.output[-1] not in self.used:
                node.output.pop()
        try:
            self.add(node)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
            what = f"the {node.op_type} that gives {', '.join(map(repr, node.output))}"
            raise InputError(f"{what} has invalid inputs or attributes: {error!r}") from error


def simplified(
    model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """Copies of the nodes that remain, and the constants that they need besides the model's."""
    simplifier = _Simplifier(model, shapes)
    for node in model.graph.node:
        simplifier.add_original(node)
    return simplifier.nodes, simplifier.constants
