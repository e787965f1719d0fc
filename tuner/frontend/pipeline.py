"""The front end, start to finish."""

from collections.abc import Mapping
from functools import partial

import onnx
from onnx import helper

from tuner.errors import InputError
from tuner.frontend.blame import culprit
from tuner.frontend.extraction import extract
from tuner.frontend.graph import Graph, Port
from tuner.frontend.onnx_model import bind_variants, dtype_of
from tuner.frontend.relax_import import UnnamedImportError, import_model
from tuner.frontend.rewrites import rewritten
from tuner.frontend.verification import MismatchError, verify

Shapes = Mapping[str, tuple[int, ...]]
"""Of every input, in the model's order, as `bind_variants` gives them."""


def _without_empty_outputs(graph: onnx.GraphProto) -> dict[str, Port]:
    """They need no kernel, and the importer cannot take them. By now each is a constant."""
    empty = {
        w.name: Port(
            f"empty {w.name}", helper.tensor_dtype_to_np_dtype(w.data_type).name, tuple(w.dims)
        )
        for w in graph.initializer
        if 0 in w.dims
    }
    for value in [value for value in graph.output if value.name in empty]:
        graph.output.remove(value)
    return empty


def _graph(model: onnx.ModelProto, shapes: Shapes) -> Graph:
    (simple, weights), graph = rewritten(model, shapes), Graph({}, {}, [])
    ports = _without_empty_outputs(simple.graph)
    if names := [value.name for value in simple.graph.output]:
        inputs, outputs = import_model(simple, shapes, weights)
        graph = extract(inputs, dict(zip(names, outputs, strict=True)))
    if empty := [repr(name) for name, port in graph.outputs.items() if 0 in port.shape]:
        raise InputError(f"cannot tell ahead that {', '.join(empty)} has no elements")
    unread = {
        v.name: Port(f"unread {v.name}", dtype_of(v), shapes[v.name])
        for v in model.graph.input
        if v.name in shapes
    }
    ports |= graph.outputs
    outputs_in_order = {value.name: ports[value.name] for value in model.graph.output}
    return Graph(unread | graph.inputs, outputs_in_order, graph.steps)


def build_graph(model: onnx.ModelProto, shapes: Shapes) -> Graph:
    try:
        return _graph(model, shapes)
    except UnnamedImportError as error:
        where = culprit(model, partial(_graph, shapes=shapes))
        raise InputError(f"cannot import the operator {where}: {error}") from error


def default_graph(model: onnx.ModelProto) -> Graph:
    """With the shapes that the model declares."""
    (shapes,) = bind_variants(model, [{}], note=lambda _: None)
    return build_graph(model, shapes)


def require_right(model: onnx.ModelProto, graph: Graph, file: str | None = None) -> None:
    """Raises InputError unless the tasks agree with an independent run of the model, which is
    read from `file` if there is one."""
    try:
        verify(model, graph, file)
    except MismatchError as error:
        shapes = {name: port.shape for name, port in graph.inputs.items()}
        where = culprit(model, lambda part: verify(part, _graph(part, shapes)))
        raise InputError(f"the operator {where} would be computed wrongly: {error}") from error
