"""Starts queued jobs as their GPUs come free, and stops those that are cancelled."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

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


class Scheduler:
    def __init__(
        self,
        queue: Queue,
        home: Home,
        location: str,
        ray: str | None,
        resources_of: Callable[[QueuedJob], set[str]],
    ) -> None:
        self._queue, self._home, self._resources_of = queue, home, resources_of
        self._place = location, ray
        self._running: dict[int, _Running] = {}
        self._spare: Worker | None = None
        self._lock, self._wake, self._is_closed = threading.RLock(), threading.Event(), False
        self._thread = threading.Thread(target=self._loop, name="scheduler")
        self._thread.start()

    @property
    def busy(self) -> dict[str, int]:
        """The job on each resource."""
        return {name: job for job, run in list(self._running.items()) for name in run.resources}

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
            except (LogError, OSError) as error:
                _logger.warning("cannot look at the queue: %s", error)
            self._wake.wait(POLL_S)

    def tick(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            jobs = {job.id: job for job in self._queue.unfinished(self._home.id)}
            for number, running in self._running.items():
                if number not in jobs or jobs[number].state != State.RUNNING:
                    running.worker.close()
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
        if not self._queue.update(job.id, UNFINISHED, state=State.RUNNING):
            claim.close()
            return False
        worker = self.fresh_worker()
        thread = threading.Thread(target=self._see_through, args=(job.id, worker, claim))
        self._running[job.id] = _Running(worker, resources, thread)
        thread.start()
        return True

    def _outcome(self, number: int, worker: Worker) -> tuple[State, str | None]:
        job = self._queue.get(number)
        assert job is not None
        folder = self._home.job_folder(job.key)
        try:
            worker.call(runner.run_job, job, folder, *self._place, deadline_s=None)
        except ClosedError:
            return State.QUEUED, None
        except GfxtuneError as error:
            return State.FAILED, str(error).replace(job.model, job.name).replace("\0", "")
        return State.DONE, None

    def _see_through(self, number: int, worker: Worker, claim: ExitStack) -> None:
        try:
            # If the log cannot take the outcome, the job is simply taken up again.
            with claim, closing(worker), suppress(LogError):
                _logger.info("job %d is running", number)
                state, error = self._outcome(number, worker)
                if self._queue.update(number, [State.RUNNING], state=state, error=error):
                    _logger.info("job %d is %s", number, state)
        finally:
            with self._lock:
                del self._running[number]
            self.wake()

    def close(self) -> None:
        """Running jobs go back to the queue."""
        with self._lock:
            self._is_closed, running = True, list(self._running.values())
        self.wake()
        self._thread.join()
        for each in running:
            each.worker.close()
            each.thread.join()
        if self._spare:
            self._spare.close()
