"""All that the daemon does, without HTTP. Any thread may call."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from gfxtune_runtime.devices import NoDeviceError, parse_device
from hwparams.gpu import Gpu
from hwparams.products import UnknownGpuError, find_product
from logs.database import Access, DamagedLogError, LogDiskError, is_read_only
from logs.jobs import FINISHED, UNFINISHED, Queue, QueuedJob, QueueFullError, State
from logs.records import Budget
from logs.store import Log, budget_columns
from tuner.choices import Choices
from tuner.daemon import inspection, runner
from tuner.daemon.home import MODEL, ROCMINFO, SAMPLE, SCHEDULES, Home, flush_folder, store
from tuner.daemon.job_options import JobOptions
from tuner.daemon.redaction import Redactor
from tuner.daemon.reuse import answering_run
from tuner.daemon.scheduler import Scheduler
from tuner.errors import GfxtuneError, InputError, TrialError, writing
from tuner.exporting.schedules import read_schedules
from tuner.frontend.builtin import BUILTIN_MODELS
from tuner.job.report import using_log
from tuner.job.request import Request, extended, resolve_target
from tuner.job.stored import require_intact_options
from tuner.measure.devices import Device, choose_devices
from tuner.workers import Pool

INSPECTION_DEADLINE_S = 300
EXPORT_DEADLINE_S = 3600


class NotFoundError(InputError):
    """There is no such job, run or task."""


@dataclass(frozen=True)
class Settings:
    log: str
    folder: Path
    max_queue: int
    max_upload_mib: int
    ray: str | None = None


@dataclass(frozen=True)
class Submission:
    name: str
    """Of the upload; without one, of a built-in model."""
    choices: Choices
    budget: Budget
    uploads: Mapping[str, IO[bytes]]
    """By their field of the form."""
    weights: Sequence[tuple[str, IO[bytes]]]
    """With the names that the model gives these files."""
    key: str


class Service:
    def __init__(self, settings: Settings, log: Log, stack: ExitStack) -> None:
        self.settings = settings
        self.log = log
        self.queue = Queue(log)
        with writing(f"the daemon's folder {settings.folder}"):
            self.home = Home(settings.folder)
        self._exporting = threading.Lock()
        self._redactor = Redactor([self.home.folder, Path(settings.log).resolve().parent])
        self._inspector = stack.enter_context(closing(Pool(1, ["tuner.daemon.inspection"])))
        self.devices = self._inspector.call(
            inspection.all_devices, deadline_s=INSPECTION_DEADLINE_S
        )
        scheduler = Scheduler(self.queue, self.home, settings.log, settings.ray, self._resources)
        self.scheduler = stack.enter_context(closing(scheduler))

    def without_paths(self, text: str) -> str:
        # The log may be named by a relative path, or by a URL with a user and a host.
        log_name = self.log.database.name
        return self._redactor(text).replace(log_name, Path(log_name).name)

    def as_clients_see(self, stored: QueuedJob) -> QueuedJob:
        job = self.scheduler.as_it_stands(stored)

        def told(text: str) -> str:
            return self.without_paths(text.replace(job.model, job.name))

        return replace(job, error=job.error and told(job.error), notes=list(map(told, job.notes)))

    def _devices_for(self, choices: Choices) -> list[Device]:
        backend, which = parse_device(choices.device)
        if not (devices := [device for device in self.devices if device.backend == backend]):
            raise NoDeviceError(f"the daemon has no {backend} GPU: a job with a target needs none")
        return choose_devices(which, devices)

    def _resources(self, job: QueuedJob) -> set[str]:
        """An estimate takes every core. So does a job whose GPU has gone, or whose options are
        damaged, for as long as it takes to fail."""
        try:
            choices = JobOptions.of(job, self.log).choices
            if choices.device is None:
                return {"cpu"}
            return {"cluster"} if self.settings.ray else set(map(str, self._devices_for(choices)))
        except (GfxtuneError, DamagedLogError):
            return {"cpu"}

    def _settled(self, submission: Submission, files: Path) -> JobOptions:
        """The options with their defaults. The files that they name go into `files`."""
        choices = submission.choices
        if choices.target is not None:
            try:
                find_product(choices.target)  # so that it is never taken for a path
            except UnknownGpuError as error:
                raise InputError(str(error)) from error
        if rocminfo := submission.uploads.get("rocminfo"):
            store(rocminfo, files, ROCMINFO)
            choices = replace(choices, target=ROCMINFO)
        if upload := submission.uploads.get("schedules"):
            schedules = read_schedules(store(upload, files, SCHEDULES))
            choices = Request(choices, submission.budget, schedules=schedules).completed_choices
        if choices.target is None:
            backend, which = parse_device(choices.device)
            choices = replace(choices, device=f"{backend}:{which or 'all'}")
        return JobOptions(choices, has_schedules="schedules" in submission.uploads)

    def _place(self, choices: Choices) -> Gpu | Device | None:
        """What a job is for. That is not known here for a cluster's GPUs."""
        if choices.target is not None:
            gpu = resolve_target(choices.target)
            choices.capped(gpu)  # refuses too few threads
            return gpu
        return None if self.settings.ray else self._devices_for(choices)[0]

    def _inspected_model(
        self, submission: Submission, options: JobOptions, scratch: Path, sample: Path | None
    ) -> tuple[str, inspection.Inspected]:
        """Its source, and what a look at it showed. An upload stays in `scratch` for now."""
        source = submission.name
        if upload := submission.uploads.get("model"):
            source = str(store(upload, scratch, MODEL))
            for name, content in submission.weights:
                store(content, scratch, name)
        elif source not in BUILTIN_MODELS:
            raise InputError(f"upload a model, or name one of {', '.join(BUILTIN_MODELS)}")
        try:
            inspected = self._inspector.call(
                inspection.inspect_job,
                source,
                submission.name,
                options,
                sample,
                deadline_s=INSPECTION_DEADLINE_S,
            )
        except TrialError as error:
            raise InputError(f"cannot read {submission.name}: {error}") from error
        if upload:
            flush_folder(scratch)  # It may take long, and no other request should wait for it.
            source = str(self.home.model_path(inspected.model_sha256))
        return source, inspected

    def require_room(self) -> None:
        if len(self.queue.unfinished(self.home.id)) >= self.settings.max_queue:
            raise QueueFullError

    def _drop_files(self, job: QueuedJob) -> None:
        """Of a job that is not in the queue. Its model stays while another job needs it."""
        self.home.drop_job_files(job.key)
        if not self.queue.needs_model(job.model):
            self.home.drop_model(Path(job.model))

    def _enqueue(self, job: QueuedJob, files: Path, upload: Path) -> QueuedJob:
        """A request that failed leaves no sample, and no file for another with its key to find."""
        with self.home.changing_jobs():
            if earlier := self.queue.with_key(job.key):
                return earlier
            self.home.drop_job_files(job.key)  # of a daemon that was killed right here
            self.home.keep_job_files(files, job.key)
            if job.model not in BUILTIN_MODELS:
                self.home.keep_model(upload, Path(job.model))
            try:
                return self.queue.add(job, self.settings.max_queue)
            except (QueueFullError, LogDiskError):
                self._drop_files(job)
                raise

    def submit(self, submission: Submission) -> QueuedJob:
        """Once it returns, the job and its files are on the disk."""
        if earlier := self.queue.with_key(submission.key):
            return self.as_clients_see(earlier)
        self.require_room()
        with self.home.scratch() as files, self.home.scratch() as upload:
            options = self._settled(submission, files)
            place = self._place(options.choices_in(files))
            inputs = submission.uploads.get("inputs")
            sample = store(inputs, files, SAMPLE) if inputs else None
            model, inspected = self._inspected_model(submission, options, upload, sample)
            job = QueuedJob(
                submission.key,
                submission.name,
                inspected.options.to_json(),
                submission.budget,
                home=self.home.id,
                model=model,
            )
            wanted = inspected.model_sha256, inspected.options, submission.budget
            if place and (run := answering_run(self.log, *wanted, place)):
                run = self.log.start_run(replace(run, model=model))
                job = replace(job, state=State.DONE, run=run.id)
            job = self._enqueue(job, files, upload)
        self.scheduler.wake()
        return self.as_clients_see(job)

    def job(self, number: int) -> QueuedJob:
        if (job := self.queue.get(number)) is None:
            raise NotFoundError(f"there is no job {number}")
        return self.as_clients_see(job)

    def jobs(self, limit: int, before: int) -> list[QueuedJob]:
        return [self.as_clients_see(job) for job in self.queue.latest(limit, before)]

    def cancel(self, number: int) -> QueuedJob:
        self.queue.update(number, UNFINISHED, state=State.CANCELLED)
        if (job := self.job(number)).state != State.CANCELLED:
            raise GfxtuneError(f"job {number} is {job.state} already")
        self.scheduler.tick()
        return job

    def resume(self, number: int, more: Budget) -> QueuedJob:
        if (job := self.job(number)).state in UNFINISHED:
            raise GfxtuneError(f"job {number} is still {job.state}")
        self.scheduler.record_outcomes()
        self.require_room()
        require_intact_options(self.log, job.options, f"job {number}")
        budget = extended(job.budget, (0, job.budget.seconds or 0), more)
        if job.run is not None:
            run = self.log.run(job.run)
            left = extended(run.budget, self.log.spent(run), more)
            self.log.update_run(replace(run, budget=left, stopped=None))
        self.queue.update(
            number, FINISHED, state=State.QUEUED, error=None, **budget_columns(budget)
        )
        self.scheduler.wake()
        return self.job(number)

    def delete(self, number: int) -> None:
        """With its files. Its trials stay in the log, where later jobs reuse them."""
        self.scheduler.record_outcomes()
        with self.home.changing_jobs():
            job = self.job(number)
            if job.home != self.home.id:
                raise GfxtuneError(f"the files of job {number} are with the daemon that took it")
            # A damaged job has no options, and counts as failed whatever state its row has.
            if not self.queue.delete(number, FINISHED if job.options else tuple(State)):
                raise GfxtuneError(f"job {number} has not ended: cancel it first")
            self._drop_files(job)

    def kernels(self, sha256: str, gpu: Gpu) -> list[inspection.KernelReport]:
        stored = self.log.binary(sha256)
        return self._inspector.call(
            inspection.describe_kernels, stored, gpu, deadline_s=INSPECTION_DEADLINE_S
        )

    @contextmanager
    def zipped_bundle(self, number: int) -> Iterator[Path]:
        run = self.log.run(number)
        job = self.queue.of_runs([number]).get(number)
        if job and job.state in UNFINISHED and len(self.log.winners(run)) < len(run.tasks):
            raise GfxtuneError(f"job {job.id} has no result for some tasks yet")
        name = job.name if job else Path(run.model).name
        if Path(run.model).is_absolute() and not Path(run.model).exists():
            if job and job.home != self.home.id:
                raise GfxtuneError(f"the model of job {job.id} is with the daemon that took it")
            raise GfxtuneError(
                f"the daemon no longer has {name}, the model of run {number}:"
                " submit it again, which reuses the log"
            )
        with self.home.scratch() as folder:
            with self._exporting, closing(self.scheduler.fresh_worker()) as worker:
                what = number, self.settings.log, folder
                try:
                    archive = worker.call(runner.zipped_bundle, *what, deadline_s=EXPORT_DEADLINE_S)
                except InputError as error:
                    raise InputError(str(error).replace(run.model, name)) from error
            yield Path(archive)


@contextmanager
def start_service(settings: Settings) -> Iterator[Service]:
    with ExitStack() as stack:
        # A read-only log can still be looked at.
        access = Access.READ if is_read_only(settings.log) else Access.WRITE
        log = stack.enter_context(using_log(settings.log, True, durable=True, access=access))
        yield Service(settings, log, stack)
