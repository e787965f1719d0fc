"""Refuses all of a model's unsupported nodes at once, and says where it could be cut instead."""

import shlex
from collections.abc import Collection

import onnx

from tuner.errors import InputError
from tuner.frontend.nodes import (
    depending_on,
    in_running_order,
    label_of,
    names_read_by,
    operator_of,
)
from tuner.frontend.operators import SUPPORTED_OPERATORS, is_foldable

_NODES_NAMED = 5
"""For each reason. A quantised model has hundreds."""
_MAX_TENSORS_IN_A_CUT = 32
_MARKS_OF_QUANTISATION = "Quant", "QL", "Integer"


def _inputs(graph: onnx.GraphProto) -> set[str]:
    return {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}


def _named(nodes: list[onnx.NodeProto]) -> str:
    more = f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else ""
    return ", ".join(map(label_of, nodes[:_NODES_NAMED])) + more


class Refusals:
    """Is shown the nodes of a graph in running order."""

    def __init__(self, graph: onnx.GraphProto, weights: Collection[str] = ()) -> None:
        """`weights` are the graph's inputs that are constant."""
        self._graph = graph
        self._inputs = _inputs(graph) - set(weights)
        self._by_reason: dict[str, list[onnx.NodeProto]] = {}
        self._lost: set[str] = set()
        """The tensors that cannot be computed."""
        self._wanted: list[str] = []
        """What the nodes that give those read."""

    def _lose(self, node: onnx.NodeProto) -> None:
        self._lost.update(node.output)
        self._wanted += names_read_by(node)

    def add(self, node: onnx.NodeProto, reason: str) -> None:
        self._by_reason.setdefault(reason, []).append(node)
        self._lose(node)

    def spares(self, node: onnx.NodeProto) -> bool:
        """Whether it needs nothing that a refused node gives. If it does, it is lost too."""
        is_spared = self._lost.isdisjoint(names_read_by(node))
        if not is_spared:
            self._lose(node)
        return is_spared

    def _cut(self) -> list[str]:
        """The last tensors that can be computed, on the way to each output."""
        computed = depending_on(self._inputs, in_running_order(self._graph)) - self._inputs
        outputs = [value.name for value in self._graph.output]
        names = dict.fromkeys(outputs + self._wanted)
        return [name for name in names if name in computed and name not in self._lost]

    def raise_if_any(self) -> None:
        if not self._by_reason:
            return
        reasons = sorted(self._by_reason)
        nodes = "; ".join(_named(self._by_reason[reason]) for reason in reasons)
        message = f"unsupported operators: {', '.join(reasons)}. The nodes: {nodes}"
        if any(mark in reason for reason in reasons for mark in _MARKS_OF_QUANTISATION):
            message = f"quantised (int8) models are not supported; {message}"
        elif 0 < len(cut := self._cut()) <= _MAX_TENSORS_IN_A_CUT:
            options = " ".join(f"--output {shlex.quote(name)}" for name in cut)
            message += f". To tune the model up to them, cut it with {options}"
        raise InputError(message)


def _reason_against(node: onnx.NodeProto, varying: set[str]) -> str | None:
    operator = operator_of(node)
    if any(attribute.HasField("sparse_tensor") for attribute in node.attribute):
        return f"{operator} with a sparse value"
    if operator == "If" and not varying.isdisjoint(node.input):
        return "If with a condition that the model does not fix"
    will_fold = is_foldable(node) and varying.isdisjoint(names_read_by(node))
    return None if operator in SUPPORTED_OPERATORS or will_fold else operator


def refuse_unsupported_operators(graph: onnx.GraphProto) -> None:
    """As far as that can be told without the shapes."""
    nodes, refusals = in_running_order(graph), Refusals(graph)
    varying = depending_on(_inputs(graph), nodes)
    for node in nodes:
        if reason := _reason_against(node, varying):
            refusals.add(node, reason)
        else:
            refusals.spares(node)
    refusals.raise_if_any()
