"""ONNX to Relax, by TVM's importer, and Relax to tensors."""

import contextlib
import gc
import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from hwparams.dtypes import DTYPES
from tuner.errors import InputError
from tuner.frontend.builder import GraphBuilder
from tuner.frontend.contractions import (
    ConvolutionAttributes,
)
from tuner.frontend.extremes import place_of_extreme
from tuner.frontend.graph import Graph
from tuner.frontend.loop_nests import UnsupportedError, checked_dtype, read_operator
from tuner.frontend.onnx_model import opset_of
from tuner.frontend.site import STORED
from tuner.frontend.source import Source
from tuner.frontend.tensors import Storage, Tensor

_CONTRACTIONS = (
    "relax.matmul",
    *(f"relax.nn.conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_transpose")),
)
_EXTREMES = {"relax.argmax": "max", "relax.argmin": "min"}


class UnnamedImportError(InputError):
    """TVM failed, and did not say at which operator."""


@contextlib.contextmanager
def _without_native_stderr() -> Iterator[None]:
    """TVM's C++ warns of faults in code that it will not be the one to generate."""
    with os.fdopen(os.dup(2), "wb") as original, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def _tensor_names(importer: Any, module: Any) -> dict[str, str]:
    """For the names of the Relax variables that hold an ONNX tensor, that tensor's."""
    names = {value: name for name, value in reversed(importer._nodes.items())}
    bindings = (binding for block in module["main"].body.blocks for binding in block.bindings)
    return {
        binding.var.name: name
        for binding in bindings
        if (name := names.get(binding.value) or names.get(binding.var))
    }


def _converted(
    model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[Any, dict[str, str]]:
    importer = ONNXGraphImporter({name: list(shape) for name, shape in shapes.items()}, {})
    module = importer.from_onnx(model.graph, opset_of(model))
    built_by_us = *_CONTRACTIONS, *_EXTREMES, "relax.concat", "relax.nn.batch_norm"
    kept = dict.fromkeys(built_by_us, lambda builder, call: call)
    return relax.transform.LegalizeOps(kept)(module), _tensor_names(importer, module)


def _to_relax(
    model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[Any, dict[str, str]]:
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        _without_native_stderr(),
    ):
        try:
            return _converted(model, shapes)
        except Exception as error:  # The importer raises anything at all.
            reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        gc.collect()  # Its half-built module warns as it is freed.
    # It names the operator only on stdout.
    if failed := re.search(r"Error converting operator (\w+)", printed.getvalue()):
        raise InputError(f"cannot import the operator {failed[1]}: {reason}")
    raise UnnamedImportError(reason)


def _static_shape(value: Any) -> list[int]:
    shape = getattr(value.ty, "shape", None)
    if not isinstance(shape, relax.ShapeExpr) or not all(
        isinstance(extent, tvm.tirx.IntImm) for extent in shape.values
    ):
        raise UnsupportedError("a shape that depends on the input's values")
    return [int(extent) for extent in shape.values]


class _Walker:
    def __init__(self, module: Any) -> None:
        self.module, self.builder = module, GraphBuilder()
        self.values: dict[Any, Any] = {}

    def value(self, expr: Any) -> Any:
        """A tensor, or a list of values for a tuple."""
        if isinstance(expr, tvm.ir.Tuple):
            return [self.value(field) for field in expr.fields]
        if isinstance(expr, tvm.ir.TupleGetItem):
            return self.value(expr.tuple_value)[expr.index]
        if isinstance(expr, tvm.ir.Call):
            return self.call(expr)
        if expr not in self.values:
            self.values[expr] = self.constant(expr)
        return self.values[expr]

    def constant(self, expr: Any) -> Tensor:
        if isinstance(expr, relax.ShapeExpr):
            data = np.array([int(extent) for extent in expr.values], np.int64)
        elif isinstance(expr, tvm.ir.GenericConst):
            data = expr.value.numpy()
        else:
            raise UnsupportedError("a value that is not a tensor")
        data = data.astype(np.float32) if data.dtype == np.float64 else data
        return self.builder.constant(data.view(DTYPES[checked_dtype(data.dtype)].numpy))

    def call(self, call: Any) -> Any:
        name = call.op.name
        if name == "relax.call_tir":
            operator = call.args[0].name_hint.rstrip("0123456789").removeprefix("tir_")
            inputs = self.value(call.args[1])
            outputs = read_operator(self.builder, self.module[call.args[0]], inputs, operator)
            return outputs if isinstance(call.ty, tvm.ir.TupleType) else outputs[0]
        if name == "relax.shape_of":
            return self.value(relax.ShapeExpr(self.value(call.args[0]).shape))
        if name == "relax.shape_to_tensor":
            return self.value(call.args[0])
        if name == "relax.concat":
            return self.builder.concatenate(self.value(call.args[0]), int(call.attrs.axis))
        if name == "relax.nn.batch_norm":
            x, gain, bias, mean, variance = map(self.value, call.args)
            result = self.builder.batch_norm(x, gain, bias, mean, variance, call.attrs.epsilon)
            return [result, mean, variance]
        if name in _EXTREMES:
            x, axis, keeps_axis = self.value(call.args[0]), call.attrs.axis, call.attrs.keepdims
            return place_of_extreme(self.builder, x, _EXTREMES[name], int(axis), bool(keeps_axis))
        if name not in _CONTRACTIONS:
            raise UnsupportedError("a shape that depends on the input's values")
        left, right = map(self.value, call.args)
        if not DTYPES[left.dtype].is_float:
            raise UnsupportedError("integer inputs")
        if name == "relax.matmul":
            return self.builder.matmul(left, right)
        attrs, spatial = call.attrs, len(left.shape) - 2
        geometry = attrs.strides, attrs.dilation, attrs.padding[:spatial]
        strides, dilations, pads = ([int(value) for value in values] for values in geometry)
        attributes = ConvolutionAttributes(strides, dilations, pads, int(attrs.groups))
        transposed = name.endswith("_transpose")
        return self.builder.convolution(left, right, _static_shape(call), attributes, transposed)


def import_model(
    source: Source, shapes: Mapping[str, tuple[int, ...]], layers: Mapping[str, str]
) -> Graph:
    """`layers` names the model's nodes."""
    model, weights, dtypes = source.model, source.weights, source.inputs
    names = [value.name for value in model.graph.input]
    shapes = {name: weights[name].shape if name in weights else shapes[name] for name in names}
    module, tensor_names = _to_relax(model, shapes)
    walker, main = _Walker(module), module["main"]
    builder = walker.builder

    stored = {name for name in tensor_names.values() if name.endswith(STORED)}
    unrounded = {name.partition("\0")[0] for name in stored}

    def label(value: Any, full_name: str) -> None:
        name = full_name.partition("\0")[0]
        layer, dtype = layers.get(name, "a copy"), source.narrow.get(name, "float32")
        for tensor in value if isinstance(value, list) else [value]:
            builder.label(tensor, name, layer, dtype, keeps_fp32=name in unrounded)
            if full_name in stored and not tensor.is_seen_through:
                tensor.storage = Storage.IN_MEMORY

    for (name, shape), parameter in zip(shapes.items(), main.params, strict=True):
        if name in weights:
            walker.values[parameter] = builder.constant(weights[name])
        else:
            walker.values[parameter] = builder.input(name, shape, dtypes[name])
    try:
        for block in main.body.blocks:
            for binding in block.bindings:
                walker.values[binding.var] = walker.value(binding.value)
                if binding.var.name in tensor_names:
                    label(walker.values[binding.var], tensor_names[binding.var.name])
        results = walker.value(main.body.body)
    except UnsupportedError as error:
        raise UnnamedImportError(f"it needs {error}") from error
    results = results if isinstance(results, list) else [results]
    for value, result in zip(model.graph.output, results, strict=True):
        label(result, value.name)
        is_float = DTYPES[result.dtype].is_float
        builder.output(
            value.name, result, source.narrow.get(value.name, "float32") if is_float else None
        )
    return builder.graph()
