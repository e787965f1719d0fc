"""The daemons' queue. Every change of state is one compare-and-set, so several may share it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from sqlalchemy import ColumnElement, Integer, Row, bindparam, func, select

from logs.json_columns import is_options, is_texts
from logs.records import Budget
from logs.schema import jobs
from logs.store import Log, budget_columns, budget_in, fields_of, insert_row, now


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNFINISHED = State.QUEUED, State.RUNNING
FINISHED = State.DONE, State.FAILED, State.CANCELLED


class QueueFullError(Exception):
    """Nothing was added."""


@dataclass(frozen=True)
class JobStatus:
    """What clients see of a job."""

    key: str
    """Chosen by the client, so that a repeated request makes no second job."""
    name: str
    options: dict[str, Any]
    budget: Budget
    state: State = State.QUEUED
    run: int | None = None
    """Once it has begun."""
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    submitted: str = field(default_factory=now)
    id: int = 0


@dataclass(frozen=True, kw_only=True)
class QueuedJob(JobStatus):
    home: str
    """Names the folder that has its files; only a daemon with that folder can run it."""
    model: str


def _job(row: Row[Any]) -> QueuedJob:
    parsed: dict[str, Any] = {
        "budget": budget_in(row),
        "state": State(row.state),
    }
    if not (is_options(row.options) and is_texts(row.notes)):
        error = f"the log is damaged: the options or notes of job {row.id} are not what was stored"
        parsed |= {"state": State.FAILED, "error": error, "options": {}, "notes": []}
    return QueuedJob(**fields_of(QueuedJob, row) | parsed)


class Queue:
    def __init__(self, log: Log) -> None:
        self._log = log

    def _where(self, *conditions: ColumnElement[bool], limit: int | None = None) -> list[QueuedJob]:
        latest = select(jobs).where(*conditions).order_by(jobs.c.id.desc()).limit(limit)
        return [_job(row) for row in self._log.rows(latest)]

    def get(self, number: int) -> QueuedJob | None:
        return next(iter(self._where(jobs.c.id == number)), None)

    def with_key(self, key: str) -> QueuedJob | None:
        return next(iter(self._where(jobs.c.key == key)), None)

    def latest(self, limit: int, before: int) -> list[QueuedJob]:
        return self._where(jobs.c.id < before, limit=limit)

    def of_runs(self, runs: Sequence[int]) -> dict[int | None, QueuedJob]:
        # Written into the statement: before 3.32, SQLite takes at most 999 parameters.
        numbers = bindparam("runs", list(runs), Integer, expanding=True, literal_execute=True)
        return {job.run: job for job in self._where(jobs.c.run.in_(numbers))}

    def unfinished(self, home: str) -> list[QueuedJob]:
        """The oldest first."""
        stored = self._where(jobs.c.home == home, jobs.c.state.in_(UNFINISHED))
        return [job for job in reversed(stored) if job.state in UNFINISHED]  # not the damaged

    def counts(self) -> dict[State, int]:
        counted = dict(self._log.rows(select(jobs.c.state, func.count()).group_by(jobs.c.state)))
        return {state: counted.get(state, 0) for state in State}

    def add(self, job: QueuedJob, capacity: int) -> QueuedJob:
        """Or, if its key is taken, returns that job."""
        values = asdict(job) | budget_columns(job.budget)
        del values["id"], values["budget"]
        waiting = select(func.count()).where(jobs.c.state.in_(UNFINISHED), jobs.c.home == job.home)
        with self._log.database.transaction(write=True) as connection:
            if earlier := connection.execute(select(jobs).where(jobs.c.key == job.key)).first():
                return _job(earlier)
            if job.state in UNFINISHED and (connection.scalar(waiting) or 0) >= capacity:
                raise QueueFullError
            number = insert_row(connection, jobs, values)
            return _job(connection.execute(select(jobs).where(jobs.c.id == number)).one())

    def update(self, number: int, only_if: Sequence[State] = tuple(State), **changes: Any) -> bool:
        """Whether the job was in one of those states, and so has changed."""
        change = jobs.update().where(jobs.c.id == number, jobs.c.state.in_(only_if))
        with self._log.database.transaction(write=True) as connection:
            return bool(connection.execute(change.values(changes)).rowcount)
