"""One pass ahead of TVM's importer: shape arithmetic is done, since the importer loses track of
static shapes, and awkward operators are written out."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.branches import chosen_branch
from tuner.frontend.doubles import Doubles
from tuner.frontend.expansions import expansion_for
from tuner.frontend.graph import IndexCheck
from tuner.frontend.index_checks import IndexChecks
from tuner.frontend.limits import require_size
from tuner.frontend.nodes import names_read_by, operator_of
from tuner.frontend.onnx_model import opset_of
from tuner.frontend.operators import (
    ALWAYS_FOLDED,
    RUNTIME_OPERATORS,
    SUPPORTED_OPERATORS,
    is_foldable,
)
from tuner.frontend.refusals import Refusals
from tuner.frontend.score_slices import SLICEABLE, in_slices
from tuner.frontend.site import Site, UnsupportedFormError, static_shape
from tuner.frontend.source import MAX_SMALL_ELEMENTS, Source

Constants = dict[str, onnx.TensorProto | Array]
Shape = list[int] | None
"""None if it cannot be told ahead."""
_LAST_OUTPUTS_ARE_OPTIONAL = "Dropout", "LayerNormalization", "MaxPool"


def _is_small(shape: Sequence[int] | None) -> bool:
    return shape is not None and math.prod(shape) <= MAX_SMALL_ELEMENTS


class _Simplifier:
    def __init__(self, source: Source, shapes: Mapping[str, tuple[int, ...]]) -> None:
        graph, self.opset = source.model.graph, opset_of(source.model)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: Constants = dict(source.weights)
        self.unfolded: dict[str, onnx.NodeProto] = {}
        """The nodes that give large constants. They are folded only if something needs it."""
        self.types = {value.name: value.type for value in graph.input}
        self.small: dict[str, onnx.TensorProto] = {}
        for name in source.inputs:
            require_size(name, math.prod(shapes[name]))
            code = self.types[name].tensor_type.elem_type
            self.types[name] = helper.make_tensor_type_proto(code, shapes[name])
            if 0 in shapes[name]:
                self.add(helper.make_tensor(name, code, shapes[name], []))
        for tensor in graph.initializer:
            self.add(tensor)
        self.used = {name for node in graph.node for name in names_read_by(node)}
        self.used |= {value.name for value in graph.output}
        self.index_checks = IndexChecks(source.inputs, self.value)
        self.doubles = Doubles()
        self._may_be_scores = False
        """Whether the present node's size is left for `require_sizes` to check."""

    @property
    def shapes(self) -> dict[str, list[int]]:
        """Those that are known."""
        shapes = {name: static_shape(type_) for name, type_ in self.types.items()}
        return {name: shape for name, shape in shapes.items() if shape is not None}

    def require_sizes(self, graph: onnx.GraphProto) -> None:
        """Of all tensors but attention's scores and masks, which are never there as a whole."""
        shapes = self.shapes
        for node in in_slices(graph, shapes):
            for name in node.output:
                require_size(name, math.prod(shapes.get(name, ())))

    def check_indices(self, site: Site, position: int, low: Any, high: Any) -> None:
        self.index_checks.require(site, position, low, high)

    def _is_constant(self, name: str) -> bool:
        return name in self.constants or name in self.unfolded

    def value(self, name: str) -> Array | None:
        """Of a tensor that depends on no input, if ONNX's reference can work it out."""
        if not self._is_constant(name):
            return None
        pending, values = [name], dict[str, Array]()
        while pending:
            if isinstance(constant := self.constants.get(wanted := pending[-1]), onnx.TensorProto):
                values[wanted] = numpy_helper.to_array(constant)
            elif constant is not None:
                values[wanted] = constant.astype(np.float32, copy=False)
            elif missing := [n for n in self.unfolded[wanted].input if n and n not in values]:
                pending += missing
                continue
            elif wanted not in values:
                require_size(wanted, math.prod(static_shape(self.types.get(wanted)) or ()))
                if not (results := self._evaluated(node := self.unfolded[wanted], values)):
                    return None
                values.update(zip(node.output, results, strict=False))
            pending.pop()
        return values[name]

    def _evaluated(self, node: onnx.NodeProto, values: Mapping[str, Array]) -> list[Array]:
        if not is_foldable(node):
            return []
        operands = {name: values[name] for name in names_read_by(node)}
        # As a graph, since a lone node is taken to be of the latest opset.
        graph = helper.make_graph([node], "", [], [])
        graph.input.extend(map(helper.make_empty_tensor_value_info, operands))
        graph.output.extend(map(helper.make_empty_tensor_value_info, node.output))
        try:
            with warnings.catch_warnings(action="ignore"):
                results = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, operands)
        except Exception:  # Its exceptions share no base class.
            return []
        if not all(isinstance(result, np.ndarray | np.generic) for result in results):
            return []
        # It widens some integers.
        site = self._site(node)
        return [
            np.asarray(result, np.int32 if site.is_one_of(name, "int32") else None)
            for result, name in zip(results, node.output, strict=False)
        ]

    def _infer(self, node: onnx.NodeProto, inputs: list[str]) -> list[Shape]:
        """Notes the outputs' types, and gives their shapes. What goes wrong here is left to the
        importer, which names the operator."""
        if operator_of(node) in RUNTIME_OPERATORS:
            return [None] * len(node.output)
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
        shapes = [static_shape(self.types.get(name)) for name in node.output]
        if not self._may_be_scores:
            for name, shape in zip(node.output, shapes, strict=True):
                require_size(name, math.prod(shape or ()))
        return shapes

    def _operands(
        self, node: onnx.NodeProto, inputs: list[str], stays_small: bool
    ) -> dict[str, Array] | None:
        if node.op_type in ("Shape", "Size") and inputs:
            shape = static_shape(self.types.get(inputs[0]))
            return None if shape is None else {inputs[0]: np.broadcast_to(0, shape)}
        is_beyond_kernels = operator_of(node) not in SUPPORTED_OPERATORS or any(
            self._site(node).has_foreign_type(name) for name in (*inputs, *node.output)
        )
        is_wanted = stays_small or not inputs or is_beyond_kernels or node.op_type in ALWAYS_FOLDED
        if not is_wanted or not is_foldable(node) or not all(map(self._is_constant, inputs)):
            return None
        values = {name: value for name in inputs if (value := self.value(name)) is not None}
        return values if values.keys() == set(inputs) else None

    def _folded(self, node: onnx.NodeProto, inputs: list[str], shapes: list[Shape]) -> list[Array]:
        """The node's outputs as constants; none if it has to stay."""
        if len(shapes) == 1 and shapes[0] is not None and 0 in shapes[0]:
            code = self.types[node.output[0]].tensor_type.elem_type
            return [np.empty(shapes[0], helper.tensor_dtype_to_np_dtype(code))]
        operands = self._operands(node, inputs, stays_small=all(map(_is_small, shapes)))
        return [] if operands is None else self._evaluated(node, operands)

    def _site(self, node: onnx.NodeProto) -> Site:
        return Site(node, self)

    def add(self, part: onnx.NodeProto | onnx.TensorProto) -> None:
        if isinstance(part, onnx.TensorProto):
            self.constants[part.name] = part
            self.types[part.name] = helper.make_tensor_type_proto(part.data_type, part.dims)
            if _is_small(part.dims):
                self.small[part.name] = part
            return
        inputs = names_read_by(part)
        shapes = self._infer(part, inputs)
        site = self._site(part)
        if arrays := self._folded(part, inputs, shapes):
            for array, name in zip(arrays, part.output, strict=False):
                self.add(numpy_helper.from_array(array, name))
        elif in_fp32 := self.doubles.in_fp32(site):
            self.add(in_fp32)
        elif operator_of(part) not in SUPPORTED_OPERATORS:
            raise UnsupportedFormError(operator_of(part))
        elif foreign := next(filter(site.has_foreign_type, part.output), None):
            raise site.refusal(f"the type {site.dtype(foreign)}")
        elif expansion := expansion_for(site):
            expansion(site)
        else:
            self.nodes.append(part)
            if all(map(self._is_constant, inputs)):
                self.unfolded |= dict.fromkeys(part.output, part)

    def _add_branch(self, site: Site) -> None:
        branch = chosen_branch(site)
        self.used |= {name for node in branch.node for name in names_read_by(node)}
        for tensor in branch.initializer:
            self.add(tensor)
        for node in branch.node:
            self.add_original(node)

    def add_original(self, original: onnx.NodeProto) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        if node.op_type in _LAST_OUTPUTS_ARE_OPTIONAL:
            while len(node.output) > 1 and node.output[-1] not in self.used:
                node.output.pop()
        elif operator_of(node) in RUNTIME_OPERATORS:
            node.output[1:] = [name if name in self.used else "" for name in node.output[1:]]
        self._may_be_scores = node.op_type in SLICEABLE
        try:
            if operator_of(node) == "If":
                self._add_branch(self._site(node))
            else:
                self.index_checks.see(self._site(node))
                self.add(node)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
            what = f"the {node.op_type} that gives {', '.join(map(repr, node.output))}"
            raise InputError(f"{what} has invalid inputs or attributes: {error!r}") from error


def _finished(source: Source, shapes: Mapping[str, tuple[int, ...]]) -> _Simplifier:
    simplifier = _Simplifier(source, shapes)
    refusals = Refusals(source.model.graph, source.weights)
    for node in source.model.graph.node:
        if refusals.spares(node):
            try:
                simplifier.add_original(node)
            except UnsupportedFormError as error:
                refusals.add(node, error.form)
    refusals.raise_if_any()
    simplifier.require_sizes(source.model.graph)
    return simplifier


def shapes_of(source: Source, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, list[int]]:
    """Of the model's tensors, from those of its inputs."""
    return _finished(source, shapes).shapes


def simplified(
    source: Source, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[list[onnx.NodeProto], Constants, list[IndexCheck]]:
    """Copies of the nodes that remain, every constant, and the checks that a call needs."""
    simplifier = _finished(source, shapes)
    return simplifier.nodes, simplifier.constants, simplifier.index_checks.found
