"""Reads and writes runs and trials. Each write is one transaction; any thread may call."""

import json
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, fields, replace
from datetime import UTC, datetime
from os import PathLike
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Integer,
    Row,
    Select,
    Table,
    bindparam,
    func,
    select,
)

from logs.database import Access, Database, NotALogError
from logs.instruction_numbers import with_instruction_named
from logs.records import Budget, Outline, Run, Setup, TaskEntry, Trial, candidate_hash
from logs.schema import binaries, run_tasks, runs, setups, tallies, tasks, trials
from logs.tallies import count_trial

Location = str | PathLike[str]


def insert_row(connection: Connection, table: Table, values: dict[str, Any]) -> int:
    """Its id. RETURNING would need SQLite 3.35."""
    key = connection.execute(table.insert().values(values)).inserted_primary_key
    assert key is not None
    return int(key.id)


def id_of(connection: Connection, table: Table, key: str, **values: Any) -> int:
    found = connection.scalar(select(table.c.id).where(table.c.key == key))
    if found is None:
        found = insert_row(connection, table, {"key": key, **values})
    return int(found)


def fields_of(record: type, row: Row[Any]) -> dict[str, Any]:
    values = row._asdict()
    return {field.name: values[field.name] for field in fields(record) if field.name in values}


def budget_columns(budget: Budget) -> dict[str, Any]:
    """Of a run, or of a job."""
    return {"budget_trials": budget.trials, "budget_s": budget.seconds}


def budget_in(row: Row[Any]) -> Budget:
    return Budget(row.budget_trials, row.budget_s)


def trial_of(row: Row[Any]) -> Trial:
    values = fields_of(Trial, row)
    values["knobs"] = with_instruction_named(json.loads(row.knobs))
    return Trial(**values)


def _knobs_json(trial: Trial) -> str:
    return json.dumps(trial.knobs, sort_keys=True, separators=(",", ":"))


def _task_id(key: str) -> ColumnElement[int]:
    return select(tasks.c.id).where(tasks.c.key == key).scalar_subquery()


def task_ids(run: Run) -> Select[Any]:
    return select(run_tasks.c.task_id).where(run_tasks.c.run_id == run.id)


def setup_id(run: Run) -> ColumnElement[int]:
    own = runs.alias()
    return select(own.c.setup_id).where(own.c.id == run.id).scalar_subquery()


def comparable(run: Run) -> ColumnElement[bool]:
    """The trials that count for a run, whichever run made them."""
    return (trials.c.setup_id == setup_id(run)) & trials.c.task_id.in_(task_ids(run))


def is_among(column: ColumnElement[Any], numbers: Sequence[int]) -> ColumnElement[bool]:
    # Written into the statement: before 3.32, SQLite takes at most 999 parameters.
    return column.in_(bindparam(None, list(numbers), Integer, expanding=True, literal_execute=True))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def trials_where(*conditions: ColumnElement[bool]) -> Select[Any]:
    return select(trials, tasks.c.key.label("task")).join(tasks).where(*conditions)


class Log:
    def __init__(self, database: Database) -> None:
        self.database = database

    def rows(self, query: Executable) -> list[Any]:
        with self.database.transaction() as connection:
            return list(connection.execute(query))

    def start_run(self, run: Run) -> Run:
        with self.database.transaction(write=True) as connection:
            row = {
                "setup_id": id_of(connection, setups, run.setup.key, **asdict(run.setup)),
                "uid": uuid.uuid4().hex,
                "started": now(),
                "model": run.model,
                "model_sha256": run.model_sha256,
                "options": run.options | {"outline": asdict(run.outline)},
                **budget_columns(run.budget),
                "stopped": run.stopped,
            }
            run_id = insert_row(connection, runs, row)
            for position, entry in enumerate(run.tasks):
                values = asdict(entry)
                key, definition = values.pop("key"), values.pop("definition")
                values["task_id"] = id_of(connection, tasks, key, definition=definition)
                connection.execute(
                    run_tasks.insert().values(run_id=run_id, position=position, **values)
                )
        return replace(run, id=run_id)

    def update_run(self, run: Run) -> Run:
        """Stores its budget, and why it stopped."""
        changes = {"stopped": run.stopped, **budget_columns(run.budget)}
        with self.database.transaction(write=True) as connection:
            connection.execute(runs.update().where(runs.c.id == run.id), changes)
        return run

    def run(self, number: int | None = None) -> Run:
        """Runs are numbered from 1; None is the latest, and the log's own before merged ones."""
        found = self.runs(1, *[] if number is None else [runs.c.id == min(number, 2**31 - 1)])
        if not found:
            what = "yet: run `gfxtune tune`" if number is None else number
            raise NotALogError(f"the log {self.database.name} has no run {what}")
        return found[0]

    def runs(
        self, limit: int, *conditions: ColumnElement[bool], with_tasks: bool = True
    ) -> list[Run]:
        """The latest first."""
        described = select(runs, *(setups.c[field.name] for field in fields(Setup))).join(setups)
        latest = described.where(*conditions).order_by(runs.c.merged, runs.c.id.desc())
        return [self._run(row, with_tasks) for row in self.rows(latest.limit(limit))]

    def _run(self, row: Row[Any], with_tasks: bool) -> Run:
        values = fields_of(Run, row)
        outline = Outline(**values["options"].pop("outline", {}))
        return Run(
            **values,
            setup=Setup(**fields_of(Setup, row)),
            tasks=self._entries(row.id) if with_tasks else [],
            budget=budget_in(row),
            outline=outline,
        )

    def runs_by_number(self, numbers: Sequence[int]) -> dict[int, Run]:
        """Without their tasks."""
        found = self.runs(len(numbers), is_among(runs.c.id, numbers), with_tasks=False)
        return {run.id: run for run in found}

    def finished_runs(self, model_sha256: str, limit: int) -> list[Run]:
        return self.runs(limit, runs.c.model_sha256 == model_sha256, runs.c.stopped.is_not(None))

    def _entries(self, run_id: int) -> list[TaskEntry]:
        entries = select(run_tasks, tasks.c.key).join(tasks).where(run_tasks.c.run_id == run_id)
        return [
            TaskEntry(**fields_of(TaskEntry, e)) for e in self.rows(entries.order_by("position"))
        ]

    def add_trial(self, run: Run, trial: Trial, binary: bytes | None = None) -> None:
        knobs, values = _knobs_json(trial), asdict(trial)
        task_id = _task_id(values.pop("task"))
        values |= {
            "knobs": knobs,
            "candidate": candidate_hash(trial.strategy, knobs),
            # A dying worker's last words can be any bytes, and PostgreSQL takes no zeros.
            "message": trial.message and trial.message.replace("\0", ""),
        }
        with self.database.transaction(write=True) as connection:
            stored = select(binaries.c.sha256).where(binaries.c.sha256 == trial.binary_sha256)
            if binary is not None and connection.scalar(stored) is None:
                connection.execute(
                    binaries.insert(), {"sha256": trial.binary_sha256, "data": binary}
                )
            connection.execute(
                trials.insert().values(
                    run_id=run.id, setup_id=setup_id(run), task_id=task_id, **values
                )
            )
            count_trial(connection, run.id, task_id, trial)

    def trials(self, run: Run, latest: int | None = None) -> list[Trial]:
        """In order; with `latest`, only so many, and those that have led their task."""
        query = trials_where(comparable(run), trials.c.candidate.is_not(None))
        if latest is not None:
            ids = select(trials.c.id).where(comparable(run))
            recent = ids.order_by(trials.c.id.desc()).limit(latest).subquery()
            chosen = select(recent).union(ids.where(trials.c.kept))
            query = trials_where(trials.c.id.in_(chosen), trials.c.candidate.is_not(None))
        return [trial_of(row) for row in self.rows(query.order_by(trials.c.id))]

    def result_of(self, run: Run, wanted: Trial) -> Trial | None:
        """What came of that task, strategy and knobs in the run's set-up, if they were tried."""
        same = trials_where(
            trials.c.setup_id == setup_id(run),
            trials.c.task_id == _task_id(wanted.task),
            trials.c.candidate == candidate_hash(wanted.strategy, _knobs_json(wanted)),
        )
        return next(map(trial_of, self.rows(same.limit(1))), None)

    def leaders(self, run: Run) -> list[Any]:
        """The rows of the checked trials that could win, in order."""
        return self.rows(trials_where(comparable(run), trials.c.kept).order_by(trials.c.id))

    def verify_leaders(self, run: Run) -> None:
        """Weights are laid out by the knobs, so altered ones would not suit the stored code."""
        for row in self.leaders(run):
            if row.candidate != candidate_hash(row.strategy, row.knobs):
                raise self.database.damaged(f"the knobs of trial {row.id} are not those tried")

    def winners(self, run: Run, up_to_id: int | None = None) -> dict[str, Trial]:
        """The fastest checked trial of each task that has one."""
        rows = [row for row in self.leaders(run) if up_to_id is None or row.id <= up_to_id]
        rows.sort(key=lambda row: (row.latency_us, row.id), reverse=True)
        return {task: trial_of(row) for task, row in {row.task: row for row in rows}.items()}

    def outcomes(self, run: Run) -> dict[str, Counter[str | None]]:
        """For each task, its trials by cause of failure; None counts those that worked."""
        counted = (
            select(tasks.c.key, tallies.c.cause, func.sum(tallies.c.trials))
            .select_from(tallies.join(runs).join(tasks))
            .where(runs.c.setup_id == setup_id(run), tallies.c.task_id.in_(task_ids(run)))
        )
        result = {entry.key: Counter[str | None]() for entry in run.tasks}
        for key, cause, count in self.rows(counted.group_by(tasks.c.key, tallies.c.cause)):
            result[key][cause or None] = count
        return result

    def spent(self, run: Run) -> tuple[int, float]:
        """The trials and seconds of this run alone."""
        sums = select(func.sum(tallies.c.trials), func.sum(tallies.c.wall_s))
        count, seconds = self.rows(sums.where(tallies.c.run_id == run.id))[0]
        return count or 0, seconds or 0

    def trials_for_same_model(self, run: Run) -> int:
        """The run need not be in the log yet."""
        counted = (
            select(tasks.c.key, func.sum(tallies.c.trials))
            .select_from(tallies.join(runs).join(setups).join(tasks))
            .where(setups.c.key == run.setup.key, runs.c.model_sha256 == run.model_sha256)
            .group_by(tasks.c.key)
        )
        # Not in SQL: before 3.32, SQLite takes at most 999 parameters.
        keys = {entry.key for entry in run.tasks}
        return sum(count for key, count in self.rows(counted) if key in keys)

    def binary(self, sha256: str) -> bytes:
        found = self.rows(select(binaries.c.data).where(binaries.c.sha256 == sha256))
        if not found:
            what = "lacks the code of a trial: it is pruned, or damaged"
            raise NotALogError(f"the log {self.database.name} {what}")
        return bytes(found[0].data)


@contextmanager
def open_log(
    location: Location, create: bool = False, durable: bool = False, access: Access = Access.WRITE
) -> Iterator[Log]:
    """`location` is a path, or an SQLAlchemy URL."""
    with closing(Database(str(location), create, durable, access)) as database:
        yield Log(database)
