"""The daemons' queue. Every change of state is one compare-and-set, so several may share it."""

import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from sqlalchemy import ColumnElement, Row, func, select

from logs.json_columns import is_options, is_texts
from logs.records import Budget, Run
from logs.schema import jobs, runs
from logs.store import Log, budget_columns, budget_in, fields_of, insert_row, is_among, now


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNFINISHED = State.QUEUED, State.RUNNING
FINISHED = State.DONE, State.FAILED, State.CANCELLED
_DELETED = "deleted"
"""The state in a deleted job's row. That stays, or SQLite would give its number to the next job."""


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
        found = select(jobs).where(jobs.c.state != _DELETED, *conditions)
        return [_job(row) for row in self._log.rows(found.order_by(jobs.c.id.desc()).limit(limit))]

    def get(self, number: int) -> QueuedJob | None:
        return next(iter(self._where(jobs.c.id == number)), None)

    def with_key(self, key: str) -> QueuedJob | None:
        return next(iter(self._where(jobs.c.key == key)), None)

    def latest(self, limit: int, before: int) -> list[QueuedJob]:
        return self._where(jobs.c.id < before, limit=limit)

    def in_states(self, states: Sequence[State], limit: int | None = None) -> list[QueuedJob]:
        return self._where(jobs.c.state.in_(states), limit=limit)

    def of_runs(self, numbers: Sequence[int]) -> dict[int | None, QueuedJob]:
        return {job.run: job for job in self._where(is_among(jobs.c.run, numbers))}

    def runs_without_job(self, limit: int) -> list[Run]:
        """The latest that no job has made, not even a deleted one, without their tasks."""
        of_jobs = select(jobs.c.run).where(jobs.c.run.is_not(None))
        return self._log.runs(limit, runs.c.id.not_in(of_jobs), with_tasks=False)

    def needs_model(self, model: str) -> bool:
        return bool(self._where(jobs.c.model == model, limit=1))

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

    def delete(self, number: int, only_if: Sequence[State]) -> bool:
        """As `update`. The job's key is free again, and its run stays."""
        forgotten: dict[str, Any] = {"name": "", "options": {}, "notes": [], "error": None}
        return self.update(number, only_if, state=_DELETED, key=uuid.uuid4().hex, **forgotten)
