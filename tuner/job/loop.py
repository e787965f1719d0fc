"""The tuning loop: ask, judge, log, tell, with several trials under way at once."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from logs.records import Budget, Run, Trial
from logs.store import Log
from tuner.errors import GfxtuneError, TrialError
from tuner.job.judges import Judge
from tuner.job.recall import RECALLED_TRIALS
from tuner.search.candidates import Candidate, Candidates
from tuner.search.interface import AskAndTell, is_final_stretch

TICK_S = 0.1
LOCAL_TRIALS_A_TASK = 4
"""Round the winners, once the search has converged."""


@dataclass
class _Allowance:
    """Decides when to stop asking: at the budget or, with none, once the search has converged."""

    budget: Budget
    started: float
    converged: Callable[[], str | None]
    local_trials: int
    asked: int = 0
    asked_since_converged: int = 0

    def __post_init__(self) -> None:
        if self.converged():
            self.asked_since_converged = self.local_trials

    @property
    def seconds_left(self) -> float:
        limit = math.inf if self.budget.seconds is None else self.budget.seconds
        return self.started + limit - time.monotonic()

    @property
    def reason_to_stop(self) -> str | None:
        if self.budget == Budget():
            return self.converged() if self.asked_since_converged >= self.local_trials else None
        if self.budget.trials is not None and self.asked >= self.budget.trials:
            return "the trials of the budget are spent"
        return "the time is up" if self.seconds_left <= 0 else None

    @property
    def is_ending(self) -> bool:
        if self.budget == Budget():
            return bool(self.converged())
        spent = (
            (self.asked, self.budget.trials),
            (time.monotonic() - self.started, self.budget.seconds),
        )
        return any(is_final_stretch(used / limit) for used, limit in spent if limit)

    def count_trial(self) -> None:
        self.asked += 1
        self.asked_since_converged = self.asked_since_converged + 1 if self.converged() else 0


@dataclass(frozen=True)
class _Asked:
    """A candidate that the search has asked for."""

    task: int
    number: int
    """Among that task's candidates."""
    candidate: Candidate


class Loop:
    def __init__(
        self,
        log: Log,
        run: Run,
        spaces: Sequence[Candidates],
        search: AskAndTell,
        judge: Judge,
        started: float,
    ) -> None:
        """`started` is when the time that this loop answers for began, by `time.monotonic`."""
        self.log = log
        self.run = run
        self.spaces = spaces
        self.search = search
        self.judge = judge
        winners = log.winners(run)
        self._best_us = [getattr(winners.get(e.key), "latency_us", math.inf) for e in run.tasks]
        self._started = self._last_logged = started
        self._writing = threading.Lock()
        self._is_over = False
        self._under_way: dict[Future[Trial], _Asked] = {}

    def _untried(self, asked: _Asked) -> Trial:
        key = self.run.tasks[asked.task].key
        return Trial(key, asked.candidate.strategy, asked.candidate.knobs)

    def _tell(self, asked: _Asked, trial: Trial) -> None:
        self.search.tell(asked.task, asked.number, trial.latency_us)
        if trial.kept:
            self._best_us[asked.task] = min(self._best_us[asked.task], trial.latency_us or math.inf)

    def _ask(self, only_unsolved: bool, local: bool) -> _Asked | None:
        """The log may know more than the search: its oldest trials, and another tuner's."""
        while picked := self.search.ask(only_unsolved, local):
            task, number = picked
            asked = _Asked(task, number, self.spaces[task][number])
            if (known := self.log.result_of(self.run, self._untried(asked))) is None:
                return asked
            self._tell(asked, known)
        return None

    def _trial(self, asked: _Asked, best_us: float, after: list[Future[Trial]]) -> Trial:
        """Runs in its own thread and logs there, so that no result waits for the search."""
        trial = self._untried(asked)
        binary = None
        try:
            verdict = self.judge(self.spaces[asked.task].task, asked.candidate, best_us)
        except TrialError as error:
            trial = replace(trial, cause=error.cause, message=error.message)
        else:
            if verdict.checked and verdict.latency_us < best_us:
                binary = verdict.compiled.to_bytes()
            trial = replace(
                trial,
                latency_us=verdict.latency_us,
                binary_sha256=verdict.compiled.sha256,
                registers=max(kernel.resources.registers for kernel in verdict.compiled.kernels),
                kept=binary is not None,
            )
        wait(after)
        with self._writing:
            if not self._is_over:
                now = time.monotonic()
                self.log.add_trial(self.run, replace(trial, wall_s=now - self._last_logged), binary)
                self._last_logged = now
        return trial

    def _collect(self) -> None:
        """Estimates are taken one by one in the order asked, which makes such a run repeatable."""
        watched = list(self._under_way)
        if not self.run.setup.measured:
            watched = watched[:1]
        for future in wait(watched, TICK_S, FIRST_COMPLETED).done:
            self._tell(self._under_way.pop(future), future.result())
        for task in self.search.hopeless():
            entry = self.run.tasks[task]
            failures = [
                t for t in self.log.trials(self.run, RECALLED_TRIALS) if t.task == entry.key
            ]
            counts = Counter(trial.cause for trial in failures).most_common()
            causes = ", ".join(f"{cause} ({count})" for cause, count in counts)
            raise GfxtuneError(
                f"every candidate for {entry.name} failed: {causes};"
                f" the last: {failures[-1].message}"
            )

    def spend(
        self, budget: Budget, width: int, tick: Callable[[], None], only_unsolved: bool = False
    ) -> str:
        """Runs trials, `width` at a time, and says why it stopped."""
        measured = self.run.setup.measured
        under_way = self._under_way
        allowance = _Allowance(
            budget,
            self._started,
            lambda: None if only_unsolved else self.search.converged(),
            LOCAL_TRIALS_A_TASK * len(self.spaces) if measured else 0,
        )
        threads = ThreadPoolExecutor(width)
        try:
            while allowance.seconds_left > 0:
                while len(under_way) < width and not allowance.reason_to_stop:
                    if (asked := self._ask(only_unsolved, allowance.is_ending)) is None:
                        break
                    after = [] if measured else list(under_way)[-1:]
                    future = threads.submit(self._trial, asked, self._best_us[asked.task], after)
                    under_way[future] = asked
                    allowance.count_trial()
                if not under_way:
                    break
                self._collect()
                tick()
        finally:
            # Closing the workers, which comes next, ends the trials that are still under way.
            with self._writing:
                self._is_over = True
            threads.shutdown(wait=False)
        return allowance.reason_to_stop or "every candidate has been tried"
