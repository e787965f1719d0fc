"""Starting, resuming and exporting a run."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gfxtune_runtime.devices import NoDeviceError, parse_device
from hwparams.gpu import Gpu
from logs.database import Access
from logs.records import Budget, Run
from logs.store import Location, Log
from tuner.compiler.identity import compiler_identity
from tuner.errors import InputError
from tuner.exporting.folder import refuse_foreign_folder
from tuner.exporting.schedules import Schedules, read_schedules
from tuner.job.crew import EXPORT_COMPILERS, Crew, start_crew
from tuner.job.listener import Listener
from tuner.job.options import Options, extended, resolve_target
from tuner.job.report import Report, report_of, using_log
from tuner.job.stored import intact_run
from tuner.measure.station import Posting

if TYPE_CHECKING:
    from tuner.job.job import Job
    from tuner.job.model import Model
    from tuner.job.sample import Sample

REPORT_INTERVAL_S = 0.5


@dataclass(frozen=True)
class Context:
    """Where a job works, and whom it tells. Unlike its options, none of it is stored."""

    log: Location
    listener: Listener
    ray: str | None = None
    started: float = field(default_factory=time.monotonic)

    def crew(self, measuring: bool) -> AbstractContextManager[Crew]:
        if self.ray is None:
            return start_crew(measuring)
        from tuner.job.cluster import cluster_crew

        return cluster_crew(self.ray)


def _post(crew: Crew, spec: str | None) -> list[Posting]:
    try:
        return crew.post(spec)
    except NoDeviceError as error:
        hint = "`gfxtune doctor` tells more, and `tune --target NAME` needs no GPU"
        raise NoDeviceError(f"{error}; {hint}") from error


def _spend(job: "Job", log: Log, run: Run, context: Context) -> Report:
    next_report = 0.0

    def tick() -> None:
        nonlocal next_report
        if time.monotonic() >= next_report:
            context.listener.progress(report_of(log, run))
            next_report = time.monotonic() + REPORT_INTERVAL_S

    context.listener.started(run.id)
    if not job.options.schedules:
        return report_of(log, job.spend(log, run, context.started, tick))
    job.solve_every_task(log, run)
    wanted = {hint.task: (hint.strategy, hint.knobs) for hint in job.hints}
    won = {task: (trial.strategy, trial.knobs) for task, trial in log.winners(run).items()}
    if others := [entry.name for entry in run.tasks if won[entry.key] != wanted.get(entry.key)]:
        names = ", ".join(others)
        context.listener.note(f"no schedule of the file works for {names}: these are not tuned")
    return report_of(log, log.update_run(replace(run, stopped="the schedules are rebuilt")))


def _refuse_unrelated(schedules: Schedules, job: "Job") -> None:
    if schedules.arch != job.gpu.arch.name:
        raise InputError(f"the schedules are for {schedules.arch}, not {job.gpu.arch.name}")
    if not {trial.task for trial in schedules.winners} & {task.key for task in job.model.tasks}:
        raise InputError("the schedules are for another model, other shapes or another precision")


def _new_job(
    source: str,
    options: Options,
    sample: "Sample | None",
    target: Gpu | None,
    crew: Crew,
    listener: Listener,
) -> "Job":
    postings = [] if target else _post(crew, options.device)
    gpu = options.capped(target or postings[0][1].gpu)
    if "guess" in gpu.sources.get("memory_gbps", ""):
        listener.note(f"{gpu.arch.name} is not in the tables: using a cautious profile of it")
    if postings:
        first, is_all = (
            postings[0][1],
            len(postings) > 1 or parse_device(options.device)[1] == "all",
        )
        options = replace(options, device=f"{first.backend}:{'all' if is_all else first.index}")
        if is_all:
            listener.note(f"measuring on {len(postings)} x {gpu.name}")
    from tuner.job.job import Job, require_strategy
    from tuner.job.model import read_model

    require_strategy(options)
    model = read_model(source, options, gpu, listener.note, sample)
    return Job(model, model.options, gpu, postings, crew.compilers)


def tune(
    model: str, options: Options, budget: Budget, context: Context, sample: "Sample | None" = None
) -> Report:
    schedules = None if options.schedules is None else read_schedules(Path(options.schedules))
    if schedules:
        digest = schedules.digest if budget == Budget() else None
        options = replace(schedules.completing(options) if digest else options, schedules=digest)
    target = None if options.target is None else resolve_target(options.target)
    with context.crew(measuring=target is None) as crew:
        job = _new_job(model, options, sample, target, crew, context.listener)
        if schedules:
            job.hints = schedules.winners
            if options.schedules:
                _refuse_unrelated(schedules, job)
        run = job.planned_run(budget)
        with using_log(context.log, create=True) as log:
            if budget.trials is not None:
                left = max(budget.trials - log.trials_for_same_model(run), 0)
                run = replace(run, budget=replace(budget, trials=left))
            return _spend(job, log, log.start_run(run), context)


def _reopen(
    log: Log, run: Run, model: "Model", crew: Crew, listener: Listener, rebuilding: bool = False
) -> "tuple[Job, Run]":
    """The job of a stored run; under a new run, if its records no longer hold here."""
    from tuner.job.job import Job

    options, why = model.options, "the compiler or the GPU has changed since this run"
    if options.schedules and not rebuilding:
        # Or a later rebuild of that file would give what is found now.
        options = replace(options, schedules=None)
        why = "this run was a rebuild, which only `tune --schedules` repeats"
    postings = _post(crew, options.device) if run.setup.measured else []
    gpu = options.capped(postings[0][1].gpu) if postings else Gpu.from_json(run.setup.gpu)
    if gpu.arch.name != run.setup.arch:
        raise InputError(
            f"the run was measured on {run.setup.arch}, but {options.device} is {gpu.arch.name}"
        )
    job = Job(model, options, gpu, postings, crew.compilers)
    job.hints = list(log.winners(run).values())
    if model.is_that_of(run) and job.setup.key == run.setup.key:
        return job, run
    listener.note(f"{why}: its winners are tried again")
    trials, seconds = log.spent(run)
    left = Budget(
        None if run.budget.trials is None else max(run.budget.trials - trials, len(job.spaces)),
        None if run.budget.seconds is None else max(run.budget.seconds - seconds, 0),
    )
    return job, log.start_run(job.planned_run(left))


def resume(
    number: int | None, more: Budget, context: Context, schedules: str | None = None
) -> Report:
    """`schedules` is the file that the run began from, where that is known."""
    with using_log(context.log) as log:
        run = intact_run(log, number)
        adds_nothing = more == run.budget == Budget()
        if run.options["schedules"] and run.stopped and adds_nothing:
            return report_of(log, run)
        with context.crew(run.setup.measured) as crew:
            from tuner.job.model import reread_model

            model, rebuilding = (
                reread_model(run, context.listener.note).without_weights(),
                bool(schedules) and adds_nothing,
            )
            job, run = _reopen(log, run, model, crew, context.listener, rebuilding)
            if schedules is not None:
                job.hints = read_schedules(Path(schedules)).winners
            run = replace(run, budget=extended(run.budget, log.spent(run), more), stopped=None)
            return _spend(job, log, log.update_run(run), context)


def export(folder: Path, number: int | None, context: Context) -> Report:
    refuse_foreign_folder(folder)
    with using_log(context.log, access=Access.WRITE_OR_COPY) as log:
        run = intact_run(log, number)
        is_ready = len(log.winners(run)) == len(run.tasks) and (
            run.setup.compiler == compiler_identity()
        )
        workers = (
            start_crew(False, EXPORT_COMPILERS) if is_ready else context.crew(run.setup.measured)
        )
        with workers as crew:
            from tuner.exporting.writer import write_bundle
            from tuner.job.model import reread_model

            model = reread_model(run, context.listener.note)
            if not (is_ready and model.is_that_of(run)):
                job, run = _reopen(log, run, model, crew, context.listener)
                context.listener.note("trying a first candidate for each task without a result")
                job.solve_every_task(log, run)
            write_bundle(folder, model.graphs, log, run, log.winners(run), crew.compilers)
        return report_of(log, run)
