"""Decides which tensors and products of a graph get 16 bits.

All do, but for two kinds. Some stay in fp32 for what they are: sums and statistics, masks and
scores, positions and angles. Others are `Kept`, since running the model showed that they must be.
"""

from dataclasses import replace

import numpy as np

from strategies.tasks.dtypes import count_in, kind_of, stored_as
from strategies.tasks.expression import Load, Lookup, Reduce, find_in
from strategies.tasks.index import volume
from strategies.tasks.task import Buffer, LoopNest, Task, loaded_bytes
from tuner.checking.uses import Role, Use
from tuner.frontend.graph import Graph, Step, with_distinct_names
from tuner.frontend.kept import Kept

WIDE = "float32"
_NEED_FP32 = {Role.INDEX, Role.MASK, Role.EXPONENT, Role.ANGLE, Role.ROUNDED, Role.POSITIVE}
_MAX_POOLING_STRIDES = 16
"""A plain sum that shrinks its input by no more than this is pooling, and no statistic."""


def _needs_fp32(uses: set[Use]) -> bool:
    return any(use.role in _NEED_FP32 for use in uses)


def _is_pooling(total: Reduce, nest: LoopNest) -> bool:
    if not isinstance(total.body, Load) or len(total.axes) < 2:
        return False
    elements_read = count_in(loaded_bytes(total.body), total.body.dtype)
    return bool(elements_read <= _MAX_POOLING_STRIDES * volume(nest.axes))


def _is_statistic(task: Task) -> bool:
    nest = task.body
    if not isinstance(nest, LoopNest) or nest.columns:
        return False
    sums = [r for r in nest.reductions if r.combine in ("add", "mul")]
    return not all(_is_pooling(total, nest) for total in sums)


def _statistics_and_positions(graph: Graph) -> set[str]:
    """The results of sums, and what is computed from only them and from integers."""
    found: set[str] = set()
    for step in graph.steps:
        task = step.task
        if not isinstance(task.body, LoopNest):
            continue
        floats = [b for b in task.inputs if kind_of(b.dtype) == "float32"]
        looks_up = any(
            x.kind == "float32" and x.find(Lookup) for x in find_in(task.body.values, Load)
        )
        follows = not looks_up and all(b.constant or step.buffers[b.name] in found for b in floats)
        if follows or _is_statistic(task):
            found.update(step.outputs)
    return found


def _fits(step: Step, name: str, dtype: str) -> bool:
    values = step.constants[name]()
    return np.array_equal(stored_as(values, dtype), values, equal_nan=True)


class _Lowering:
    def __init__(self, graph: Graph, dtype: str | None, kept: Kept) -> None:
        self.graph, self.dtype = graph, dtype
        self.ports = {port.buffer for port in (*graph.inputs.values(), *graph.outputs.values())}
        self.wide = _statistics_and_positions(graph)
        self.wide |= {buffer for buffer, uses in graph.uses.of_buffers.items() if _needs_fp32(uses)}
        self.wide_products: set[Step] = set()
        for step in graph.steps:
            if step.origin.keeps_fp32 or step.origin.tensor in kept.tensors:
                self.wide.update(step.outputs)
            if step.origin.tensor in kept.products or _needs_fp32(graph.uses.of_products[step]):
                self.wide_products.add(step)
                self.wide.update(b for name, b in step.reads.items() if name in step.task.operands)

    def _of_buffer(self, name: str, dtype: str) -> str:
        if name in self.ports:
            return dtype
        return WIDE if name in self.wide else self.dtype or self.graph.origins[name][0].dtype

    def _precision(self, step: Step) -> str | None:
        """The type to multiply in, if the step multiplies."""
        if not step.task.contractions:
            return None
        wanted = WIDE if step in self.wide_products else self.dtype or step.origin.product_dtype
        right = step.task.contractions[-1].right
        if wanted != WIDE and isinstance(right, Load) and right.buffer in step.reads:
            # As it lies in memory, since converting it would cost what the narrower type gains.
            return self._of_buffer(step.reads[right.buffer], right.dtype)
        return wanted

    def _of_constant(self, step: Step, buffer: Buffer, precision: str | None) -> str:
        if precision and buffer.name in step.only_multiplied:
            return precision
        # Biases and tables keep the file's type, unless folding made them need more.
        declared = step.origin.dtype
        is_exact = buffer.dtype == WIDE != declared and _fits(step, buffer.name, declared)
        return declared if is_exact else buffer.dtype

    def step(self, step: Step) -> Step:
        precision, dtypes = self._precision(step), {}
        for name, buffer in step.task.buffers.items():
            if kind_of(buffer.dtype) == "float32" and buffer.constant:
                dtypes[name] = self._of_constant(step, buffer, precision)
            elif kind_of(buffer.dtype) == "float32":
                dtypes[name] = self._of_buffer(step.buffers[name], buffer.dtype)
        return replace(step, task=step.task.retyped(dtypes, precision))


def lowered(graph: Graph, dtype: str | None = None, kept: Kept | None = None) -> Graph:
    """An imported graph in `dtype`, or else in the types of its file. The model's inputs and
    outputs keep theirs, and kernels compute in fp32 whatever they load and store."""
    lowering = _Lowering(graph, dtype, kept or Kept())
    return replace(graph, steps=with_distinct_names(list(map(lowering.step, graph.steps))))
