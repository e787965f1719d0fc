"""Runs a graph that has 16-bit parts, to see where they overflow and where they lose the most."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array, kind_of, stored_as
from strategies.tasks.reference import Arithmetic, evaluate
from tuner.frontend.graph import Graph, Step
from tuner.frontend.kept import Kept

HEADROOM = 4
"""Other inputs give larger values than these, and Winograd's transform adds four of them."""
PRODUCT_COST = 4
"""A product in fp32 slows a model more than a tensor in fp32, so its error counts for less."""
_UNROUNDED = Arithmetic(np.float32)


def _is_narrow(dtype: str) -> bool:
    return kind_of(dtype) == "float32" and dtype != "float32"


@dataclass(frozen=True)
class Loss:
    """One use of 16 bits, which keeping it in fp32 would end."""

    remedy: Kept
    layer: str
    size: float
    """For an overflow the largest value; otherwise the mean squared relative error."""
    is_last_resort: bool = False
    """It errs no more than any product does, and the remedy would double its weights."""


def _of_tensor(graph: Graph, buffer: str, size: float) -> Loss:
    origin = graph.origins[buffer]
    return Loss(Kept(tensors=frozenset([origin.tensor])), origin.result, size)


def _of_product(graph: Graph, step: Step, size: float) -> Loss:
    origin = graph.origins[step.output]
    return Loss(Kept(products=frozenset([origin.tensor])), f"the operands of {origin.layer}", size)


def _largest_beyond(values: Array, dtype: str) -> float:
    """The largest finite magnitude, if it leaves `dtype` no headroom; else zero."""
    limit = float(ml_dtypes.finfo(DTYPES[dtype].numpy).max) / HEADROOM
    values = values.astype(np.float32, copy=False)
    if values.min(initial=0) >= -limit and values.max(initial=0) <= limit:
        return 0
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    return largest if largest > limit else 0


def run_watching_range(
    graph: Graph, inputs: Mapping[str, Array], flushes_subnormals: bool
) -> tuple[dict[str, Array], list[Loss]]:
    """The outputs, and what overflows. That goes on unrounded, so that one run finds it all."""
    overflows = []
    results = {port.buffer for port in graph.outputs.values()}

    def run(step: Step, arrays: dict[str, Array]) -> Array:
        task, largest = step.task, 0.0
        arrays = arrays | {name: make() for name, make in step.constants.items()}
        if _is_narrow(task.precision):
            # A 16-bit tensor between steps was looked at when it was made.
            unseen = [n for n in task.operands if n in step.constants or arrays[n].itemsize > 2]
            largest = max((_largest_beyond(arrays[n], task.precision) for n in unseen), default=0)
        if largest:
            overflows.append(_of_product(graph, step, largest))
        how = _UNROUNDED if largest else step.arithmetic(flushes_subnormals)
        result = evaluate(task.body, arrays, how)
        is_narrowed = _is_narrow(task.output.dtype) and step.output not in results
        if is_narrowed and (largest := _largest_beyond(result, task.output.dtype)):
            overflows.append(_of_tensor(graph, step.output, largest))
            return result.astype(np.float32)
        return stored_as(result, task.output.dtype)

    return graph.evaluate(inputs, run), overflows


def _squared_error(result: Array, exact: Array) -> float:
    """Relative to each element and to the typical one, which a few huge ones hardly move."""
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(exact)
        result, exact = result[is_finite].astype(np.float64), exact[is_finite].astype(np.float64)
        sizes = np.abs(exact)
        errors = (result - exact) / (sizes + sizes.sum() / max(sizes.size, 1))
    errors = np.where(result == exact, 0, np.nan_to_num(errors, nan=1).clip(-1, 1))
    return float(errors @ errors / max(errors.size, 1))


def _rounded_operands(graph: Graph, step: Step, squared_error: float) -> Loss:
    has_weights = any(name in step.constants for name in step.task.operands)
    is_usual = squared_error <= float(ml_dtypes.finfo(DTYPES[step.task.precision].numpy).eps) ** 2
    loss = _of_product(graph, step, squared_error / PRODUCT_COST)
    return replace(loss, is_last_resort=has_weights and is_usual)


def run_without_rounding(
    graph: Graph, inputs: Mapping[str, Array], flushes_subnormals: bool
) -> tuple[dict[str, Array], list[Loss]]:
    """The outputs if nothing were rounded, and the error that each rounding alone would cause in
    the result of the step that follows it."""
    losses, tensor_errors = [], defaultdict[str, float](float)
    ports = {port.buffer for port in (*graph.inputs.values(), *graph.outputs.values())}

    def run(step: Step, arrays: dict[str, Array]) -> Array:
        task = step.task
        narrow = [
            name
            for name in arrays
            if _is_narrow(task.buffers[name].dtype) and step.buffers[name] not in ports
        ]
        arrays = arrays | {name: make() for name, make in step.constants.items()}
        exact = evaluate(task.body, arrays, _UNROUNDED)
        if _is_narrow(task.precision):
            result = evaluate(task.body, arrays, step.arithmetic(flushes_subnormals))
            losses.append(_rounded_operands(graph, step, _squared_error(result, exact)))
            narrow = [name for name in narrow if name not in step.only_multiplied]
        for name in narrow:
            rounded = {name: stored_as(arrays[name], task.buffers[name].dtype)}
            result = evaluate(task.body, arrays | rounded, _UNROUNDED)
            tensor_errors[step.buffers[name]] += _squared_error(result, exact)
        is_inner_float = kind_of(task.output.dtype) == "float32" and step.output not in ports
        return stored_as(exact, "float32" if is_inner_float else task.output.dtype)

    outputs = graph.evaluate(inputs, run)
    return outputs, losses + [_of_tensor(graph, *pair) for pair in tensor_errors.items()]
