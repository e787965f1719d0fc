"""Rewrites on the ONNX graph, for what TVM does slowly or in a form that does not fuse."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.graph import IndexCheck
from tuner.frontend.onnx_model import opset_of
from tuner.frontend.siblings import Weights, merge_sibling_matmuls, only_consumer
from tuner.frontend.simplification import Constants, simplified
from tuner.frontend.source import MAX_SMALL_ELEMENTS, Source

_FLOATS = {row.numpy for row in DTYPES.values() if row.is_float}


def _editable(
    nodes: Sequence[onnx.NodeProto], given: Sequence[str], outputs: Sequence[str]
) -> ir.Graph:
    """Constants are among its inputs, by name alone, so that no weight is copied."""
    inputs = list(map(helper.make_empty_tensor_value_info, given))
    results = list(map(helper.make_empty_tensor_value_info, outputs))
    return ir.serde.deserialize_graph(helper.make_graph(nodes, "", inputs, results))


def _remove_unused_nodes(graph: ir.Graph) -> None:
    """Those that only led to constants which are folded now. The library's own pass would also
    drop unused outputs of the nodes that stay, and TVM's importer counts on those."""
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)


def _used_weights(graph: ir.Graph, constants: Constants) -> Weights:
    weights: Weights = {}
    for value in graph.inputs:
        if value.name in constants and (value.uses() or value.is_graph_output()):
            constant = constants[value.name]
            if isinstance(constant, onnx.TensorProto):
                constant = numpy_helper.to_array(constant)
            weights[value] = constant
    return weights


def _fold_identity(graph: ir.Graph, node: ir.Node, weights: Weights) -> None:
    """Exporters give a tied weight its second name this way."""
    if node.inputs[0] in weights:
        alias = ir.Value(name=node.outputs[0].name)
        weights[alias] = weights[node.inputs[0]]
        node.outputs[0].replace_all_uses_with(alias, replace_graph_outputs=True)
        graph.remove(node, safe=True)


def _fold_batch_norm(graph: ir.Graph, norm: ir.Node, weights: Weights) -> None:
    """Scales the weights of the convolution before it, if it has that to itself."""
    if any(value.name for value in norm.outputs[1:]):
        raise InputError("BatchNormalization is in training mode: export the model for inference")
    image, *statistics = norm.inputs
    if image is None or only_consumer(image) is not norm:
        return
    conv = image.producer()
    if conv is None or conv.op_type != "Conv":
        return
    conv_weights = [value for value in conv.inputs[1:] if value is not None]
    if not all(value in weights for value in (*statistics, *conv_weights)):
        return
    gain, shift, mean, variance = (weights[value].astype(np.float64) for value in statistics)
    kernel, *bias = (weights[value] for value in conv_weights)
    scale = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    folded: dict[str, Array] = {
        "kernel": kernel * scale.astype(np.float32).reshape(-1, *[1] * (kernel.ndim - 1)),
        "bias": (sum(bias) - mean) * scale + shift,
    }
    result = norm.outputs[0]
    conv.resize_inputs(1 + len(folded))
    for position, (role, array) in enumerate(folded.items(), start=1):
        value = ir.Value(name=f"{result.name}\0{role}")
        weights[value] = array.astype(np.float32, copy=False)
        conv.replace_input_with(position, value)
    result.replace_all_uses_with(image, replace_graph_outputs=True)
    graph.remove(norm, safe=True)
    image.name = result.name


def rewritten(
    source: Source, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[Source, list[IndexCheck]]:
    """The model to import. After its own outputs come the flags that the checks refer to."""
    model = source.model
    nodes, constants, index_checks = simplified(source, shapes)
    own_inputs = source.inputs
    flags = [check.buffer for check in index_checks if check.buffer not in own_inputs]
    outputs = [*model.graph.output, *map(helper.make_empty_tensor_value_info, flags)]
    inputs = [value for value in model.graph.input if value.name not in constants]

    given = [*(value.name for value in inputs), *constants]
    graph = _editable(nodes, given, [value.name for value in outputs])
    _remove_unused_nodes(graph)
    weights = _used_weights(graph, constants)
    for node in graph:
        if node.op_type == "Identity":
            _fold_identity(graph, node, weights)
        elif node.op_type == "BatchNormalization":
            _fold_batch_norm(graph, node, weights)
    merge_sibling_matmuls(graph, weights, opset_of(model))

    used = [*(value for node in graph for value in node.inputs), *graph.outputs]
    named = {str(value.name): weights[value] for value in used if value and value in weights}
    small = []
    large = {}
    for name, array in named.items():
        # TVM would compute ahead what depends only on initializers, however large: a square mask
        # from a row of positions, say.
        if array.size > MAX_SMALL_ELEMENTS and (array.dtype in _FLOATS or array.dtype == np.int64):
            large[name] = array
            code = onnx.TensorProto.FLOAT if array.dtype in _FLOATS else onnx.TensorProto.INT64
            inputs.append(helper.make_tensor_value_info(name, code, array.shape))
        else:
            small.append(numpy_helper.from_array(array, name))
    nodes = [ir.serde.serialize_node(node) for node in graph]
    simple = helper.make_model(
        helper.make_graph(nodes, model.graph.name, inputs, outputs, small),
        opset_imports=model.opset_import,
    )
    return Source(simple, large, source.narrow), index_checks
