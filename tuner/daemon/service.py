"""All that the daemon does, without HTTP. Any thread may call."""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO

from gfxtune_runtime.devices import NoDeviceError, parse_device
from hwparams.gpu import Gpu
from hwparams.products import UnknownGpuError, find_product
from logs.database import Access, DamagedLogError, LogDiskError, is_read_only
from logs.jobs import FINISHED, UNFINISHED, Queue, QueuedJob, QueueFullError, State
from logs.records import Budget
from logs.store import Log
from tuner.daemon import inspection, runner
from tuner.daemon.home import MODEL, ROCMINFO, SAMPLE, SCHEDULES, Home, store
from tuner.daemon.reuse import answering_run
from tuner.daemon.scheduler import Scheduler
from tuner.errors import GfxtuneError, InputError, TrialError, writing
from tuner.exporting.schedules import read_schedules
from tuner.frontend.builtin import BUILTIN_MODELS
from tuner.job.options import Options, extended, resolve_target
from tuner.job.report import using_log
from tuner.job.stored import stored_options
from tuner.measure.devices import Device, choose_devices
from tuner.workers import Pool

INSPECTION_DEADLINE_S, EXPORT_DEADLINE_S = 300, 3600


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
    options: Options
    budget: Budget
    model: IO[bytes] | None = None
    weights: Sequence[tuple[str, IO[bytes]]] = ()
    rocminfo: IO[bytes] | None = None
    schedules: IO[bytes] | None = None
    inputs: IO[bytes] | None = None
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class Service:
    def __init__(self, settings: Settings, log: Log, stack: ExitStack) -> None:
        self.settings, self.log, self.queue = settings, log, Queue(log)
        with writing(f"the daemon's folder {settings.folder}"):
            self.home = Home(settings.folder)
        self._exporting = threading.Lock()
        self._enqueuing = threading.Lock()
        self._inspector = stack.enter_context(closing(Pool(1, ["tuner.daemon.inspection"])))
        self.devices = self._inspector.call(
            inspection.all_devices, deadline_s=INSPECTION_DEADLINE_S
        )
        scheduler = Scheduler(self.queue, self.home, settings.log, settings.ray, self._resources)
        self.scheduler = stack.enter_context(closing(scheduler))

    def _devices_for(self, options: Options) -> list[Device]:
        backend, which = parse_device(options.device)
        if not (devices := [device for device in self.devices if device.backend == backend]):
            raise NoDeviceError(f"the daemon has no {backend} GPU: a job with a target needs none")
        return choose_devices(which, devices)

    def _resources(self, job: QueuedJob) -> set[str]:
        """An estimate takes every core. So does a job whose GPU has gone, or whose options are
        damaged, for as long as it takes to fail."""
        try:
            options = stored_options(self.log, job.options, f"job {job.id}")
            if options.device is None:
                return {"cpu"}
            return {"cluster"} if self.settings.ray else set(map(str, self._devices_for(options)))
        except (GfxtuneError, DamagedLogError):
            return {"cpu"}

    def _settled(self, request: Submission, files: Path) -> tuple[Options, Gpu | Device | None]:
        """The options with their defaults, and what the job is for, if that is known here."""
        options = request.options
        if options.target is not None:
            try:
                find_product(options.target)  # so that it is never taken for a path
            except UnknownGpuError as error:
                raise InputError(str(error)) from error
        if request.rocminfo:
            store(request.rocminfo, files, ROCMINFO)
            options = replace(options, target=ROCMINFO)
        if request.schedules:
            schedules = read_schedules(store(request.schedules, files, SCHEDULES))
            options = schedules.completing(options) if request.budget == Budget() else options
            options = replace(options, schedules=SCHEDULES)
        if (target := runner.with_files(options, files).target) is not None:
            options.capped(gpu := resolve_target(target))
            return options, gpu
        backend, which = parse_device(options.device)
        options = replace(options, device=f"{backend}:{which or 'all'}")
        return options, None if self.settings.ray else self._devices_for(options)[0]

    def _stored_model(
        self, request: Submission, options: Options, scratch: Path, sample: Path | None
    ) -> tuple[str, inspection.Inspected]:
        """Its source, and what a look at it showed."""
        source = request.name
        if request.model:
            source = str(store(request.model, scratch, MODEL))
            for name, content in request.weights:
                store(content, scratch, name)
        elif source not in BUILTIN_MODELS:
            raise InputError(f"upload a model, or name one of {', '.join(BUILTIN_MODELS)}")
        try:
            inspected = self._inspector.call(
                inspection.inspect_job,
                *(source, request.name, options, sample),
                deadline_s=INSPECTION_DEADLINE_S,
            )
        except TrialError as error:
            raise InputError(f"cannot read {request.name}: {error}") from error
        if request.model:
            source = str(self.home.keep_model(scratch, inspected.model_sha256))
        return source, inspected

    def require_room(self) -> None:
        if len(self.queue.unfinished(self.home.id)) >= self.settings.max_queue:
            raise QueueFullError

    def _enqueue(self, job: QueuedJob, files: Path) -> QueuedJob:
        """A request that failed leaves no sample, and no file for another with its key to find."""
        with self._enqueuing:
            if earlier := self.queue.with_key(job.key):
                return earlier
            self.home.drop_job_files(job.key)  # of a daemon that was killed right here
            self.home.keep_job_files(files, job.key)
            try:
                return self.queue.add(job, self.settings.max_queue)
            except (QueueFullError, LogDiskError):
                self.home.drop_job_files(job.key)
                raise

    def submit(self, request: Submission) -> QueuedJob:
        """Once it returns, the job and its files are on the disk."""
        if earlier := self.queue.with_key(request.key):
            return earlier
        self.require_room()
        with self.home.scratch() as files, self.home.scratch() as upload:
            options, place = self._settled(request, files)
            sample = store(request.inputs, files, SAMPLE) if request.inputs else None
            model, inspected = self._stored_model(request, options, upload, sample)
            job = QueuedJob(
                request.key,
                request.name,
                asdict(inspected.options),
                request.budget,
                home=self.home.id,
                model=model,
            )
            wanted = inspected.model_sha256, inspected.options, request.budget
            if place and (run := answering_run(self.log, *wanted, place)):
                run = self.log.start_run(replace(run, model=model))
                job = replace(job, state=State.DONE, run=run.id)
            job = self._enqueue(job, files)
        self.scheduler.wake()
        return job

    def job(self, number: int) -> QueuedJob:
        if (job := self.queue.get(number)) is None:
            raise NotFoundError(f"there is no job {number}")
        return self.scheduler.as_it_stands(job)

    def jobs(self, limit: int, before: int) -> list[QueuedJob]:
        return [self.scheduler.as_it_stands(job) for job in self.queue.latest(limit, before)]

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
        stored_options(self.log, job.options, f"job {number}")
        budget = extended(job.budget, (0, job.budget.seconds or 0), more)
        if job.run is not None:
            run = self.log.run(job.run)
            left = extended(run.budget, self.log.spent(run), more)
            self.log.update_run(replace(run, budget=left, stopped=None))
        limits = {"budget_trials": budget.trials, "budget_s": budget.seconds}
        self.queue.update(number, FINISHED, state=State.QUEUED, error=None, **limits)
        self.scheduler.wake()
        return self.job(number)

    def kernels(self, sha256: str, gpu: Gpu) -> list[inspection.KernelReport]:
        stored = self.log.binary(sha256)
        return self._inspector.call(
            inspection.describe_kernels, stored, gpu, deadline_s=INSPECTION_DEADLINE_S
        )

    @contextmanager
    def zipped_bundle(self, number: int) -> Iterator[Path]:
        run, job = self.log.run(number), self.queue.of_runs([number]).get(number)
        if job and job.state in UNFINISHED and len(self.log.winners(run)) < len(run.tasks):
            raise GfxtuneError(f"job {job.id} has no result for some tasks yet")
        is_here = run.model in BUILTIN_MODELS or Path(run.model).exists()
        if job and job.home != self.home.id and not is_here:
            raise GfxtuneError(f"the model of job {job.id} is with the daemon that took it")
        with self.home.scratch() as folder:
            with self._exporting, closing(self.scheduler.fresh_worker()) as worker:
                what = number, self.settings.log, folder
                archive = worker.call(runner.zipped_bundle, *what, deadline_s=EXPORT_DEADLINE_S)
            yield Path(archive)


@contextmanager
def start_service(settings: Settings) -> Iterator[Service]:
    with ExitStack() as stack:
        # A read-only log can still be looked at.
        access = Access.READ if is_read_only(settings.log) else Access.WRITE
        log = stack.enter_context(using_log(settings.log, True, durable=True, access=access))
        yield Service(settings, log, stack)
