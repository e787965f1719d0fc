"""Makes a job of a stored run. If the run's records no longer hold here, a new run takes over."""

from dataclasses import dataclass

from hwparams.gpu import Gpu
from logs.records import Budget, Run, TaskEntry
from logs.store import Log
from tuner.errors import InputError
from tuner.job.crew import Crew
from tuner.job.job import Job
from tuner.job.listener import Listener
from tuner.job.stored import RunOptions
from tuner.job.workload import Workload


@dataclass(frozen=True)
class Reopened:
    job: Job
    run: Run
    changed_tasks: list[TaskEntry]
    """Those that the stored run did not have, since another release made other tasks."""


def note_changed_tasks(changed: list[TaskEntry], since: str, listener: Listener) -> None:
    if changed:
        names = ", ".join(entry.name for entry in changed)
        listener.note(f"these tasks have changed since {since}, and are tuned again: {names}")


def _budget_left(log: Log, run: Run, task_count: int) -> Budget:
    """At least a trial a task, to try each winner again."""
    trials, seconds = log.spent(run)
    return Budget(
        None if run.budget.trials is None else max(run.budget.trials - trials, task_count),
        None if run.budget.seconds is None else max(run.budget.seconds - seconds, 0),
    )


def reopen(
    log: Log, run: Run, workload: Workload, crew: Crew, listener: Listener, rebuilding: bool = False
) -> Reopened:
    """Unless it is still `rebuilding`, a rebuild goes on as an ordinary run. Otherwise a later
    rebuild of the same file would give what is found now."""
    choices = workload.choices
    postings = crew.post(choices.device) if run.setup.measured else []
    gpu = choices.capped(postings[0].device.gpu) if postings else Gpu.from_json(run.setup.gpu)
    if gpu.arch.name != run.setup.arch:
        raise InputError(
            f"the run was measured on {run.setup.arch}, but {choices.device} is {gpu.arch.name}"
        )
    digest = RunOptions.from_json(run.options).rebuild_digest
    job = Job(workload, gpu, postings, crew.compilers, digest if rebuilding else None)
    if workload.is_that_of(run) and job.setup.key == run.setup.key:
        return Reopened(job, run, changed_tasks=[])

    if digest and not rebuilding:
        why = "this run was a rebuild, which only `tune --schedules` repeats"
    else:
        why = "the compiler or the GPU has changed since this run"
    listener.note(f"{why}: its winners are tried again")
    job.predecessor = run
    successor = log.start_run(job.planned_run(_budget_left(log, run, len(workload.tasks))))
    stored_keys = {entry.key for entry in run.tasks}
    changed = [entry for entry in successor.tasks if entry.key not in stored_keys]
    if not rebuilding:  # A rebuild compares its tasks with the file's.
        note_changed_tasks(changed, f"run {run.id}", listener)
    return Reopened(job, successor, changed)
