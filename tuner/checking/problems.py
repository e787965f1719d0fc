"""A task's test: seeded inputs that a model could give it, and the result that they must give."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from gfxtune_runtime.comparison import MASKED_BELOW, Expected
from hwparams.dtypes import DTYPES
from strategies.interface import PackedWeight
from strategies.tasks.dtypes import Array, stored_as
from strategies.tasks.expression import Accumulator, Op, largest_load
from strategies.tasks.index import volume
from strategies.tasks.node import Node
from strategies.tasks.reference import Evaluation, Needed, evaluate, written_part
from strategies.tasks.task import Attention, Buffer, Task
from tuner.checking.draws import draw
from tuner.checking.masks import shape_mask
from tuner.checking.tipping import Intervals, can_tip
from tuner.checking.tolerances import TASK_TOLERANCES
from tuner.checking.uses import Uses, number_in
from tuner.errors import TrialError

POISON = 0xFF
"""A byte of memory that nothing has written. As a float of any type, it is a NaN."""
MAX_KEPT_BYTES = 4 << 30
SCORE_SPREAD = 1.5
"""Of attention's scores, so that the softmax neither averages all keys nor picks one."""
_SWALLOWS_SCORES_BELOW = -1e20


def pack_weight(weight: PackedWeight, arrays: Mapping[str, Array]) -> Array:
    return stored_as(evaluate(weight.nest, arrays), weight.buffer.dtype)


def _gain(epilogue: Node) -> float:
    """The constant factor that the accumulator is multiplied by."""
    if not isinstance(epilogue, Op):
        return 1
    gain = _gain(next((a for a in epilogue.args[::-1] if a.find(Accumulator)), Accumulator()))
    factor = abs(number_in(epilogue.args[-1]) or number_in(epilogue.args[0]) or 1)
    return gain * {"mul": factor, "div": 1 / factor}.get(epilogue.name, 1)


def drawn_inputs(task: Task) -> dict[str, Array]:
    random, uses = np.random.default_rng(0), Uses(task.body).of_buffers
    # Sums of about 1, as in a network, so that the epilogue sees its usual range.
    scales: dict[str, float] = {}
    if task.contractions:
        first = task.contractions[0]
        left, right = (largest_load(side).buffer for side in (first.left, first.right))
        scales[right] = first.sizes[3] ** -0.5
    if isinstance(task.body, Attention):
        (score,) = task.body.scores.values
        scales[right] *= SCORE_SPREAD / np.clip(_gain(score), 1e-2, 1e2)
        if left == right:
            scales[right] **= 0.5
    inputs = {
        b.name: draw(random, uses[b.name], b.dtype, b.size, scales.get(b.name, 1))
        for b in task.inputs
    }
    if isinstance(task.body, Attention):
        shape_mask(task, inputs, random)
    return inputs


def _hull(
    result: Evaluation, buffer: Buffer, reference: Array, tolerance: float
) -> tuple[Array, Array] | None:
    """The lowest and highest right results, if rounding leaves more than one."""
    hull = None
    (value,) = (store.value for store in result.stores if store.buffer == buffer.name)
    if can_tip(value):
        low, high = Intervals(result.grid, tolerance)[value]
        hull = result.stored(buffer, low), result.stored(buffer, high)
    for peak in result.softmax_peaks:
        # With every key masked, fp32 keeps too few bits of the scores to say what comes out.
        is_lost = (peak < MASKED_BELOW) & (peak > _SWALLOWS_SCORES_BELOW)
        if is_lost.any():
            low, high = hull or (reference, reference)
            is_lost, largest = result.stored(buffer, is_lost), np.finfo(np.float16).max
            hull = np.where(is_lost, -largest, low), np.where(is_lost, largest, high)
    return hull


@dataclass(frozen=True)
class _Output:
    written: Array | None
    """Marks the elements that the task writes, if those are not all."""
    expected: Expected
    """Of just those."""

    @staticmethod
    def of(task: Task, buffer: Buffer, result: Evaluation, written: Array | None) -> "_Output":
        tolerance = TASK_TOLERANCES[task.precision]
        reference = result.stored(buffer)
        hull = _hull(result, buffer, reference, tolerance)
        if written is not None:
            reference, hull = reference[written], hull and (hull[0][written], hull[1][written])
        return _Output(written, Expected(reference, tolerance, buffer.dtype, hull))

    def check(self, values: Array, on_average_too: bool) -> None:
        if self.written is not None:
            if (values[~self.written].view(np.uint8) != POISON).any():
                raise TrialError("out-of-bounds", "a kernel wrote outside its part of a buffer")
            values = values[self.written]
        wrong = self.expected.wrong_elements(values)
        if wrong.size:
            raise TrialError("wrong-result", self.expected.describe(values, wrong))
        if on_average_too and (drift := self.expected.drift(values)):
            raise TrialError("wrong-result", drift)


@dataclass(frozen=True)
class Problem:
    inputs: dict[str, Array]
    outputs: dict[str, _Output]
    rounds_operands: bool

    @staticmethod
    def of(task: Task) -> "Problem":
        return Problem.on(task, drawn_inputs(task))

    @staticmethod
    def on(task: Task, inputs: dict[str, Array], sampled: Needed = None) -> "Problem":
        """`sampled` marks what was written, if only some workgroups ran."""
        result, outputs = Evaluation.of(task.body, inputs, needed=sampled), {}
        for buffer in task.outputs:
            written = written_part(task, buffer)
            if sampled:
                written = sampled[buffer.name] & (True if written is None else written)
            outputs[buffer.name] = _Output.of(task, buffer, result, written)
        return Problem(inputs, outputs, rounds_operands=DTYPES[task.precision].bits < 32)

    def check(self, name: str, values: Array) -> None:
        """Raises TrialError if that output is wrong. It must have been full of POISON before the
        kernels ran."""
        self.outputs[name].check(values, on_average_too=self.rounds_operands)


class Problems:
    """Works the tasks' problems out ahead of need, and keeps as many as fit in memory."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._ahead: dict[Task, Future[Problem]] = {}
        self._latest: dict[Task, Problem] = {}
        threads, size = ThreadPoolExecutor(3), 0
        for task in tasks:
            size += sum(buffer.bytes for buffer in task.inputs) + 8 * volume(task.body.axes) * len(
                task.outputs
            )
            if size < MAX_KEPT_BYTES:
                self._ahead[task] = threads.submit(Problem.of, task)

    def __getitem__(self, task: Task) -> Problem:
        if task in self._ahead:
            ahead = self._ahead[task]
            if not ahead.cancel():
                return ahead.result()
            self._ahead[task] = Future()
            self._ahead[task].set_result(Problem.of(task))
            return self[task]
        if task not in self._latest:
            self._latest = {task: Problem.of(task)}
        return self._latest[task]
