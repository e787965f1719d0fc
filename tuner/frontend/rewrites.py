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
from tuner.frontend.simplification import simplified


class _Rewriter:
    def __init__(
        self, graph: onnx.GraphProto, nodes: list[onnx.NodeProto], folded: list[onnx.TensorProto]
    ) -> None:
        self.weights = {tensor.name: tensor for tensor in (*graph.initializer, *folded)}
        self.uses = Counter(name for node in nodes for name in node.input)
        self.uses.update(value.name for value in graph.output)
        self.producers: dict[str, onnx.NodeProto] = {}

    def constant(self, name: str) -> Array:
        return numpy_helper.to_array(self.weights[name])

    def add_constant(self, beside: str, role: str, array: Array) -> str:
        name = f"{beside}\0{role}"
        self.weights[name] = numpy_helper.from_array(array, name)
        return name

    def absorbs(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Identity" and node.input[0] in self.weights:
            self.add_alias(node)
            return True
        return node.op_type == "BatchNormalization" and self.fold_batch_norm(node)

    def add_alias(self, node: onnx.NodeProto) -> None:
        alias = self.weights[node.output[0]] = onnx.TensorProto()
        alias.CopyFrom(self.weights[node.input[0]])
        alias.name = node.output[0]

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
            "kernel": kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1)),
            "bias": (sum(bias) - mean) * scale + shift,
        }
        conv.input[1:] = [
            self.add_constant(node.output[0], role, array.astype(kernel.dtype))
            for role, array in folded.items()
        ]
        conv.output[0] = node.output[0]
        return True


def rewritten(model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> onnx.ModelProto:
    remaining, folded = simplified(model, shapes)
    rewriter, nodes = _Rewriter(model.graph, remaining, folded), []
    inputs = [value for value in model.graph.input if value.name not in rewriter.weights]
    for node in remaining:
        if not rewriter.absorbs(node):
            nodes.append(node)
            rewriter.producers.update(dict.fromkeys(node.output, node))
    nodes = merge_sibling_matmuls(nodes, rewriter.weights, rewriter.uses, opset_of(model))
    used = {name for node in nodes for name in node.input} | {v.name for v in model.graph.output}
    weights = [tensor for name, tensor in rewriter.weights.items() if name in used]
    graph = helper.make_graph(nodes, model.graph.name, inputs, model.graph.output, weights)
    return helper.make_model(graph, opset_imports=model.opset_import)
