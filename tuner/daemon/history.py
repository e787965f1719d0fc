"""The dashboard's list: every job, and every run of the log that no job made."""

from dataclasses import dataclass, field

from logs.jobs import FINISHED, UNFINISHED, JobStatus, State
from logs.records import Run
from tuner.daemon.service import Service
from tuner.daemon.summary import settings_of
from tuner.daemon.views import find_run, model_name


@dataclass(frozen=True)
class Entry:
    job: int | None
    run: int | None
    name: str
    state: State | None
    """Of the job."""
    gpu: str
    """Until a job has begun, as it was asked for."""
    measured: bool
    settings: list[str]
    """Its precision, shapes, budget and other options, in words."""
    date: str
    """When the job was submitted, or else when the run began."""
    error: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    entries: list[Entry]
    """Unfinished jobs in the order of their turns, and then the others, the latest first."""
    has_older: bool


def _options_of(run: Run) -> dict[str, object]:
    """With the precision and the shapes that came from the model, where the user gave none."""
    known = {"dtype": run.outline.precision, "shapes": run.outline.shapes}
    return run.options | {name: value for name, value in known.items() if not run.options.get(name)}


def _run_entry(run: Run) -> Entry:
    return Entry(
        job=None,
        run=run.id,
        name=model_name(run, None),
        state=None,
        gpu=run.setup.gpu["name"],
        measured=run.setup.measured,
        settings=settings_of(_options_of(run), run.budget),
        date=run.started,
    )


def _job_entry(job: JobStatus, run: Run | None) -> Entry:
    target = job.options.get("target")
    asked_for = str(target or job.options.get("device") or "an unknown GPU")
    return Entry(
        job=job.id,
        run=job.run,
        name=job.name,
        state=job.state,
        gpu=run.setup.gpu["name"] if run else asked_for,
        measured=run.setup.measured if run else not target,
        settings=settings_of(_options_of(run) if run else job.options, job.budget),
        date=job.submitted,
        error=job.error,
        notes=job.notes,
    )


def of_job(service: Service, number: int) -> Entry:
    job = service.job(number)
    return _job_entry(job, find_run(service, job.run) if job.run else None)


def of_run(service: Service, number: int) -> Entry:
    run = find_run(service, number)
    job = service.queue.of_runs([number]).get(number)
    return _job_entry(service.as_clients_see(job), run) if job else _run_entry(run)


def latest(service: Service, limit: int) -> History:
    """`limit` does not count unfinished jobs, which are always there."""
    queue = service.queue
    # A job that changes its state between the two reads may be in both.
    by_number = {job.id: job for job in queue.in_states(UNFINISHED)}
    by_number |= {job.id: job for job in queue.in_states(FINISHED, limit + 1)}
    jobs = [service.as_clients_see(job) for job in by_number.values()]
    runs = service.log.runs_by_number([job.run for job in jobs if job.run])
    entries = [_job_entry(job, runs.get(job.run or 0)) for job in jobs]
    entries += [_run_entry(run) for run in queue.runs_without_job(limit + 1)]
    unfinished = [entry for entry in entries if entry.state in UNFINISHED]
    unfinished.sort(key=lambda entry: (entry.state != State.RUNNING, entry.job))
    others = [entry for entry in entries if entry.state not in UNFINISHED]
    others.sort(key=lambda entry: (entry.date, entry.job or 0, entry.run or 0), reverse=True)
    return History(unfinished + others[:limit], has_older=len(others) > limit)
