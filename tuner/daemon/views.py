"""What the daemon tells about runs and GPUs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from logs.database import DamagedLogError, NotALogError
from logs.jobs import JobStatus
from logs.records import Run
from tuner.daemon.inspection import KernelReport
from tuner.daemon.service import NotFoundError, Service
from tuner.job.report import Report, report_of
from tuner.job.stored import stored_gpu


@dataclass(frozen=True)
class RunSummary:
    run: int
    model: str
    gpu: str
    measured: bool
    job: int | None


@dataclass(frozen=True)
class Schedule:
    """A task's winner."""

    name: str
    latency_us: float | None
    measured: bool
    strategy: str
    knobs: dict[str, int | str]
    kernels: list[KernelReport]


@dataclass(frozen=True)
class Event:
    job: JobStatus
    report: Report | None


def devices(service: Service) -> list[dict[str, Any]]:
    busy = service.scheduler.busy
    return [
        device.gpu.attributes() | {"device": str(device), "job": busy.get(str(device))}
        for device in service.devices
    ]


def model_name(run: Run, job: JobStatus | None) -> str:
    """Never a path on the server."""
    return job.name if job else Path(run.model).name


def runs(service: Service, limit: int) -> list[RunSummary]:
    latest = service.log.runs(limit, with_tasks=False)
    jobs = service.queue.of_runs([run.id for run in latest])
    summaries = []
    for run in latest:
        job = jobs.get(run.id)
        summaries.append(
            RunSummary(
                run=run.id,
                model=model_name(run, job),
                gpu=run.setup.gpu["name"],
                measured=run.setup.measured,
                job=job.id if job else None,
            )
        )
    return summaries


def find_run(service: Service, number: int | None) -> Run:
    try:
        return service.log.run(number)
    except DamagedLogError:
        raise
    except NotALogError as error:
        raise NotFoundError(f"there is no run {number or 'yet'}") from error


def report(service: Service, number: int | None) -> Report:
    run = find_run(service, number)
    job = service.queue.of_runs([run.id]).get(run.id)
    return replace(report_of(service.log, run), model=model_name(run, job))


def event(service: Service, number: int) -> Event:
    job = service.job(number)
    return Event(job, None if job.run is None else report(service, job.run))


def schedule(service: Service, number: int | None, task: str) -> Schedule:
    run = find_run(service, number)
    entry = next((entry for entry in run.tasks if entry.name == task), None)
    if not entry or not (winner := service.log.winners(run).get(entry.key)):
        raise NotFoundError(f"run {run.id} has no result for a task {task!r}")
    kernels = service.kernels(winner.binary_sha256 or "", stored_gpu(service.log, run))
    return Schedule(
        task, winner.latency_us, run.setup.measured, winner.strategy, winner.knobs, kernels
    )
