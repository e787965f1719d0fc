"""Decides which tensors and products of a graph get 16 bits.

All do, but for two kinds. Some stay in fp32 for what they are: sums and statistics, masks and
scores, positions and angles. Others are `Kept`, since running the model showed that they must be.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from strategies.tasks.dtypes import kind_of, stored_as
from strategies.tasks.expression import Load, Lookup, Reduce
from strategies.tasks.index import Axis
from strategies.tasks.task import OUTPUT, Buffer, LoopNest, Task
from tuner.checking.uses import Role, Use
from tuner.frontend.graph import Graph, Step, with_distinct_names
from tuner.frontend.kept import Kept

WIDE = "float32"
_NEED_FP32 = {Role.INDEX, Role.MASK, Role.EXPONENT, Role.ANGLE, Role.ROUNDED, Role.POSITIVE}
_MAX_POOLING_STRIDES = 16
"""A plain sum that shrinks its input by no more than this is pooling, and no statistic."""


def _needs_fp32(uses: set[Use]) -> bool:
    return any(use.role in _NEED_FP32 for use in uses)


def _is_statistic(task: Task) -> bool:
    nest = task.body
    if not isinstance(nest, LoopNest) or nest.columns:
        return False
    sums = [r for r in nest.value.find(Reduce) if r.combine in ("add", "mul")]
    largest_input = max((b.size for b in task.inputs if not b.constant), default=0)
    is_pooling = largest_input <= _MAX_POOLING_STRIDES * task.output.size and all(
        isinstance(r.body, Load) and len(r.axes) > 1 for r in sums
    )
    return bool(sums) and not is_pooling


def _statistics_and_positions(graph: Graph) -> set[str]:
    """The results of sums, and what is computed from only them and from integers."""
    found: set[str] = set()
    for step in graph.steps:
        task = step.task
        if not isinstance(task.body, LoopNest):
            continue
        floats = [b for b in task.inputs if kind_of(b.dtype) == "float32"]
        looks_up = any(x.kind == "float32" and x.find(Lookup) for x in task.body.value.find(Load))
        follows = not looks_up and all(b.constant or step.buffers[b.name] in found for b in floats)
        if follows or _is_statistic(task):
            found.add(step.output)
    return found


def _retyped(step: Step, dtypes: Mapping[str, str]) -> Step:
    task = step.task
    *inputs, output = (replace(b, dtype=dtypes.get(b.name, b.dtype)) for b in task.buffers.values())
    body = task.body.with_loads(lambda x: replace(x, dtype=dtypes.get(x.buffer, x.dtype)))
    return replace(step, task=Task(body, tuple(inputs), output, task.name))


def _fits(step: Step, name: str, dtype: str) -> bool:
    values = step.constants[name]()
    return np.array_equal(stored_as(values, dtype), values, equal_nan=True)


def _widening(buffer: Buffer, source: str, target: str) -> Step:
    axis = Axis("a0", buffer.size)
    copy = LoopNest((axis,), Load("x0", axis.index, buffer.dtype), axis.index)
    buffers = (Buffer("x0", buffer.dtype, buffer.size),), Buffer(OUTPUT, WIDE, buffer.size)
    return Step(Task(copy, *buffers, f"widen_{buffer.size}"), {"x0": source, OUTPUT: target}, {})


class _Lowering:
    def __init__(self, graph: Graph, dtype: str | None, kept: Kept) -> None:
        self.graph, self.dtype = graph, dtype
        self.ports = {port.buffer for port in (*graph.inputs.values(), *graph.outputs.values())}
        self.widened: dict[str, Step] = {}
        self.wide = _statistics_and_positions(graph)
        self.wide |= {buffer for buffer, uses in graph.uses.of_buffers.items() if _needs_fp32(uses)}
        self.wide |= {b for b, origin in graph.origins.items() if origin.tensor in kept.tensors}
        self.products: dict[str, str] = {}
        """For each step that multiplies, by its output: the type to do so in."""
        for step in graph.steps:
            if step.task.contractions:
                origin = graph.origins[step.output]
                is_wide = origin.tensor in kept.products or _needs_fp32(
                    graph.uses.of_products[step.output]
                )
                self.products[step.output] = WIDE if is_wide else dtype or origin.product_dtype
                if is_wide:
                    self.wide.update(step.buffers.get(name, "") for name in step.task.operands)

    def _dtype_of(self, step: Step, buffer: Buffer) -> str:
        if not buffer.constant:
            name = step.buffers[buffer.name]
            if name in self.ports:
                return buffer.dtype
            return WIDE if name in self.wide else self.dtype or self.graph.origins[name].dtype
        if buffer.name in step.task.operands:
            return self.products[step.output]
        # Biases and tables keep the file's type, unless folding made them need more.
        declared = self.graph.origins[step.output].dtype
        is_exact = buffer.dtype == WIDE != declared and _fits(step, buffer.name, declared)
        return declared if is_exact else buffer.dtype

    def step(self, step: Step) -> Step:
        floats = (b for b in step.task.buffers.values() if kind_of(b.dtype) == "float32")
        step = _retyped(step, {buffer.name: self._dtype_of(step, buffer) for buffer in floats})
        if self.products.get(step.output) != WIDE or step.task.precision == WIDE:
            return step
        # A kernel multiplies in the type of this operand, so it needs a copy in fp32.
        operand = step.task.buffers[step.task.contractions[-1].right.buffer]
        source = step.buffers[operand.name]
        target = f"{source} in fp32"
        self.widened.setdefault(target, _widening(operand, source, target))
        step = replace(step, buffers=step.buffers | {operand.name: target})
        return _retyped(step, {operand.name: WIDE})


def lowered(graph: Graph, dtype: str | None = None, kept: Kept | None = None) -> Graph:
    """An imported graph in `dtype`, or else in the types of its file. The model's inputs and
    outputs keep theirs, and kernels compute in fp32 whatever they load and store."""
    lowering, steps = _Lowering(graph, dtype, kept or Kept()), []
    for step in map(lowering.step, graph.steps):
        steps += [
            lowering.widened[name] for name in step.buffers.values() if name in lowering.widened
        ]
        steps.append(step)
    once_each = {step.output: step for step in steps}
    return replace(graph, steps=with_distinct_names(list(once_each.values())))
