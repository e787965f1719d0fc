"""Ask and tell, over the numbered candidates of several tasks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from tuner.search.results import Results

FINAL_STRETCH = 0.1


def is_final_stretch(budget_used: float) -> bool:
    """Whether to search only round the winners, from now to the end of the budget."""
    return budget_used >= 1 - FINAL_STRETCH


class AskAndTell(ABC):
    """There are two: `Search` for measured latencies, and `BoundedSearch` for estimated ones."""

    _tasks: Sequence[Results]

    @abstractmethod
    def ask(self, only_unsolved: bool = False, local: bool = False) -> tuple[int, int] | None:
        """(task, candidate), never the same twice; None if there is nothing to try just now.
        `local` says that the run is about to end, which leaves no time to explore."""

    @abstractmethod
    def converged(self) -> str | None:
        """Why more trials are not worth their time, once that is so."""

    def hint(self, task: int, number: int) -> None:
        """A candidate to try before any other of its task."""
        self._tasks[task].hints.append(number)

    def tell(self, task: int, number: int, latency_us: float | None) -> None:
        """None is a failure. The candidate need not have been asked for."""
        self._tasks[task].tell(number, math.inf if latency_us is None else latency_us)

    def best_us(self, task: int) -> float:
        return self._tasks[task].best_us

    def hopeless(self) -> list[int]:
        """Tasks of which so many candidates failed, and none worked, that none will."""
        return [number for number, task in enumerate(self._tasks) if task.hopeless]
