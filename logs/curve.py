"""The tuning curve: the whole model's latency as the trials went by."""

import math
from collections.abc import Iterator

from sqlalchemy import bindparam, func, select

from logs.records import CurvePoint, Run
from logs.schema import trials
from logs.store import Log, setup_id, task_ids

_NO_END = 2**31 - 1


def _improvements(log: Log, run: Run) -> Iterator[tuple[int, float]]:
    """Each row that lowers the sum over tasks, once every task has a result, and that sum."""
    weights, best = {entry.key: entry.weight for entry in run.tasks}, dict[str, float]()
    for row in log.leaders(run):
        if row.latency_us < best.get(row.task, math.inf):
            best[row.task] = row.latency_us
            if len(best) == len(weights):
                yield row.id, sum(weight * best[key] for key, weight in weights.items())


def points_by_row(log: Log, run: Run) -> dict[int, CurvePoint]:
    """Each point, by the id of the last row of `trials` that it takes in."""
    steps = list(_improvements(log, run))
    if not steps:
        return {}
    stretch = select(func.sum(trials.c.count), func.sum(trials.c.wall_s)).where(
        trials.c.id.between(bindparam("first"), bindparam("last")),
        # Adding zero keeps the database off these columns' index, and on the range of ids.
        trials.c.setup_id + 0 == setup_id(run),
        (trials.c.task_id + 0).in_(task_ids(run)),
    )
    points, first, total_trials, total_s = {}, 0, 0, 0.0
    with log.database.transaction() as connection:
        for last, latency_us in [*steps, (_NO_END, steps[-1][1])]:
            count, seconds = connection.execute(stretch, {"first": first, "last": last}).one()
            if count:
                first, total_trials, total_s = last + 1, total_trials + count, total_s + seconds
                # Rounded, so that it does not depend on the order of adding.
                points[last] = CurvePoint(total_trials, round(total_s, 6), latency_us)
    return points


def curve(log: Log, run: Run) -> list[CurvePoint]:
    """A point for each improvement, from the first trial by which every task has a result,
    and one for the last trial."""
    return list(points_by_row(log, run).values())
