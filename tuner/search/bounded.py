"""The search of estimated runs, which needs no learning, since it knows how they are judged.

Each candidate has an estimate, from a guess of its registers, and a floor that its result cannot
go under. A *contender* is an untried candidate whose floor is under its task's best result. The
search tries the best estimate, and then the contenders until none is left. That mostly takes one
trial a task. Where registers limit the occupancy, hundreds of contenders may remain, and the task
is settled once several in a row have gained nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.search.interface import AskAndTell
from tuner.search.results import Results

PATIENCE = 8
"""Trials in a row that gain less than 1%, after which a task's other contenders are given up."""
ROUNDING = 1e-9
"""Latencies that differ by this share are equal."""
SCATTER = 0.01
"""Estimates within about this share of each other are tried in a random order."""


@dataclass(frozen=True)
class BoundedSpace:
    estimates_us: Array
    floors_us: Array
    weight: float = 1
    preferred: Array | None = None
    """Candidates to keep to, unless they all fail."""


class _Contest(Results):
    """One task's candidates."""

    def __init__(self, space: BoundedSpace) -> None:
        super().__init__(len(space.estimates_us), space.preferred)
        self.space = space

    def _may_beat(self, latency_us: float) -> Array:
        return self.space.floors_us < (1 - ROUNDING) * latency_us

    @property
    def contenders(self) -> Array:
        return np.asarray(self.open & self._may_beat(self.best_us))

    @property
    def promising(self) -> Array:
        """The contenders that will be left if the trials under way come out as estimated."""
        expected_us = self.space.estimates_us[list(self.pending)].min(initial=self.best_us)
        return np.asarray(self.open & self._may_beat(expected_us))

    @property
    def is_settled(self) -> bool:
        if self.worked and self.since_gain >= PATIENCE:
            return True
        is_awaited = self._may_beat(self.best_us)[list(self.pending)].any()
        return not (is_awaited or self.contenders.any())

    @property
    def needs_trial(self) -> bool:
        if not self.worked:
            # One at a time: with no best to compare it with, each would have to be checked.
            return not self.pending and bool(self.open.any())
        return self.since_gain + len(self.pending) < PATIENCE and bool(self.promising.any())

    @property
    def lowest_us(self) -> float:
        """What the best would at least be, if every candidate were tried."""
        return float(self.space.floors_us[self.contenders].min(initial=self.best_us))

    @property
    def urgency(self) -> tuple[bool, int, float]:
        """Larger goes first: having contenders, then the fewest trials, then the most time."""
        started = len(self.results) + len(self.pending)
        latency_us = self.best_us if self.worked else float(self.space.estimates_us.min())
        return bool(self.contenders.any()), -started, self.space.weight * latency_us

    def _best_ranked(self, random: np.random.Generator) -> int:
        estimates_us = self.space.estimates_us
        choices = self.promising, self.contenders, self.open
        numbers = np.flatnonzero(next(marked for marked in choices if marked.any()))
        # Candidates with equal estimates mostly have equal code, and so equal results.
        is_new = ~np.isin(estimates_us[numbers], estimates_us[self.asked])
        if is_new.any():
            numbers = numbers[is_new]
        scatter = SCATTER if self.asked.any() else ROUNDING
        ranks = estimates_us[numbers] * random.normal(1, scatter, len(numbers))
        return int(numbers[np.argmin(ranks)])

    def ask(self, random: np.random.Generator) -> int:
        hint = self.next_hint()
        chosen = self._best_ranked(random) if hint is None else hint
        self.start(chosen)
        return chosen


class BoundedSearch(AskAndTell):
    _tasks: list[_Contest]

    def __init__(self, spaces: Sequence[BoundedSpace], seed: int) -> None:
        self._tasks = [_Contest(space) for space in spaces]
        self._random = np.random.default_rng(seed)

    def converged(self) -> str | None:
        if not self._tasks:
            return "there is nothing to compute"
        if not all(task.is_settled for task in self._tasks):
            return None
        if not any(task.contenders.any() for task in self._tasks):
            return "no candidate left can beat the best"
        solved = [task for task in self._tasks if task.worked]
        best_us = sum(task.space.weight * task.best_us for task in solved)
        lowest_us = sum(task.space.weight * task.lowest_us for task in solved)
        return (
            f"no candidate left can gain more than {1 - lowest_us / best_us:.2%} in all,"
            f" and {PATIENCE} trials in a row gained less than 1% wherever one might"
        )

    def ask(self, only_unsolved: bool = False, local: bool = False) -> tuple[int, int] | None:
        """Once every task is settled it goes on with the next best, to spend a budget."""
        tasks = list(enumerate(self._tasks))
        if only_unsolved:
            wanting = [(n, task) for n, task in tasks if not task.worked and task.needs_trial]
        elif all(task.is_settled for task in self._tasks):
            wanting = [(n, task) for n, task in tasks if task.open.any()]
        else:
            wanting = [(n, task) for n, task in tasks if task.needs_trial]
        if not wanting:
            return None
        number, task = max(wanting, key=lambda pair: pair[1].urgency)
        return number, task.ask(self._random)
