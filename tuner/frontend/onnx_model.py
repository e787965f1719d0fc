"""Opens an ONNX model, and says what is wrong with it before any work starts."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, inliner

from hwparams.dtypes import DTYPES
from tuner.errors import InputError
from tuner.frontend.builtin import BUILTIN_MODELS
from tuner.frontend.limits import MAX_FILE_BYTES, require_within_limits
from tuner.frontend.nodes import STANDARD_DOMAINS, graphs_in, with_inner_nodes
from tuner.frontend.refusals import refuse_unsupported_operators

MIN_OPSET = 7


def opset_of(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=0)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def is_builtin(source: str) -> bool:
    return source in BUILTIN_MODELS and not Path(source).is_file()


def read_graph(source: str) -> onnx.ModelProto:
    """A model's file, without its external weights."""
    path = Path(source)
    if not path.is_file():
        what = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"the model {source} {what} (built-in: {', '.join(BUILTIN_MODELS)})")
    if not 0 < (size := path.stat().st_size) <= MAX_FILE_BYTES:
        what = f"has {size} bytes, which no ONNX file can" if size else "is empty"
        raise InputError(f"the model {source} {what}")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output or not model.opset_import:
            raise DecodeError
        require_within_limits(model.graph)
    except (DecodeError, KeyError) as error:
        raise InputError(f"{source} is not an ONNX model, or it is truncated") from error
    except OSError as error:
        raise InputError(f"cannot read {source}: {error}") from error
    return model


def weight_files(model: onnx.ModelProto, source: str) -> dict[str, Path]:
    """The files that the model's external weights are in, by the names that it gives them."""
    folder, files = Path(source).parent.resolve(), {}
    outer = (*model.graph.node, *(node for function in model.functions for node in function.node))
    nodes = list(with_inner_nodes(outer))
    graphs = [model.graph, *(graph for node in nodes for graph in graphs_in(node))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    for tensor in (*tensors, *(a.t for node in nodes for a in node.attribute)):
        for name in (entry.value for entry in tensor.external_data if entry.key == "location"):
            if "\0" in name or not (folder / name).resolve().is_relative_to(folder):
                raise InputError(f"{source} names a weight file outside its own folder: {name}")
            if not (folder / name).is_file():
                raise InputError(f"{source} needs the weight file {name} beside it")
            files[name] = folder / name
    return files


def open_model(source: str) -> onnx.ModelProto:
    """A file, or a built-in model by name."""
    if is_builtin(source):
        return BUILTIN_MODELS[source]()
    model = read_graph(source)
    try:
        if model.functions:
            model = inliner.inline_local_functions(model, convert_version=True)
            require_within_limits(model.graph)
        if weight_files(model, source):
            external_data_helper.load_external_data_for_model(model, str(Path(source).parent))
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"cannot read {source} or its weights: {error}") from error
    return model


def fingerprint(model: onnx.ModelProto) -> str:
    """A hash of the graph and its weights, wherever they were stored."""
    digest, graph = hashlib.sha256(), model.graph
    for part in (*model.opset_import, *graph.input, *graph.output, *graph.node, *graph.initializer):
        digest.update(part.SerializeToString())
    return digest.hexdigest()


def dtype_of(value: onnx.ValueInfoProto) -> str:
    code = value.type.tensor_type.elem_type
    is_known = code in onnx.helper.get_all_tensor_dtypes()
    return onnx.helper.tensor_dtype_to_np_dtype(code).name if is_known else "not a tensor"


def refuse_unsupported(model: onnx.ModelProto) -> None:
    if model.graph.sparse_initializer:
        raise InputError("sparse weights are not supported")
    refuse_unsupported_operators(model.graph)
    if opset_of(model) < MIN_OPSET:
        raise InputError(f"opset {opset_of(model)} is too old: convert to {MIN_OPSET} or later")
    # An output may leave its type open, as those of a cut do.
    for value in (*model.graph.input, *(v for v in model.graph.output if v.HasField("type"))):
        if (dtype := dtype_of(value)) not in DTYPES:
            raise InputError(f"{value.name!r} is {dtype}; supported: {', '.join(DTYPES)}")


def _declared(value: onnx.ValueInfoProto) -> list[int | str]:
    dimensions = value.type.tensor_type.shape.dim
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
        for d in dimensions
    ]


def _text(shape: Sequence[int | str]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def inputs_of(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Older models list their weights as inputs too."""
    weights = {initializer.name for initializer in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def bind_shapes(
    model: onnx.ModelProto,
    given: Mapping[str, Sequence[int]],
    sampled: Mapping[str, Sequence[int]] | None = None,
) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    """The shape of each input, and a note for each that had to be assumed. The shapes of a
    sample, which must fit the model, settle the sizes that `given` leaves open."""
    values = {value.name: value for value in inputs_of(model)}
    declared = {name: _declared(value) for name, value in values.items()}
    symbols: dict[int | str, int] = {}
    for name, shape in given.items():
        if name not in declared:
            raise InputError(f"the model has no input {name!r}; it has {', '.join(declared)}")
        # Some exporters write 0 for any size.
        declared[name] = [d or "?" for d in declared[name]]
        pairs = list(zip(declared[name], shape, strict=False))
        fits = len(shape) == len(declared[name]) and all(
            isinstance(d, str) or d == n for d, n in pairs
        )
        if min(shape, default=0) < 0 or (
            values[name].type.tensor_type.HasField("shape") and not fits
        ):
            raise InputError(f"input {name!r} is {_text(declared[name])}, so not {_text(shape)}")
        for symbol, extent in pairs:
            if symbol != "?" and symbols.setdefault(symbol, extent) != extent:
                raise InputError(f"{symbol!r} cannot be both {symbols[symbol]} and {extent}")
    for name, shape in (sampled or {}).items():
        settled = dict(enumerate(symbols.get(d or "?") for d in declared[name]))
        given = {name: [settled.get(n) or extent for n, extent in enumerate(shape)], **given}
    shapes, notes, open_shapes = {}, [], []
    for name in declared:
        dims = [symbols.get(d, d) for d in given.get(name, declared[name])]
        unknown = [position for position, d in enumerate(dims) if isinstance(d, str)]
        if unknown == [0]:
            notes.append(f"input {name!r} is {_text(dims)}: taking 1 for {dims[0]!r}")
        elif unknown or not (name in given or values[name].type.tensor_type.HasField("shape")):
            open_shapes.append(
                f"--shape {name}={_text([f'<{d}>' if isinstance(d, str) else d for d in dims])}"
            )
        shapes[name] = tuple(1 if isinstance(d, str) else d for d in dims)
        if 0 in dims and name not in given:
            notes.append(f"input {name!r} is {_text(dims)}, so empty; --shape can bind its zeros")
    if given and all(0 in shape for shape in shapes.values()):
        raise InputError("with those shapes, no input has any element")
    if open_shapes:
        raise InputError(f"the model has symbolic dimensions; bind them: {' '.join(open_shapes)}")
    return shapes, notes


def bind_variants(
    model: onnx.ModelProto,
    variants: Sequence[Mapping[str, Sequence[int]]],
    note: Callable[[str], None],
) -> list[dict[str, tuple[int, ...]]]:
    """The distinct sets of shapes, for a model that we can take."""
    refuse_unsupported(model)
    bound = [bind_shapes(model, given) for given in variants]
    for text in dict.fromkeys(text for _, notes in bound for text in notes):
        note(text)
    return list({tuple(shapes.values()): shapes for shapes, _ in bound}.values())
