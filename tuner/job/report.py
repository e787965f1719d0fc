"""Where a run stands, from the log alone."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from logs.database import Access, LogDiskError, LogError, NotALogError
from logs.records import Budget, Run
from logs.store import Location, Log, open_log
from tuner.errors import GfxtuneError, InputError, StorageError
from tuner.termination import unwinding_on_termination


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
    rejected: dict[str, int]
    """Candidates turned away before compiling, by rule."""
    failed: dict[str, int]
    """Trials that failed, by rule or cause."""
    budget: Budget
    spent: Budget
    stopped: str | None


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


def report_of(log: Log, run: Run) -> Report:
    winners = log.winners(run)
    outcomes = log.outcomes(run)
    tasks = []
    for entry in run.tasks:
        winner = winners.get(entry.key)
        tasks.append(
            TaskReport(
                name=entry.name,
                weight=entry.weight,
                flops=entry.flops,
                trials=outcomes[entry.key].total(),
                latency_us=winner.latency_us if winner else None,
                roofline_us=entry.roofline_us,
                strategy=winner.strategy if winner else None,
                knobs=winner.knobs if winner else None,
            )
        )
    latencies = [task.weight * task.latency_us for task in tasks if task.latency_us is not None]
    causes = sum(outcomes.values(), Counter[str | None]())
    return Report(
        run=run.id,
        model=run.model,
        gpu=run.setup.gpu["name"],
        arch=run.setup.arch,
        measured=run.setup.measured,
        trials=causes.total(),
        latency_us=sum(latencies) if len(latencies) == len(tasks) else None,
        tasks=tasks,
        rejected=dict(sum((Counter(entry.rejected) for entry in run.tasks), Counter[str]())),
        failed={cause: count for cause, count in causes.most_common() if cause},
        budget=run.budget,
        spent=Budget(*log.spent(run)),
        stopped=run.stopped,
    )
