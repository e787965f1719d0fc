"""Brings a log of an earlier format up to date. All steps share the caller's one transaction."""

import hashlib
from collections.abc import Callable

from sqlalchemy import Connection, Table, bindparam, select
from sqlalchemy.schema import CreateColumn

from logs.records import candidate_hash
from logs.schema import format_table, jobs, runs, tallies, trials
from logs.tallies import recount

_BATCH = 20_000


def _add_columns(connection: Connection, table: Table, *names: str) -> None:
    for name in names:
        column = CreateColumn(table.c[name]).compile(connection)
        connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {column}")


def _to_format_2(connection: Connection) -> None:
    """Identities for merging, counts for pruning, several shapes an input, and the queue."""
    _add_columns(connection, runs, "uid", "merged")
    _add_columns(connection, trials, "candidate", "count")
    described = select(runs.c.id, runs.c.started, runs.c.model, runs.c.model_sha256, runs.c.options)
    for run in connection.execute(described).all():
        # From its content, so that two copies of one log still agree.
        uid = hashlib.sha256(repr(tuple(run)).encode()).hexdigest()[:32]
        shapes = {name: [shape] for name, shape in run.options.get("shapes", {}).items()}
        changes = {"uid": uid, "options": run.options | {"shapes": shapes}}
        connection.execute(runs.update().where(runs.c.id == run.id), changes)
    choices, last = select(trials.c.id, trials.c.strategy, trials.c.knobs).order_by("id"), 0
    while rows := connection.execute(choices.where(trials.c.id > last).limit(_BATCH)).all():
        hashes = [{"row": r.id, "candidate": candidate_hash(r.strategy, r.knobs)} for r in rows]
        connection.execute(trials.update().where(trials.c.id == bindparam("row")), hashes)
        last = rows[-1].id
    for index in (*runs.indexes, *trials.indexes):
        index.create(connection, checkfirst=True)
    for table in (tallies, jobs):
        table.create(connection)
    recount(connection)


_STEPS: list[Callable[[Connection], None]] = [_to_format_2]
FORMAT_VERSION = 1 + len(_STEPS)


def upgrade(connection: Connection, version: int) -> None:
    for step in _STEPS[version - 1 :]:
        step(connection)
    connection.execute(format_table.update().values(version=FORMAT_VERSION))
