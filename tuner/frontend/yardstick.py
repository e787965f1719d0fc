"""Runs the user's model independently of our front end, to say what its outputs should be."""

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from gfxtune_runtime.comparison import model_mismatch, scale_of
from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.score_slices import in_slices
from tuner.frontend.simplification import shapes_of
from tuner.frontend.source import Source, retype_node, retyped_tensor

_QUIET = 4
_ROUGHLY, _NEAR_ZERO = 0.05, 1e-6
"""Within these, a node's result is inexact; beyond them, it means something else."""


def _onnx_runtime(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> list[Array]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _QUIET
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return list(session.run(None, dict(feeds)))


def _evaluator(model: onnx.ModelProto) -> Any:
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model)


def _doubled(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype == np.float32 else array


def _in_float64(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = deepcopy(model)
    for node in copy.graph.node:
        retype_node(node, [TensorProto.FLOAT], TensorProto.DOUBLE)
    for tensor in copy.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(retyped_tensor(tensor, [TensorProto.FLOAT], TensorProto.DOUBLE))
    return copy


def _is_roughly(result: Array, exact: Array) -> bool:
    if result.shape != exact.shape or result.dtype.kind != "f":
        return np.array_equal(result, exact)
    slack = _ROUGHLY * scale_of(exact) + _NEAR_ZERO
    return np.allclose(result, exact.astype(result.dtype), _ROUGHLY, slack, equal_nan=True)


def _exact_outputs(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> list[Array] | None:
    """In float64, by ONNX's reference. That has faults of its own, so it counts only if each node
    gives roughly what ONNX Runtime's does from the same inputs."""
    shown = deepcopy(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del shown.graph.output[:]
    shown.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    values = dict(zip(names, _onnx_runtime(shown, feeds), strict=True)) | dict(feeds)
    values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    evaluator = _evaluator(_in_float64(model))
    for node in evaluator.rt_nodes_:
        results = node.run(*(_doubled(values[name]) if name else None for name in node.input))
        pairs = zip(node.output, results, strict=False)
        if not all(_is_roughly(values[name], np.asarray(exact)) for name, exact in pairs if name):
            return None
    return list(evaluator.run(None, {name: _doubled(array) for name, array in feeds.items()}))


def with_scores_in_slices(source: Source, inputs: Mapping[str, Array]) -> Source:
    """The same model, in memory that does not grow with the square of its length."""
    model = deepcopy(source.model)
    shapes = shapes_of(source, {name: array.shape for name, array in inputs.items()})
    nodes = in_slices(source.model.graph, shapes)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return replace(source, model=model)


class Yardstick:
    """Of one model on one set of inputs. Their exceptions share no base class."""

    def __init__(self, source: Source, inputs: Mapping[str, Array]) -> None:
        self._source, self._inputs = source, inputs
        self.name = "ONNX Runtime"
        self._failure = ""

    @cached_property
    def outputs(self) -> Sequence[Array]:
        try:
            return _onnx_runtime(self._source.model, self._source.feeds(self._inputs))
        except Exception as error:
            self._failure = str(error).partition("\n")[0][:200]
            return []

    def _ask_the_reference(self) -> None:
        """It is slower, but it has what ONNX Runtime lacks, and the last word on shapes."""
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = _evaluator(self._source.model).run(None, self._source.feeds(self._inputs))
            self.outputs, self.name = list(map(np.asarray, outputs)), "ONNX's reference"
        except Exception as error:
            if not self.outputs:
                raise InputError(
                    "the import of this model cannot be checked, since neither ONNX's reference"
                    f" nor ONNX Runtime runs it: {self._failure}"
                ) from error

    def look_closer(self) -> bool:
        """ONNX Runtime's sums and functions are inexact too. Returns whether `outputs` changed."""
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = _exact_outputs(self._source.model, self._source.feeds(self._inputs))
        except Exception:
            return False
        if outputs is not None:
            self.outputs, self.name = list(map(np.asarray, outputs)), "ONNX's reference in float64"
        return outputs is not None

    def objection(
        self, results: Mapping[str, Array], tolerance: float, outliers: float
    ) -> str | None:
        if [array.shape for array in self.outputs] != [array.shape for array in results.values()]:
            self._ask_the_reference()
        for (name, ours), theirs in zip(results.items(), self.outputs, strict=True):
            if mismatch := model_mismatch(ours, theirs, tolerance, outliers):
                return f"the output {name!r} differs from that of {self.name} ({mismatch})"
        return None
