"""What the log knows that does not count for a run, but can give its search a start."""

from sqlalchemy import func, select

from logs.records import Lesson, Run, Trial
from logs.schema import runs, setups, tallies, tasks, trials
from logs.store import Log, setup_id, task_ids, trial_of, trials_where


def related_winners(log: Log, run: Run, first: Run | None = None) -> list[Trial]:
    """What did well on the run's tasks in other set-ups with its architecture: in that of `first`,
    then measured ones, the fastest first. They are hints for a search, and count for nothing."""
    others = select(setups.c.id).where(
        setups.c.arch == run.setup.arch, setups.c.key != run.setup.key
    )
    kept = trials_where(
        trials.c.setup_id.in_(others), trials.c.task_id.in_(task_ids(run)), trials.c.kept
    )
    if first is not None:
        kept = kept.order_by(trials.c.setup_id != setup_id(first))
    best_first = kept.join(setups).order_by(~setups.c.measured, trials.c.latency_us, trials.c.id)
    return [trial_of(row) for row in log.rows(best_first)]


def lessons(log: Log, run: Run, limit: int, trials_each: int) -> list[Lesson]:
    """Of the latest other tasks and set-ups that were measured on the run's architecture."""
    own = (runs.c.setup_id == setup_id(run)) & tallies.c.task_id.in_(task_ids(run))
    pairs = (
        select(runs.c.setup_id, tallies.c.task_id)
        .select_from(tallies.join(runs).join(setups))
        .where(setups.c.arch == run.setup.arch, setups.c.measured, ~own)
        .group_by(runs.c.setup_id, tallies.c.task_id)
        .order_by(func.max(runs.c.id).desc(), func.sum(tallies.c.trials).desc())
    )
    lessons = []
    for setup, task in log.rows(pairs.limit(limit)):
        ids = select(trials.c.id).where(
            trials.c.setup_id == setup,
            trials.c.task_id == task,
            trials.c.candidate.is_not(None),
        )
        latest = ids.order_by(trials.c.id.desc()).limit(trials_each)
        found = log.rows(trials_where(trials.c.id.in_(latest)).order_by(trials.c.id))
        ((definition,),) = log.rows(select(tasks.c.definition).where(tasks.c.id == task))
        ((gpu,),) = log.rows(select(setups.c.gpu).where(setups.c.id == setup))
        lessons.append(Lesson(definition, gpu, [trial_of(row) for row in found]))
    return lessons
