"""Where a run stands, from the log alone."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

from hwparams.architectures import ARCHITECTURES
from logs.database import Access, LogDiskError, LogError, NotALogError
from logs.records import Budget, Run
from logs.store import Location, Log, open_log
from tuner.errors import GfxtuneError, InputError, StorageError
from tuner.termination import unwinding_on_termination

_LEAST_ROWS = 8
_MOST_ROWS = 20
_TAIL_SHARE = 0.05


@dataclass(frozen=True)
class TaskReport:
    name: str
    weight: int
    """How often the model runs it."""
    flops: int
    """Of the direct algorithm, whatever the strategy."""
    trials: int
    latency_us: float | None
    roofline_us: float
    strategy: str | None
    knobs: dict[str, int | str] | None
    share: float | None = None
    """Of the model's time, with all its uses. Tasks without a result count for nothing."""
    roofline_ratio: float | None = None
    """How many times its roofline it takes."""
    nodes: list[str] = field(default_factory=list)
    """Those of the model whose work it does."""
    in_tail: bool = False
    """Whether it is among the many small ones, which a table folds into one line."""


@dataclass(frozen=True)
class Report:
    run: int
    """Its number in the log."""
    model: str
    gpu: str
    arch: str
    measured: bool
    """Otherwise every latency is an estimate."""
    trials: int
    """All that the log has for these tasks on this GPU."""
    latency_us: float | None
    """The weighted sum over the tasks, once each has a result."""
    tasks: list[TaskReport]
    """In the model's order."""
    rejected: dict[str, int]
    """Candidates turned away before compiling, by rule."""
    failed: dict[str, int]
    """Trials that failed, by rule or cause."""
    budget: Budget
    spent: Budget
    stopped: str | None
    progress: float | None = None
    """The part of its budget that is spent. Unknown for a run that goes on until it converges."""


@contextmanager
def using_log(
    location: Location, create: bool = False, durable: bool = False, access: Access = Access.WRITE
) -> Iterator[Log]:
    """Opens a log, closes it even on SIGTERM, and turns its errors into ours."""
    try:
        with unwinding_on_termination(), open_log(location, create, durable, access) as log:
            yield log
    except NotALogError as error:
        raise InputError(str(error)) from error
    except LogDiskError as error:
        raise StorageError(str(error)) from error
    except LogError as error:
        raise GfxtuneError(str(error)) from error


def reading_log(location: Location) -> AbstractContextManager[Log]:
    """`using_log` for a log that stays as it is, and may be read-only."""
    return using_log(location, access=Access.READ)


def slowest_first(tasks: list[TaskReport]) -> list[TaskReport]:
    return sorted(tasks, key=lambda task: -(task.share or 0))


def _with_tail_marked(tasks: list[TaskReport]) -> list[TaskReport]:
    """The tail begins where all that follows is a small share, or where the table gets long."""
    ranked = slowest_first(tasks)
    rows = _LEAST_ROWS
    while rows < _MOST_ROWS and sum(task.share or 0 for task in ranked[rows:]) > _TAIL_SHARE:
        rows += 1
    tail = {task.name for task in ranked[rows:]}
    if len(tail) == 1:  # Folding it would save no line.
        return tasks
    return [replace(task, in_tail=task.name in tail) for task in tasks]


def _progress(budget: Budget, spent: Budget) -> float | None:
    pairs = (spent.trials, budget.trials), (spent.seconds, budget.seconds)
    return max((min((used or 0) / limit, 1) for used, limit in pairs if limit), default=None)


def report_of(log: Log, run: Run) -> Report:
    winners = log.winners(run)
    outcomes = log.outcomes(run)
    solved = [(entry, winners[entry.key]) for entry in run.tasks if entry.key in winners]
    total_us = sum(entry.weight * (winner.latency_us or 0) for entry, winner in solved)
    # The rooflines of older runs leave the launch out.
    arch = ARCHITECTURES.get(run.setup.arch)
    launch_us = arch.launch_us if arch else 0
    tasks = []
    for entry in run.tasks:
        winner = winners.get(entry.key)
        latency_us = winner.latency_us if winner else None
        floor_us = max(entry.roofline_us, launch_us)
        tasks.append(
            TaskReport(
                name=entry.name,
                weight=entry.weight,
                flops=entry.flops,
                trials=outcomes[entry.key].total(),
                latency_us=latency_us,
                roofline_us=entry.roofline_us,
                strategy=winner.strategy if winner else None,
                knobs=winner.knobs if winner else None,
                share=latency_us and entry.weight * latency_us / total_us,
                roofline_ratio=latency_us / floor_us if latency_us and floor_us else None,
                nodes=run.outline.nodes.get(entry.key, []),
            )
        )
    causes = sum(outcomes.values(), Counter[str | None]())
    spent = Budget(*log.spent(run))
    return Report(
        run=run.id,
        model=run.model,
        gpu=run.setup.gpu["name"],
        arch=run.setup.arch,
        measured=run.setup.measured,
        trials=causes.total(),
        latency_us=total_us if len(solved) == len(tasks) else None,
        tasks=_with_tail_marked(tasks),
        rejected=dict(sum((Counter(entry.rejected) for entry in run.tasks), Counter[str]())),
        failed={cause: count for cause, count in causes.most_common() if cause},
        budget=run.budget,
        spent=spent,
        stopped=run.stopped,
        progress=_progress(run.budget, spent),
    )
