"""Runs a graph that has 16-bit parts, to see where they overflow and where they lose the most."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array, kind_of, stored_as
from strategies.tasks.reference import Arithmetic, outputs_of, written_part
from tuner.frontend.graph import Graph, Origin, Step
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


def _of_tensor(origins: Sequence[Origin], size: float) -> Loss:
    """A buffer that several steps write has an origin for each."""
    return Loss(Kept(tensors=frozenset(each.tensor for each in origins)), origins[0].result, size)


def _of_product(step: Step, size: float) -> Loss:
    remedy = Kept(products=frozenset([step.origin.tensor]))
    return Loss(remedy, f"the operands of {step.origin.layer}", size)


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

    def run(step: Step, arrays: dict[str, Array]) -> dict[str, Array]:
        task, usual = step.task, step.arithmetic(flushes_subnormals)

        def rounded_if_it_fits(operand: Array) -> Array:
            is_rounded = _is_narrow(task.precision) and operand.dtype != task.precision
            if is_rounded and (largest := _largest_beyond(operand, task.precision)):
                overflows.append(_of_product(step, largest))
                return operand
            return usual.round_operand(operand)

        arrays = arrays | {name: make() for name, make in step.constants.items()}
        outputs = outputs_of(task, arrays, replace(usual, round_operand=rounded_if_it_fits))
        stored = step.stored(outputs)
        for buffer in task.outputs:
            is_narrowed = _is_narrow(buffer.dtype) and step.buffers[buffer.name] not in results
            if is_narrowed and (largest := _largest_beyond(outputs[buffer.name], buffer.dtype)):
                overflows.append(_of_tensor([step.origin], largest))
                stored[buffer.name] = outputs[buffer.name].astype(np.float32)
        return stored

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


def _rounded_operands(step: Step, squared_error: float) -> Loss:
    has_weights = any(name in step.constants for name in step.task.operands)
    is_usual = squared_error <= float(ml_dtypes.finfo(DTYPES[step.task.precision].numpy).eps) ** 2
    loss = _of_product(step, squared_error / PRODUCT_COST)
    return replace(loss, is_last_resort=has_weights and is_usual)


def run_without_rounding(
    graph: Graph, inputs: Mapping[str, Array], flushes_subnormals: bool
) -> tuple[dict[str, Array], list[Loss]]:
    """The outputs if nothing were rounded, and the error that each rounding alone would cause in
    the result of the step that follows it."""
    losses, tensor_errors = [], defaultdict[str, float](float)
    ports = {port.buffer for port in (*graph.inputs.values(), *graph.outputs.values())}

    def run(step: Step, arrays: dict[str, Array]) -> dict[str, Array]:
        task = step.task
        narrow = [
            name
            for name, buffer in step.reads.items()
            if _is_narrow(task.buffers[name].dtype) and buffer not in ports
        ]
        arrays = arrays | {name: make() for name, make in step.constants.items()}
        exact = outputs_of(task, arrays, _UNROUNDED)
        first = task.outputs[0]
        written = written_part(task, first)
        part = slice(None) if written is None else written

        def error_with(changed: Mapping[str, Array], how: Arithmetic) -> float:
            result = outputs_of(task, {**arrays, **changed}, how)[first.name]
            return _squared_error(result[part], exact[first.name][part])

        if _is_narrow(task.precision):
            losses.append(
                _rounded_operands(step, error_with({}, step.arithmetic(flushes_subnormals)))
            )
            narrow = [name for name in narrow if name not in step.only_multiplied]
        for name in narrow:
            rounded = {name: stored_as(arrays[name], task.buffers[name].dtype)}
            tensor_errors[step.buffers[name]] += error_with(rounded, _UNROUNDED)
        stored = step.stored(exact)
        for buffer in task.outputs:
            if _is_narrow(buffer.dtype) and step.buffers[buffer.name] not in ports:
                stored[buffer.name] = stored_as(exact[buffer.name], "float32")
        return stored

    outputs = graph.evaluate(inputs, run)
    losses += [_of_tensor(graph.origins[buffer], error) for buffer, error in tensor_errors.items()]
    return outputs, losses
