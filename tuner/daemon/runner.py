"""A job, in a process of its own, through the same code as the command line."""

import os
import shutil
from pathlib import Path
from zipfile import ZipFile

from logs.jobs import Queue, QueuedJob
from logs.records import Budget
from tuner.daemon.home import SAMPLE, SCHEDULES
from tuner.daemon.job_options import JobOptions
from tuner.errors import writing
from tuner.exporting.schedules import read_schedules
from tuner.frontend.sample import Sample
from tuner.job import lifecycle
from tuner.job.context import Context
from tuner.job.listener import Listener
from tuner.job.report import using_log
from tuner.job.request import Request

PRELOAD = [
    "tuner.daemon.runner",
    "tuner.job.rebuilding",
    "tuner.frontend.onnx_front_end",
    "tuner.exporting.writer",
]
NICENESS = 5
"""A job takes every core, and the daemon must still answer."""


class _Recorder(Listener):
    def __init__(self, queue: Queue, job: QueuedJob) -> None:
        self.queue = queue
        self.job = job
        self.notes = list(job.notes)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.queue.update(self.job.id, notes=self.notes)

    def started(self, run: int) -> None:
        self.queue.update(self.job.id, run=run)


def run_job(job: QueuedJob, folder: Path, location: str, ray: str | None) -> None:
    """From where it stands, however often it has been cut short."""
    os.nice(NICENESS)
    with using_log(location) as log:
        options = JobOptions.of(job, log)
        context = Context(location, _Recorder(Queue(log), job), ray)
        schedules = read_schedules(folder / SCHEDULES) if options.has_schedules else None
        if job.run is None:
            sample = Sample.of(folder / SAMPLE) if options.sample_sha256 else None
            request = Request(options.choices_in(folder), job.budget, sample, schedules)
            lifecycle.tune(job.model, request, context)
        elif not log.run(job.run).stopped:
            lifecycle.resume(job.run, Budget(), context, schedules=schedules)


def zipped_bundle(run: int, location: str, folder: Path) -> str:
    lifecycle.export(folder / "bundle", run, Context(location, Listener()))
    # Weights do not compress.
    with writing("the daemon's copy of the bundle"), ZipFile(folder / "bundle.zip", "w") as archive:
        for path in sorted((folder / "bundle").rglob("*")):
            archive.write(path, path.relative_to(folder / "bundle"))
    shutil.rmtree(folder / "bundle")
    return str(archive.filename)
