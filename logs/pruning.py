"""Makes a log small, while every run keeps its winners, its counts and its curve."""

from dataclasses import dataclass

from sqlalchemy import Connection, Integer, cast, func, select

from logs.schema import binaries, trials
from logs.store import Log


@dataclass(frozen=True)
class Pruned:
    trials: int
    """That never led their task, and of which only a count is left."""
    binaries: int
    """Of former leaders."""


def _fold_losers(connection: Connection) -> int:
    """Between two leaders, a task's losers become one row, which leaves each curve as it is."""
    leaders_so_far = func.sum(cast(trials.c.kept, Integer)).over(
        partition_by=trials.c.setup_id, order_by=trials.c.id
    )
    key = ["run_id", "setup_id", "task_id", "cause"]
    rows = select(
        *(trials.c[name] for name in (*key, "id", "kept", "count", "wall_s", "candidate")),
        leaders_so_far.label("stretch"),
    ).subquery()
    sums = select(
        *(rows.c[name] for name in key),
        func.max(rows.c.id).label("id"),
        func.sum(rows.c.count).label("count"),
        func.sum(rows.c.wall_s).label("wall_s"),
        func.count(rows.c.candidate).label("fresh"),
    )
    grouped = sums.where(~rows.c.kept).group_by(*key, rows.c.stretch)
    folded = [dict(row) for row in connection.execute(grouped).mappings()]
    fresh = sum(row.pop("fresh") for row in folded)
    connection.execute(trials.delete().where(~trials.c.kept))
    if folded:
        connection.execute(trials.insert().values(strategy="", knobs="{}", kept=False), folded)
    return int(fresh)


def _drop_beaten_code(connection: Connection) -> int:
    place = func.row_number().over(
        partition_by=(trials.c.setup_id, trials.c.task_id),
        order_by=(trials.c.latency_us, trials.c.id),
    )
    leaders = select(trials.c.binary_sha256, place.label("place")).where(trials.c.kept).subquery()
    winners = select(leaders.c.binary_sha256).where(leaders.c.place == 1)
    return connection.execute(binaries.delete().where(binaries.c.sha256.not_in(winners))).rowcount


def prune(log: Log) -> Pruned:
    with log.database.transaction(write=True) as connection:
        pruned = Pruned(_fold_losers(connection), _drop_beaten_code(connection))
    log.database.shrink()
    return pruned
