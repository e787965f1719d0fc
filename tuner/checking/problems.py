"""A task's test: seeded inputs that a model could give it, and the result that they must give."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from gfxtune_runtime.comparison import MASKED_BELOW, Expected
from hwparams.dtypes import DTYPES
from strategies.interface import PackedWeight
from strategies.tasks.dtypes import Array, stored_as
from strategies.tasks.expression import Accumulator, Load, Op
from strategies.tasks.node import Node
from strategies.tasks.reference import Evaluation, evaluate
from strategies.tasks.task import Attention, Task
from tuner.checking.draws import draw
from tuner.checking.tipping import Intervals, can_tip
from tuner.checking.tolerances import TASK_TOLERANCES
from tuner.checking.uses import Uses, number_in
from tuner.errors import TrialError

MAX_KEPT_BYTES = 4 << 30
SCORE_SPREAD = 1.5
"""Of attention's scores, so that the softmax neither averages all keys nor picks one."""
_MASKED_SHARE = 0.25
_MASKS = {"float32": -1e30, "bfloat16": -1e30, "float16": -6e4}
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


def _added_loads(value: Node) -> Iterator[Load]:
    if isinstance(value, Load) and value.kind == "float32":
        yield value
    elif isinstance(value, Op) and value.name == "add":
        for term in value.args:
            yield from _added_loads(term)


def _inputs(task: Task) -> dict[str, Array]:
    random, uses = np.random.default_rng(0), Uses(task.body).of_buffers
    # Sums of about 1, as in a network, so that the epilogue sees its usual range.
    scales = {first.right.buffer: first.sizes[3] ** -0.5 for first in task.contractions[:1]}
    masks: list[Load] = []
    if isinstance(task.body, Attention):
        scores = task.body.scores
        scales[scores.right.buffer] *= SCORE_SPREAD / np.clip(_gain(scores.epilogue), 1e-2, 1e2)
        operands = {load.buffer for c in task.contractions for load in (c.left, c.right)}
        operands |= {load.buffer for load in task.body.mix.epilogue.find(Load)}
        masks = [load for load in _added_loads(scores.epilogue) if load.buffer not in operands]
        if scores.left.buffer == scores.right.buffer:
            scales[scores.right.buffer] **= 0.5
    inputs = {
        b.name: draw(random, uses[b.name], b.dtype, b.size, scales.get(b.name, 1))
        for b in task.inputs
    }
    for load in masks[-1:]:
        mask = inputs[load.buffer]
        mask[1:][random.random(mask.size - 1) < _MASKED_SHARE] = _MASKS[load.dtype]
    return inputs


def _hull(result: Evaluation, reference: Array, tolerance: float) -> tuple[Array, Array] | None:
    """The lowest and highest right results, if rounding leaves more than one."""
    hull = None
    if can_tip(result.value):
        low, high = Intervals(result.grid, tolerance)[result.value]
        hull = result.flat(low), result.flat(high)
    for peak in result.softmax_peaks:
        # With every key masked, fp32 keeps too few bits of the scores to say what comes out.
        is_lost = (peak < MASKED_BELOW) & (peak > _SWALLOWS_SCORES_BELOW)
        if is_lost.any():
            low, high = hull or (reference, reference)
            is_lost, largest = result.flat(is_lost), np.finfo(np.float16).max
            hull = np.where(is_lost, -largest, low), np.where(is_lost, largest, high)
    return hull


@dataclass(frozen=True)
class Problem:
    inputs: dict[str, Array]
    expected: Expected
    rounds_operands: bool

    @staticmethod
    def of(task: Task) -> "Problem":
        inputs, tolerance = _inputs(task), TASK_TOLERANCES[task.precision]
        result = Evaluation.of(task.body, inputs)
        reference = result.flat()
        expected = Expected(
            reference, tolerance, task.output.dtype, _hull(result, reference, tolerance)
        )
        return Problem(inputs, expected, rounds_operands=DTYPES[task.precision].bits < 32)

    def check(self, result: Array, only: Array | None = None) -> None:
        """Raises TrialError for a wrong result. `only` marks the elements that count."""
        wrong = self.expected.wrong_elements(result)
        wrong = wrong if only is None else wrong[only[wrong]]
        if wrong.size:
            raise TrialError("wrong-result", self.expected.describe(result, wrong))
        if self.rounds_operands and (drift := self.expected.drift(result, only)):
            raise TrialError("wrong-result", drift)


class Problems:
    """Works the tasks' problems out ahead of need, and keeps as many as fit in memory."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._ahead: dict[Task, Future[Problem]] = {}
        self._latest: dict[Task, Problem] = {}
        threads, size = ThreadPoolExecutor(3), 0
        for task in tasks:
            size += sum(buffer.bytes for buffer in task.inputs) + 8 * task.output.size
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
