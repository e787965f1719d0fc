"""From a model to its graph of tasks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import helper

from tuner.errors import InputError
from tuner.frontend.blame import culprit
from tuner.frontend.graph import Graph, Port
from tuner.frontend.nodes import with_inner_nodes
from tuner.frontend.onnx_model import bind_variants
from tuner.frontend.precision import lowered
from tuner.frontend.relax_import import UnnamedImportError, import_model
from tuner.frontend.rewrites import rewritten
from tuner.frontend.source import Source, source_of

Shapes = Mapping[str, tuple[int, ...]]
"""Of every input, in the model's order, as `bind_variants` gives them."""


def _without_empty_outputs(simple: Source) -> dict[str, Port]:
    """They need no kernel, and the importer cannot take them. By now each is a constant."""
    graph, empty = simple.model.graph, {}
    for tensor in graph.initializer:
        if 0 in tensor.dims:
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type).name
            dtype = simple.narrow.get(tensor.name, dtype)
            empty[tensor.name] = Port(f"empty {tensor.name}", dtype, tuple(tensor.dims))
    for value in [value for value in graph.output if value.name in empty]:
        graph.output.remove(value)
    return empty


def _graph(source: Source, shapes: Shapes) -> Graph:
    simple, index_checks = rewritten(source, shapes)
    results, graph = _without_empty_outputs(simple), Graph({}, {}, [])
    if simple.model.graph.output:
        graph = import_model(simple, shapes, source.layers)
    if empty := [repr(name) for name, port in graph.outputs.items() if 0 in port.shape]:
        raise InputError(f"cannot tell ahead that {', '.join(empty)} has no elements")
    unread = {name: Port(f"unread {name}", t, shapes[name]) for name, t in source.inputs.items()}
    inputs, results = unread | graph.inputs, results | graph.outputs
    ports = results | inputs
    return replace(
        graph,
        inputs=inputs,
        outputs={value.name: results[value.name] for value in source.model.graph.output},
        index_checks=[replace(check, buffer=ports[check.buffer].buffer) for check in index_checks],
        has_ranking=any(n.op_type == "TopK" for n in with_inner_nodes(source.model.graph.node)),
    )


def build_graph(source: Source, shapes: Shapes) -> Graph:
    """It has yet to be `lowered`: between its steps, every float is fp32."""
    try:
        # Folding constants may overflow or divide by zero, just as the model would.
        with np.errstate(all="ignore"):
            return _graph(source, shapes)
    except UnnamedImportError as error:
        where = culprit(source, partial(_graph, shapes=shapes))
        raise InputError(f"cannot import the operator {where}: {error}") from error


def default_graph(model: onnx.ModelProto, dtype: str | None = None) -> Graph:
    """With the shapes that the model declares, and unchecked."""
    (shapes,) = bind_variants(model, [{}], note=lambda _: None)
    return lowered(build_graph(source_of(model), shapes), dtype)
