"""The search of measured runs, which learns from the results where the estimate is wrong."""

from collections.abc import Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from strategies.tasks.dtypes import Array
from tuner.search.cost_model import CostModel, Examples
from tuner.search.interface import AskAndTell
from tuner.search.progress import MIN_RESULTS, Features, Progress, Space, as_matrix, examples_of

MIN_RESULTS_TO_LEARN = 16
RELEARN_GROWTH = 1.25
WORTHWHILE_GAIN = 0.01
LOOK_BACK = 0.4
"""The share of all trials, the latest, whose gain foretells that of as many again and more."""
MIN_TRIALS_TO_CONVERGE = 60


class Search(AskAndTell):
    _tasks: list[Progress]

    def __init__(self, spaces: Sequence[Space], seed: int) -> None:
        self._names = sorted({name for space in spaces for name in space.names})
        self._tasks = [Progress(space, self._names) for space in spaces]
        self._random = np.random.default_rng(seed)
        self._model: CostModel | None = None
        self._lessons: list[Examples] = []
        self._totals_us: list[float] = []
        """The whole model's latency after each trial."""
        self._learned = -1
        self._threads = ThreadpoolController()

    def teach(self, tried: Features, estimates_us: Array, latencies_us: Array) -> None:
        """Results of some other task, for the cost model alone; infinity for a failure."""
        features, numbers = as_matrix(tried, self._names), np.arange(len(latencies_us))
        self._lessons.append(examples_of(features, estimates_us, latencies_us, numbers))

    def tell(self, task: int, number: int, latency_us: float | None) -> None:
        super().tell(task, number, latency_us)
        self._totals_us.append(sum(each.space.weight * each.best_us for each in self._tasks))

    def converged(self) -> str | None:
        """Why more trials are unlikely to gain 1%, once that is so."""
        if any(
            task.worked < MIN_RESULTS and (task.pending or task.open.any()) for task in self._tasks
        ):
            return None
        if not (trials := len(self._totals_us)):
            return "there is nothing to compute"
        if trials < max(MIN_TRIALS_TO_CONVERGE, 3 * MIN_RESULTS * len(self._tasks)):
            return None
        recent = int(LOOK_BACK * trials)
        gain = 1 - self._totals_us[-1] / self._totals_us[-1 - recent]
        if gain >= WORTHWHILE_GAIN:
            return None
        return f"the last {recent} trials gained {gain:.1%}, so more are unlikely to gain 1%"

    def ask(self, only_unsolved: bool = False, local: bool = False) -> tuple[int, int] | None:
        by_urgency = sorted(enumerate(self._tasks), key=lambda pair: pair[1].urgency, reverse=True)
        for number, task in by_urgency:
            if not (only_unsolved and (task.worked or task.pending)) and task.open.any():
                # The matrices are small, and the other cores are compiling.
                with self._threads.limit(limits=1):
                    self._learn()
                    return number, task.ask(self._model, self._random, local)
        return None

    def _learn(self) -> None:
        told = len(self._totals_us)
        due = max(RELEARN_GROWTH * self._learned, self._learned + MIN_RESULTS_TO_LEARN + 1)
        if told < due and not (self._lessons and self._model is None):
            return
        examples = [task.examples() for task in self._tasks if task.worked] + self._lessons
        if examples:
            self._model, self._learned = (
                CostModel(examples, int(self._random.integers(2**30))),
                told,
            )
