"""Rewrites on the ONNX graph, for what TVM does slowly or in a form that does not fuse."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.onnx_model import attributes_of, opset_of
from tuner.frontend.siblings import merge_sibling_matmuls
from tuner.frontend.simplification import MAX_FOLDED_ELEMENTS, simplified

_FLOATS = "float32", "float16", "bfloat16"


class _Rewriter:
    def __init__(
        self, graph: onnx.GraphProto, nodes: list[onnx.NodeProto], folded: list[onnx.TensorProto]
    ) -> None:
        self.weights: dict[str, onnx.TensorProto | Array] = {
            tensor.name: tensor for tensor in (*graph.initializer, *folded)
        }
        self.uses = Counter(name for node in nodes for name in node.input)
        self.uses.update(value.name for value in graph.output)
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
            self.add_constant(node.output[0], role, array.astype(kernel.dtype, copy=False))
            for role, array in folded.items()
        ]
        conv.output[0] = node.output[0]
        return True


def rewritten(
    model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The new model, and the large weights, which it takes as inputs: the importer would only
    copy them, several times."""
    remaining, folded = simplified(model, shapes)
    rewriter, nodes = _Rewriter(model.graph, remaining, folded), []
    inputs = [value for value in model.graph.input if value.name not in rewriter.weights]
    for node in remaining:
        if not rewriter.absorbs(node):
            nodes.append(node)
            rewriter.producers.update(dict.fromkeys(node.output, node))
    outputs = {value.name for value in model.graph.output}
    weights = {n: rewriter.constant(n) for n in _used(nodes, outputs) if n in rewriter.weights}
    nodes = merge_sibling_matmuls(nodes, weights, rewriter.uses, opset_of(model))
    small, large = [], {}
    for name in _used(nodes, outputs):
        if (array := weights.get(name)) is None:
            continue
        if array.size > MAX_FOLDED_ELEMENTS and array.dtype.name in _FLOATS:
            code, large[name] = helper.np_dtype_to_tensor_dtype(array.dtype), array
            inputs.append(helper.make_tensor_value_info(name, code, array.shape))
        else:
            small.append(numpy_helper.from_array(array, name))
    graph = helper.make_graph(nodes, model.graph.name, inputs, model.graph.output, small)
    return helper.make_model(graph, opset_imports=model.opset_import), large


def _used(nodes: list[onnx.NodeProto], outputs: set[str]) -> list[str]:
    return list(dict.fromkeys([*(name for node in nodes for name in node.input), *sorted(outputs)]))
