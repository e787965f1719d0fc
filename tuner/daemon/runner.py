"""A job, in a process of its own, through the same code as the command line."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import tuner
from logs.jobs import Queue, QueuedJob
from logs.records import Budget
from tuner.daemon.home import ROCMINFO, SAMPLE, SCHEDULES
from tuner.errors import writing
from tuner.job import lifecycle
from tuner.job.listener import Listener
from tuner.job.options import Options
from tuner.job.report import using_log
from tuner.job.sample import Sample
from tuner.job.stored import stored_options

PRELOAD = ["tuner.daemon.runner", "tuner.job.job", "tuner.exporting.writer"]
NICENESS = 5
"""A job takes every core, and the daemon must still answer."""


class _Recorder(Listener):
    def __init__(self, queue: Queue, job: QueuedJob) -> None:
        self.queue, self.job, self.notes = queue, job, list(job.notes)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.queue.update(self.job.id, notes=self.notes)

    def started(self, run: int) -> None:
        self.queue.update(self.job.id, run=run)


def with_files(options: Options, folder: Path) -> Options:
    """The files that came with a job, where the command line has their paths."""
    files = {"target": folder / ROCMINFO, "schedules": folder / SCHEDULES}
    return replace(options, **{name: str(path) for name, path in files.items() if path.exists()})  # type: ignore[arg-type]


def run_job(job: QueuedJob, folder: Path, location: str, ray: str | None) -> None:
    """From where it stands, however often it has been cut short."""
    os.nice(NICENESS)
    with using_log(location) as log:
        options = with_files(stored_options(log, job.options, f"job {job.id}"), folder)
        context = lifecycle.Context(location, _Recorder(Queue(log), job), ray)
        if job.run is None:
            sample = Sample.of(folder / SAMPLE) if options.sample_sha256 else None
            lifecycle.tune(job.model, options, job.budget, context, sample)
        elif not log.run(job.run).stopped:
            lifecycle.resume(job.run, Budget(), context, options.schedules)


def zipped_bundle(run: int, location: str, folder: Path) -> str:
    tuner.export(folder / "bundle", run=run, log=location)
    # Weights do not compress.
    with writing("the daemon's copy of the bundle"), ZipFile(folder / "bundle.zip", "w") as archive:
        for path in sorted((folder / "bundle").rglob("*")):
            archive.write(path, path.relative_to(folder / "bundle"))
    shutil.rmtree(folder / "bundle")
    return str(archive.filename)
