"""A rebuild: `tune --schedules` with no budget, which compiles and checks a file's winners."""

from dataclasses import replace

from logs.records import Run, TaskEntry
from logs.store import Log
from tuner.compiler.identity import compiler_identity
from tuner.errors import InputError
from tuner.exporting.schedules import Schedules
from tuner.frontend.naming import could_have_been_named
from tuner.job.context import Context
from tuner.job.job import Job
from tuner.job.reopening import note_changed_tasks


def _is_of_another_release(schedules: Schedules, job: Job) -> bool:
    """Whether the file is this model's, though its tasks may have other keys. A task's name says
    what it computes and on which sizes, and changes far less often than its key."""
    same_names = [
        earlier
        for earlier in schedules.task_names
        if any(could_have_been_named(task.name, earlier) for task in job.workload.tasks)
    ]
    return (
        schedules.compiler != compiler_identity()
        and schedules.choices.dtype == job.workload.choices.dtype
        and 2 * len(same_names) > len(schedules.task_names)
    )


def refuse_unrelated(schedules: Schedules, job: Job) -> None:
    if schedules.arch != job.gpu.arch.name:
        raise InputError(f"the schedules are for {schedules.arch}, not {job.gpu.arch.name}")
    shares_a_task = any(task.key in schedules.winners for task in job.workload.tasks)
    if not shares_a_task and not _is_of_another_release(schedules, job):
        raise InputError("the schedules are for another model, other shapes or another precision")


def _changed_tasks(schedules: Schedules, job: Job, run: Run) -> list[TaskEntry]:
    if not _is_of_another_release(schedules, job):
        return []
    return [entry for entry in run.tasks if entry.key not in schedules.winners]


def rebuild(schedules: Schedules, job: Job, log: Log, run: Run, context: Context) -> Run:
    changed = _changed_tasks(schedules, job, run)
    note_changed_tasks(changed, "the schedules were written", context.listener)
    job.complete(log, run, changed, context.reporter(log, run))
    winners = log.winners(run)

    def is_as_in_the_file(entry: TaskEntry) -> bool:
        wanted, won = schedules.winners.get(entry.key), winners[entry.key]
        return wanted is not None and (wanted.strategy, wanted.knobs) == (won.strategy, won.knobs)

    if others := [e.name for e in run.tasks if e not in changed and not is_as_in_the_file(e)]:
        names = ", ".join(others)
        context.listener.note(f"no schedule of the file works for {names}: these are not tuned")
    return log.update_run(replace(run, stopped="the schedules are rebuilt"))
