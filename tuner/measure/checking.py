"""Random inputs for a task, and the element-wise test that every result must pass."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from strategies.interface import PackedWeight
from strategies.tasks.dtypes import DTYPES, Array, kind_of
from strategies.tasks.reference import evaluate
from strategies.tasks.task import Task
from tuner.errors import TrialError

TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
MAX_KEPT_BYTES = 4 << 30
_CHUNK = 1 << 18
_threads = ThreadPoolExecutor(4)


def tolerance_of(dtypes: Iterable[str]) -> float:
    """That of the coarsest type; integers must be exact."""
    return max((TOLERANCES.get(dtype, 0) for dtype in dtypes), default=0)


def random_array(random: np.random.Generator, dtype: str, size: int, scale: float = 1) -> Array:
    if kind_of(dtype) == "float32":
        return (random.standard_normal(size, np.float32) * np.float32(scale)).astype(DTYPES[dtype])
    return random.integers(0, 2 if dtype == "bool" else 100, size).astype(DTYPES[dtype])


class Expected:
    """|error| <= tolerance * (|reference| + rms(reference)), for every element."""

    def __init__(self, reference: Array, tolerance: float) -> None:
        self.low = self.high = reference
        if reference.dtype.kind not in "iub":
            centre = reference.astype(np.float64, copy=False)
            slack = np.where(np.isfinite(centre), np.abs(centre), 0)
            slack += np.sqrt(slack @ slack / slack.size)
            slack *= tolerance
            with np.errstate(over="ignore"):
                self.low, self.high = (centre - slack).astype("f"), (centre + slack).astype("f")

    def wrong_elements(self, result: Array) -> Array:
        def among(start: int) -> Array:
            low, high, values = (
                array[start : start + _CHUNK] for array in (self.low, self.high, result)
            )
            values = values.astype(low.dtype, copy=False)
            wrong = np.flatnonzero(~((values >= low) & (values <= high)))
            both_nan = (values[wrong] != values[wrong]) & (low[wrong] != low[wrong])
            return np.asarray(start + wrong[~both_nan])

        each = _threads.map if result.size > 2 * _CHUNK else map
        return np.concatenate(list(each(among, range(0, result.size, _CHUNK))))

    def describe(self, result: Array, wrong: Array) -> str:
        at = wrong[0]
        first = f"element {at} is {result[at]}, not {self.low[at] / 2 + self.high[at] / 2:.7g}"
        return f"{wrong.size} of {result.size} elements are wrong: {first}"

    def check(self, result: Array, only: Array | None = None) -> None:
        """Raises TrialError for a wrong element, among those marked in `only` if given."""
        wrong = self.wrong_elements(result)
        wrong = wrong if only is None else wrong[only[wrong]]
        if wrong.size:
            raise TrialError("wrong-result", self.describe(result, wrong))


def model_tolerance(dtypes: Iterable[str]) -> float:
    """Errors add up over the layers."""
    return 10 * tolerance_of(dtypes)


def model_mismatch(result: Array, reference: Array, tolerance: float) -> str | None:
    """How a model's output is wrong, if it is. One element in 2,000 may be, since rounding can
    tip a comparison or a floor either way."""
    if result.shape != reference.shape:
        return f"the shape is {result.shape}, not {reference.shape}"
    if not result.size:
        return None
    expected, flat = Expected(reference.ravel(), tolerance), result.ravel()
    wrong = expected.wrong_elements(flat)
    return expected.describe(flat, wrong) if wrong.size > flat.size // 2000 else None


def pack_weight(weight: PackedWeight, arrays: Mapping[str, Array]) -> Array:
    return evaluate(weight.nest, arrays).astype(DTYPES[weight.buffer.dtype], copy=False)


@dataclass(frozen=True)
class Problem:
    """A task's seeded inputs and their result."""

    inputs: dict[str, Array]
    expected: Expected

    @staticmethod
    def of(task: Task) -> "Problem":
        random = np.random.default_rng(0)
        # Sums of about 1, as in a network, so that the epilogue sees its usual range.
        scales = {first.right.buffer: first.sizes[3] ** -0.5 for first in task.contractions[:1]}
        inputs = {
            b.name: random_array(random, b.dtype, b.size, scales.get(b.name, 1))
            for b in task.inputs
        }
        reference, stored = evaluate(task.body, inputs), task.output.dtype
        if kind_of(stored) != "float32":
            reference = reference.astype(DTYPES[stored])
        elif stored == "float16":
            # What overflows the output's type is expected to.
            reference = np.where(
                np.abs(reference) < 65520, reference, np.copysign(np.inf, reference) + reference
            )
        return Problem(
            inputs, Expected(reference, tolerance_of(b.dtype for b in task.buffers.values()))
        )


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
