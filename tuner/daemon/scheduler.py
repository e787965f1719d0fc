"""Starts queued jobs as their GPUs come free, and stops those that are cancelled."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

from logs.database import LogError
from logs.jobs import UNFINISHED, Queue, QueuedJob, State
from tuner.daemon import runner
from tuner.daemon.home import Home
from tuner.errors import GfxtuneError
from tuner.workers import ClosedError, Worker

POLL_S = 0.5
"""For what another daemon on the same log has changed."""
_logger = logging.getLogger("gfxtune")


@dataclass(frozen=True)
class _Running:
    worker: Worker
    resources: set[str]
    thread: threading.Thread


@dataclass(frozen=True)
class _Outcome:
    state: State
    error: str | None = None


class Scheduler:
    def __init__(
        self,
        queue: Queue,
        home: Home,
        location: str,
        ray: str | None,
        resources_of: Callable[[QueuedJob], set[str]],
    ) -> None:
        self._queue = queue
        self._home = home
        self._location = location
        self._ray = ray
        self._resources_of = resources_of
        self._running: dict[int, _Running] = {}
        self._unrecorded: dict[int, tuple[_Outcome, ExitStack]] = {}
        """Of jobs that have ended, with their claims, until the log has taken it."""
        self._trouble: str | None = None
        self._spare: Worker | None = None
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._loop, name="scheduler")
        self._thread.start()

    @property
    def busy(self) -> dict[str, int]:
        """The job on each resource."""
        return {name: job for job, run in list(self._running.items()) for name in run.resources}

    def as_it_stands(self, job: QueuedJob) -> QueuedJob:
        """With what the log cannot say while it cannot be written, as on a full disk."""
        if job.state == State.RUNNING and (ended := self._unrecorded.get(job.id)):
            outcome, _ = ended
            return replace(job, state=outcome.state, error=outcome.error)
        if job.state in UNFINISHED and (trouble := self._trouble):
            return replace(job, notes=[*job.notes, trouble])
        return job

    def record_outcomes(self) -> None:
        with self._lock:
            for number, (outcome, claim) in list(self._unrecorded.items()):
                changes = {"state": outcome.state, "error": outcome.error}
                if self._queue.update(number, [State.RUNNING], **changes):
                    _logger.info("job %d is %s", number, outcome.state)
                del self._unrecorded[number]
                claim.close()

    def wake(self) -> None:
        self._wake.set()

    def fresh_worker(self) -> Worker:
        """For one use. While there is no work, one waits with its imports done."""
        with self._lock:
            worker, self._spare = self._spare, None
        return worker or Worker(runner.PRELOAD, single_threaded=False)

    def _loop(self) -> None:
        while not self._is_closed:
            self._wake.clear()
            try:
                self.tick()
                self._trouble = None
            except (LogError, OSError) as error:
                if (trouble := f"the queue is held up: {error}") != self._trouble:
                    _logger.warning(trouble)
                self._trouble = trouble
            self._wake.wait(POLL_S)

    def tick(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            jobs = {job.id: job for job in self._queue.unfinished(self._home.id)}
            for number, running in self._running.items():
                if number not in jobs or jobs[number].state != State.RUNNING:
                    running.worker.close()
            self.record_outcomes()
            spoken_for = set(self.busy)
            for job in jobs.values():
                resources = self._resources_of(job)
                # One that waits keeps its place: later jobs do not take its GPUs.
                is_due = job.id not in self._running and not resources & spoken_for
                if not is_due or self._start(job, resources):
                    spoken_for |= resources
            if not self._running and self._spare is None:
                self._spare = self.fresh_worker()

    def _start(self, job: QueuedJob, resources: set[str]) -> bool:
        """A job that is marked as running, but that nobody holds, has lost its daemon."""
        if (claim := self._home.claim(job.key)) is None:
            return False
        with ExitStack() as unless_started:
            unless_started.enter_context(claim)
            if not self._queue.update(job.id, UNFINISHED, state=State.RUNNING):
                return False
            worker = self.fresh_worker()
            unless_started.pop_all()
        thread = threading.Thread(target=self._see_through, args=(job.id, worker, claim))
        self._running[job.id] = _Running(worker, resources, thread)
        thread.start()
        return True

    def _outcome(self, number: int, worker: Worker) -> _Outcome:
        if (job := self._queue.get(number)) is None:  # cancelled and deleted just now
            return _Outcome(State.CANCELLED)
        folder = self._home.job_folder(job.key)
        try:
            worker.call(runner.run_job, job, folder, self._location, self._ray, deadline_s=None)
        except ClosedError:
            return _Outcome(State.QUEUED)
        except GfxtuneError as error:
            return _Outcome(State.FAILED, str(error).replace("\0", ""))
        return _Outcome(State.DONE)

    def _see_through(self, number: int, worker: Worker, claim: ExitStack) -> None:
        outcome = _Outcome(State.QUEUED)  # If the log cannot be read, it is taken up again.
        try:
            with closing(worker), suppress(LogError):
                _logger.info("job %d is running", number)
                outcome = self._outcome(number, worker)
        finally:
            with self._lock, suppress(LogError):
                self._unrecorded[number] = outcome, claim
                del self._running[number]
                self.record_outcomes()
            self.wake()

    def close(self) -> None:
        """Running jobs go back to the queue."""
        with self._lock:
            self._is_closed = True
            running = list(self._running.values())
        self.wake()
        self._thread.join()
        for each in running:
            each.worker.close()
            each.thread.join()
        for _, claim in self._unrecorded.values():
            claim.close()
        if self._spare:
            self._spare.close()
