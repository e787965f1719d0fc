"""Starting, resuming and exporting a run.

Each first starts its crew, and only then imports the modules that need TVM or XGBoost. That way
this process and the workers import at the same time.
"""

import time
from dataclasses import replace
from pathlib import Path

from gfxtune_runtime.devices import parse_device
from logs.database import Access
from logs.records import Budget, Run
from logs.store import Log
from tuner.choices import Choices
from tuner.compiler.identity import compiler_identity
from tuner.exporting.folder import refuse_foreign_folder
from tuner.exporting.schedules import Schedules
from tuner.frontend.interface import Model
from tuner.job.context import Context
from tuner.job.crew import export_crew
from tuner.job.listener import Listener
from tuner.job.opening import opened, reopened
from tuner.job.report import Report, report_of, using_log
from tuner.job.request import Request, extended, resolve_target
from tuner.job.stored import RunOptions, intact_run
from tuner.job.workload import Workload, checked_workload, workload_of_run
from tuner.measure.station import Posting
from tuner.options import StrPath


def _with_device_named(choices: Choices, postings: list[Posting], listener: Listener) -> Choices:
    """So that `resume` takes the same GPUs, whatever the default is by then."""
    first = postings[0].device
    _, which = parse_device(choices.device)
    if len(postings) == 1 and which != "all":
        return replace(choices, device=f"{first.backend}:{first.index}")
    listener.note(f"measuring on {len(postings)} x {first.gpu.name}")
    return replace(choices, device=f"{first.backend}:all")


def tune(
    model: StrPath | Model, request: Request, context: Context, export_to: Path | None = None
) -> Report:
    if export_to is not None:
        refuse_foreign_folder(export_to)
    choices, listener = request.completed_choices, context.listener
    target = None if choices.target is None else resolve_target(choices.target)
    with context.crew(measuring=target is None) as crew:
        postings = [] if target else crew.post(choices.device)
        gpu = choices.capped(target or postings[0].device.gpu)
        if "guess" in gpu.sources.get("memory_gbps", ""):
            listener.note(f"{gpu.arch.name} is not in the tables: using a cautious profile of it")
        if postings:
            choices = _with_device_named(choices, postings, listener)
        from tuner.job.job import Job, require_strategy
        from tuner.job.rebuilding import rebuild, refuse_unrelated

        require_strategy(choices)
        workload = checked_workload(
            opened(model), choices, request.known, request.sample, gpu, listener.note
        )
        holds_weights = export_to is not None and workload.is_light_enough_to_hold
        if not holds_weights:
            workload = workload.without_weights()
        to_rebuild = request.to_rebuild
        job = Job(
            workload, gpu, postings, crew.compilers, to_rebuild.digest if to_rebuild else None
        )
        job.schedules = request.schedules
        if to_rebuild:
            refuse_unrelated(to_rebuild, job)
        run = job.planned_run(request.budget)
        with using_log(context.log, create=True) as log:
            if run.budget.trials is not None:
                left = max(run.budget.trials - log.trials_for_same_model(run), 0)
                run = replace(run, budget=replace(run.budget, trials=left))
            run = log.start_run(run)
            listener.started(run.id)
            if to_rebuild:
                run = rebuild(to_rebuild, job, log, run, context)
            else:
                run = job.spend(log, run, context.started, context.reporter(log, run))
            report = report_of(log, run)
    if export_to is None:
        return report
    # With a new crew, since only closing this one ends the trials that the time cut short.
    if holds_weights:
        return export(export_to, run.id, context, workload)
    return export(export_to, run.id, context, model if isinstance(model, Model) else None)


def _is_spent(log: Log, run: Run) -> bool:
    """A daemon clears `stopped` as it queues a job again, so the trials are counted too."""
    spent_trials, _ = log.spent(run)
    has_no_trials = run.budget.trials is not None and spent_trials >= run.budget.trials
    return bool(run.stopped) or has_no_trials


def resume(
    number: int | None,
    more: Budget,
    context: Context,
    model: StrPath | Model | None = None,
    schedules: Schedules | None = None,
) -> Report:
    """`schedules` are those that the run began from, where they are still known."""
    listener = context.listener
    with using_log(context.log) as log:
        stored = intact_run(log, number)
        was_rebuild = RunOptions.from_json(stored.options).rebuild_digest is not None
        stays_rebuild = was_rebuild and more == stored.budget == Budget()
        if stays_rebuild and stored.stopped:
            return report_of(log, stored)
        to_rebuild = schedules if stays_rebuild else None
        with context.crew(stored.setup.measured) as crew:
            from tuner.job.rebuilding import rebuild
            from tuner.job.reopening import reopen

            workload = workload_of_run(reopened(stored, model), stored, listener.note)
            workload = workload.without_weights()
            again = reopen(log, stored, workload, crew, listener, rebuilding=bool(to_rebuild))
            job, run = again.job, again.run
            job.schedules = schedules
            budget = extended(run.budget, log.spent(run), more)
            run = log.update_run(replace(run, budget=budget, stopped=None))
            listener.started(run.id)
            if to_rebuild:
                return report_of(log, rebuild(to_rebuild, job, log, run, context))
            started = context.started
            reporter = context.reporter(log, run)
            if again.changed_tasks and more == Budget() and _is_spent(log, stored):
                job.complete(log, run, again.changed_tasks, reporter)
                started = time.monotonic()
            return report_of(log, job.spend(log, run, started, reporter))


def export(
    folder: Path,
    number: int | None,
    context: Context,
    model: StrPath | Model | Workload | None = None,
) -> Report:
    refuse_foreign_folder(folder)
    listener = context.listener
    with using_log(context.log, access=Access.WRITE_OR_COPY) as log:
        run = intact_run(log, number)
        has_every_winner = len(log.winners(run)) == len(run.tasks)
        is_ready = has_every_winner and run.setup.compiler == compiler_identity()
        with export_crew() if is_ready else context.crew(run.setup.measured) as crew:
            from tuner.exporting.writer import write_bundle

            if isinstance(model, Workload):
                workload = model
            else:
                workload = workload_of_run(reopened(run, model), run, listener.note)
            if not (is_ready and workload.is_that_of(run)):
                from tuner.job.reopening import reopen

                again = reopen(log, run, workload, crew, listener)
                run = again.run
                listener.note("trying a first candidate for each task without a result")
                again.job.complete(log, run, again.changed_tasks, context.reporter(log, run))
            write_bundle(folder, workload.graphs, log, run, log.winners(run), crew.compilers)
        return report_of(log, run)
