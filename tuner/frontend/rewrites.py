"""Rewrites on the ONNX graph, for what TVM does slowly or in a form that does not fuse."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.graph import IndexCheck
from tuner.frontend.onnx_model import attributes_of, opset_of
from tuner.frontend.siblings import merge_sibling_matmuls
from tuner.frontend.simplification import Constants, simplified
from tuner.frontend.source import MAX_SMALL_ELEMENTS, Source

_FLOATS = {row.name for row in DTYPES.values() if row.is_float}


class _Rewriter:
    def __init__(
        self, weights: Constants, nodes: list[onnx.NodeProto], outputs: Iterable[str]
    ) -> None:
        self.weights = weights
        self.uses = Counter(name for node in nodes for name in node.input)
        self.uses.update(outputs)
        self.producers: dict[str, onnx.NodeProto] = {}

    def constant(self, name: str) -> Array:
        weight = self.weights[name]
        return numpy_helper.to_array(weight) if isinstance(weight, onnx.TensorProto) else weight

    def add_constant(self, beside: str, role: str, array: Array) -> str:
        self.weights[name := f"{beside}\0{role}"] = array
        return name

    def absorbs(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Identity" and node.input[0] in self.weights:
            self.weights[node.output[0]] = self.weights[node.input[0]]
            return True
        return node.op_type == "BatchNormalization" and self.fold_batch_norm(node)

    def fold_batch_norm(self, node: onnx.NodeProto) -> bool:
        """Scales the weights of the convolution before it, if it has that to itself."""
        if any(node.output[1:]):
            raise InputError(
                "BatchNormalization is in training mode: export the model for inference"
            )
        conv = self.producers.get(node.input[0])
        if conv is None or conv.op_type != "Conv" or self.uses[node.input[0]] > 1:
            return False
        conv_weights = [name for name in conv.input[1:] if name]
        if not all(name in self.weights for name in (*node.input[1:], *conv_weights)):
            return False
        gain, shift, mean, variance = (self.constant(n).astype(np.float64) for n in node.input[1:])
        kernel, *bias = map(self.constant, conv_weights)
        scale = gain / np.sqrt(variance + attributes_of(node).get("epsilon", 1e-5))
        folded = {
            "kernel": kernel * scale.astype("f").reshape(-1, *[1] * (kernel.ndim - 1)),
            "bias": (sum(bias) - mean) * scale + shift,
        }
        conv.input[1:] = [
            self.add_constant(node.output[0], role, array.astype(np.float32, copy=False))
            for role, array in folded.items()
        ]
        conv.output[0] = node.output[0]
        return True


def rewritten(
    source: Source, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[Source, list[IndexCheck]]:
    """The model to import. After its own outputs come the flags that the checks refer to."""
    model = source.model
    remaining, constants, index_checks = simplified(source, shapes)
    flags = [check.buffer for check in index_checks if check.buffer not in source.inputs]
    outputs = [*model.graph.output, *map(helper.make_empty_tensor_value_info, flags)]
    names = {value.name for value in outputs}
    remaining = _needed(remaining, names)
    rewriter = _Rewriter(constants, remaining, names)
    nodes = []
    for node in remaining:
        if not rewriter.absorbs(node):
            nodes.append(node)
            rewriter.producers.update(dict.fromkeys(node.output, node))
    weights = {n: rewriter.constant(n) for n in _used(nodes, names) if n in rewriter.weights}
    nodes = merge_sibling_matmuls(nodes, weights, names, opset_of(model))
    inputs = [value for value in model.graph.input if value.name not in rewriter.weights]
    small = []
    large = {}
    for name in _used(nodes, names):
        if (array := weights.get(name)) is None:
            continue
        if array.size > MAX_SMALL_ELEMENTS and array.dtype.name in _FLOATS:
            large[name] = array
            inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape))
        else:
            small.append(numpy_helper.from_array(array, name))
    graph = helper.make_graph(nodes, model.graph.name, inputs, outputs, small)
    simple = helper.make_model(graph, opset_imports=model.opset_import)
    return Source(simple, large, source.narrow), index_checks


def _needed(nodes: list[onnx.NodeProto], outputs: set[str]) -> list[onnx.NodeProto]:
    """Without those that only led to constants which are folded now."""
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(name for name in node.input if name)
            kept.append(node)
    return kept[::-1]


def _used(nodes: list[onnx.NodeProto], outputs: set[str]) -> list[str]:
    return list(dict.fromkeys([*(name for node in nodes for name in node.input), *sorted(outputs)]))
