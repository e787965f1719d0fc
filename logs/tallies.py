"""Keeps `tallies` equal to the sums over `trials`."""

from sqlalchemy import ColumnElement, Connection, Select, func, literal_column, select

from logs.records import Trial
from logs.schema import tallies, trials


def count_trial(
    connection: Connection, run_id: int, task_id: ColumnElement[int], trial: Trial
) -> None:
    key = {"run_id": run_id, "task_id": task_id, "cause": trial.cause or ""}
    added = (
        tallies.update()
        .filter_by(**key)
        .values(trials=tallies.c.trials + 1, wall_s=tallies.c.wall_s + trial.wall_s)
    )
    if not connection.execute(added).rowcount:
        connection.execute(tallies.insert().values(**key, trials=1, wall_s=trial.wall_s))


def totals() -> Select[str, int]:
    """The log's trials, by cause."""
    return select(tallies.c.cause, func.sum(tallies.c.trials)).group_by(tallies.c.cause)


def recount(connection: Connection) -> None:
    key = trials.c.run_id, trials.c.task_id, func.coalesce(trials.c.cause, literal_column("''"))
    sums = select(*key, func.sum(trials.c.count), func.sum(trials.c.wall_s)).group_by(*key)
    connection.execute(tallies.delete())
    connection.execute(tallies.insert().from_select(list(tallies.c), sums))
