"""One model on one GPU: its graph, its candidates, and the set-up that they are judged in."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from hwparams.gpu import Gpu
from logs.records import Budget, Run, Setup, TaskEntry
from logs.related import related_winners
from logs.store import Log
from strategies.registry import STRATEGIES
from strategies.tasks.serial import to_json
from tuner.choices import Choices
from tuner.compiler import cache
from tuner.compiler.identity import compiler_identity
from tuner.errors import GfxtuneError, InputError
from tuner.exporting.schedules import Schedules
from tuner.job.judges import Estimator, Judge, Measurer
from tuner.job.loop import Loop
from tuner.job.recall import recalled_search
from tuner.job.stored import RunOptions
from tuner.job.workload import Workload
from tuner.measure.station import Posting
from tuner.search.candidates import Candidates
from tuner.search.estimate import roofline_us
from tuner.workers import Workers

ESTIMATES_AT_ONCE = 16
"""The same on every machine, so that a seed gives the same run."""


def require_strategy(choices: Choices) -> None:
    if choices.strategy not in (None, *STRATEGIES):
        raise InputError(f"unknown strategy {choices.strategy!r}: choose {', '.join(STRATEGIES)}")


def _evicted_bytes(weight_bytes: int, gpu: Gpu) -> int:
    """Enough to empty each level of cache that the model's weights do not stay in."""
    levels = [size for size in (gpu.l2_bytes, gpu.l3_bytes) if 0 < size < 2 * weight_bytes]
    return 2 * max(levels, default=0)


@dataclass
class Job:
    workload: Workload
    gpu: Gpu
    postings: list[Posting]
    """With none, it estimates."""
    compilers: Workers
    rebuild_digest: str | None = None
    """Of the schedules that it rebuilds, if it is a rebuild."""
    schedules: Schedules | None = None
    """Their winners are tried before any other candidate."""
    predecessor: Run | None = None
    """A run that it takes over from, whose winners are tried next."""

    @cached_property
    def spaces(self) -> list[Candidates]:
        spaces = [Candidates(task, self.gpu) for task in self.workload.tasks]
        for candidates in spaces:
            if not len(candidates):
                counts = ", ".join(f"{rule} ({n})" for rule, n in candidates.rejected.most_common())
                raise GfxtuneError(
                    f"every candidate for {candidates.task.name} was rejected: {counts}"
                )
        return spaces

    @property
    def setup(self) -> Setup:
        evicted_bytes = _evicted_bytes(self.workload.weight_bytes, self.gpu)
        return Setup(
            arch=self.gpu.arch.name,
            gpu=self.gpu.identity_json(),
            measured=bool(self.postings),
            evicted_bytes=evicted_bytes if self.postings else 0,
            gfx_override=self.postings[0].device.gfx_override if self.postings else "",
            compiler=compiler_identity(),
            preferred_strategy=self.rebuild_digest or self.workload.choices.strategy or "",
        )

    def planned_run(self, budget: Budget) -> Run:
        workload = self.workload
        entries = [
            TaskEntry(
                key=space.task.key,
                name=space.task.name,
                weight=workload.tasks[space.task],
                flops=space.task.flops,
                roofline_us=roofline_us(space.task, self.gpu),
                rejected=dict(space.rejected),
                definition=to_json(space.task),
            )
            for space in self.spaces
        ]
        options = RunOptions(workload.choices, workload.findings, self.rebuild_digest).to_json()
        return Run(
            workload.name,
            workload.fingerprint,
            options,
            self.setup,
            entries,
            budget,
            outline=workload.outline,
        )

    @cached_property
    def _judge(self) -> Judge:
        if not self.postings:
            return Estimator(self.gpu, self.compilers)
        tasks = self.workload.tasks
        return Measurer(self.postings, self.gpu, self.setup.evicted_bytes, self.compilers, tasks)

    def _loop(self, log: Log, run: Run, started: float) -> Loop:
        """Over the tasks that `run` lists."""
        cache.trim()
        judge = self._judge  # First, so that a cluster's stations get ready meanwhile.
        keys = {entry.key for entry in run.tasks}
        spaces = [space for space in self.spaces if space.task.key in keys]
        hints = list(self.schedules.winners.values()) if self.schedules else []
        hints += related_winners(log, run, first=self.predecessor)
        choices = self.workload.choices
        if self.rebuild_digest:
            choices = replace(choices, strategy=None)  # which would rule out the file's others
        search = recalled_search(log, run, spaces, choices, hints)
        return Loop(log, run, spaces, search, judge, started)

    @property
    def _width(self) -> int:
        return self.compilers.size + 4 * len(self.postings) if self.postings else ESTIMATES_AT_ONCE

    def spend(self, log: Log, run: Run, started: float, tick: Callable[[], None]) -> Run:
        """Goes on until the run's budget is spent."""
        budget = run.budget
        trials, seconds = log.spent(run)
        left = Budget(
            None if budget.trials is None else budget.trials - trials,
            None if budget.seconds is None else budget.seconds - seconds,
        )
        if left.trials is not None and left.trials <= 0:
            return log.update_run(replace(run, stopped="the log already holds the budget's trials"))
        loop = self._loop(log, run, started)
        return log.update_run(replace(run, stopped=loop.spend(left, self._width, tick)))

    def complete(
        self, log: Log, run: Run, to_tune: list[TaskEntry], tick: Callable[[], None]
    ) -> None:
        """Whatever the budget, gives every task a winner. Those `to_tune` are searched until they
        converge, and each of the others gets its first working candidate."""
        whole = self._loop(log, run, time.monotonic())
        whole.spend(Budget(), self._width, tick, only_unsolved=True)
        if to_tune:
            part = self._loop(log, replace(run, tasks=to_tune), time.monotonic())
            part.spend(Budget(), self._width, tick)
