"""One model on one GPU: its graph, its candidates, and the set-up that they are judged in."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property

from hwparams.gpu import Gpu
from logs.records import Budget, Run, Setup, TaskEntry, Trial
from logs.store import Log
from strategies.registry import STRATEGIES
from strategies.tasks.serial import to_json
from tuner.compiler import cache
from tuner.compiler.identity import compiler_identity
from tuner.errors import GfxtuneError, InputError
from tuner.job.judges import Estimator, Judge, Measurer
from tuner.job.loop import Loop
from tuner.job.model import Model
from tuner.job.options import Options
from tuner.job.recall import recalled_search
from tuner.measure.station import Posting
from tuner.search.candidates import Candidates
from tuner.search.estimate import roofline_us
from tuner.workers import Workers

ESTIMATES_AT_ONCE = 16
"""The same on every machine, so that a seed gives the same run."""


def require_strategy(options: Options) -> None:
    if options.strategy not in (None, *STRATEGIES):
        raise InputError(f"unknown strategy {options.strategy!r}: choose {', '.join(STRATEGIES)}")


def _evicted_bytes(model: Model, gpu: Gpu) -> int:
    """Enough to empty each level of cache that the model's weights do not stay in."""
    weight_bytes = max(graph.weight_bytes for graph in model.graphs)
    levels = [size for size in (gpu.l2_bytes, gpu.l3_bytes) if 0 < size < 2 * weight_bytes]
    return 2 * max(levels, default=0)


class Job:
    def __init__(
        self, model: Model, options: Options, gpu: Gpu, postings: list[Posting], compilers: Workers
    ) -> None:
        """With no `postings`, it estimates."""
        self.model, self.options, self.gpu = model.without_weights(), options, gpu
        self.postings, self.compilers = postings, compilers
        self.hints: list[Trial] = []
        """Schedules to try before any other."""

    @cached_property
    def spaces(self) -> list[Candidates]:
        spaces = [Candidates(task, self.gpu) for task in self.model.tasks]
        for candidates in spaces:
            if not len(candidates):
                counts = ", ".join(f"{rule} ({n})" for rule, n in candidates.rejected.most_common())
                raise GfxtuneError(
                    f"every candidate for {candidates.task.name} was rejected: {counts}"
                )
        return spaces

    @property
    def setup(self) -> Setup:
        return Setup(
            arch=self.gpu.arch.name,
            gpu=self.gpu.identity_json(),
            measured=bool(self.postings),
            evicted_bytes=_evicted_bytes(self.model, self.gpu) if self.postings else 0,
            gfx_override=self.postings[0][1].gfx_override if self.postings else "",
            compiler=compiler_identity(),
            # A rebuild has a set-up of its own, so that nothing else in the log can win.
            preferred_strategy=self.options.schedules or self.options.strategy or "",
        )

    def planned_run(self, budget: Budget) -> Run:
        entries = [
            TaskEntry(
                task.key,
                task.name,
                weight,
                task.flops,
                roofline_us(task, self.gpu),
                dict(c.rejected),
                to_json(task),
            )
            for (task, weight), c in zip(self.model.tasks.items(), self.spaces, strict=True)
        ]
        options = asdict(self.options)
        return Run(self.model.source, self.model.sha256, options, self.setup, entries, budget)

    def _judge(self) -> Judge:
        if not self.postings:
            return Estimator(self.gpu, self.compilers)
        tasks = self.model.tasks
        return Measurer(self.postings, self.gpu, self.setup.evicted_bytes, self.compilers, tasks)

    def _loop(self, log: Log, run: Run, started: float) -> Loop:
        cache.trim()
        judge = self._judge()
        return Loop(
            log,
            run,
            self.spaces,
            recalled_search(log, run, self.spaces, self.hints),
            judge,
            started,
        )

    @property
    def _width(self) -> int:
        return self.compilers.size + 4 * len(self.postings) if self.postings else ESTIMATES_AT_ONCE

    def spend(self, log: Log, run: Run, started: float, tick: Callable[[], None]) -> Run:
        """Goes on until the run's budget is spent."""
        (trials, seconds), budget = log.spent(run), run.budget
        left = Budget(
            None if budget.trials is None else budget.trials - trials,
            None if budget.seconds is None else budget.seconds - seconds,
        )
        if left.trials is not None and left.trials <= 0:
            return log.update_run(replace(run, stopped="the log already holds the budget's trials"))
        loop = self._loop(log, run, started)
        return log.update_run(replace(run, stopped=loop.spend(left, self._width, tick)))

    def solve_every_task(self, log: Log, run: Run) -> None:
        """Gives each task that has no winner yet its first working candidate."""
        loop = self._loop(log, run, time.monotonic())
        loop.spend(Budget(), self._width, lambda: None, only_unsolved=True)
