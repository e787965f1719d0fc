"""A judge compiles a candidate, checks its results and gives it a latency.

There are two. The Estimator computes the latency from the GPU's profile, and checks on the CPU.
The Measurer has a station check and time the candidate on a real GPU.
"""

import queue
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from hwparams.gpu import Gpu
from strategies.registry import STRATEGIES
from strategies.tasks.task import Task
from tuner.compiler.binary import Compiled
from tuner.compiler.pipeline import COMPILE_DEADLINE_S
from tuner.compiler.utilities import compile_eviction
from tuner.errors import GfxtuneError
from tuner.job.worker_side import check_candidate, compile_and_estimate
from tuner.measure.station import LostGpuError, Posting, Station
from tuner.measure.timing import Eviction
from tuner.search.candidates import Candidate
from tuner.workers import Workers

MEASURE_DEADLINE_S = 20
_HOST_FLOPS_PER_S = 1e9


def _reference_s(task: Task) -> float:
    """A generous allowance for the task's inputs and reference."""
    return (task.flops + 50 * sum(b.bytes for b in task.buffers.values())) / _HOST_FLOPS_PER_S


@dataclass(frozen=True)
class Verdict:
    compiled: Compiled
    latency_us: float
    checked: bool


class Judge(Protocol):
    def __call__(self, task: Task, candidate: Candidate, best_us: float) -> Verdict:
        """Any thread may call. What beats `best_us` is checked; a failure is a TrialError."""


@dataclass(frozen=True)
class Estimator:
    gpu: Gpu
    compilers: Workers

    def __call__(self, task: Task, candidate: Candidate, best_us: float) -> Verdict:
        what = task, self.gpu, candidate
        call = self.compilers.call
        compiled, latency_us = call(compile_and_estimate, *what, deadline_s=COMPILE_DEADLINE_S)
        if latency_us < best_us:
            call(
                check_candidate, *what, compiled, deadline_s=COMPILE_DEADLINE_S + _reference_s(task)
            )
        return Verdict(compiled, latency_us, checked=latency_us < best_us)


class Measurer:
    """Shares the candidates among identical GPUs, and goes on while any of them answers."""

    def __init__(
        self,
        postings: Sequence[Posting],
        gpu: Gpu,
        evicted_bytes: int,
        compilers: Workers,
        tasks: dict[Task, int],
    ) -> None:
        self.gpu = gpu
        self.compilers = compilers
        eviction = None
        if evicted_bytes:
            kernel = compilers.call(
                compile_eviction, gpu, evicted_bytes, deadline_s=COMPILE_DEADLINE_S
            )
            eviction = Eviction(kernel, evicted_bytes)
        self._idle = queue.SimpleQueue[Station | LostGpuError]()
        for station, device in postings:
            station.assign(device, eviction, tasks)
            self._idle.put(station)
        self._alive = len(postings)
        self._counting = threading.Lock()
        self._known_us: dict[tuple[Task, str], float] = {}

    def _lose_one(self, error: LostGpuError) -> None:
        with self._counting:
            self._alive -= 1
            if not self._alive:
                self._idle.put(error)

    def __call__(self, task: Task, candidate: Candidate, best_us: float) -> Verdict:
        compiled, estimate_us = self.compilers.call(
            compile_and_estimate, task, self.gpu, candidate, deadline_s=COMPILE_DEADLINE_S
        )
        weights = STRATEGIES[candidate.strategy].weights(task, self.gpu, candidate.knobs)
        # Different knobs may give the same code, which is timed once.
        key = task, compiled.sha256 + repr(weights)
        what = task, weights, compiled, estimate_us, best_us
        deadline_s = MEASURE_DEADLINE_S + _reference_s(task) + estimate_us * 1e-3
        while key not in self._known_us:
            station = self._idle.get()
            is_lost = False
            try:
                if isinstance(station, LostGpuError):
                    raise GfxtuneError(str(station))
                if key not in self._known_us:
                    self._known_us[key] = station.measure(what, deadline_s)
            except LostGpuError as error:
                is_lost = True
                self._lose_one(error)
            finally:
                if not is_lost:
                    self._idle.put(station)
        return Verdict(compiled, self._known_us[key], checked=True)
