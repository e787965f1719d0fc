"""A station is the worker process that times candidates on one GPU, one at a time.

After a fault or a hang it gets a new process, so that one bad candidate does not end the run.
"""

import time
from typing import Any, NamedTuple, Protocol

from strategies.tasks.task import Task
from tuner.errors import GfxtuneError, TrialError
from tuner.measure.devices import Device, find_devices
from tuner.measure.exclusion import sole_use
from tuner.measure.timing import Eviction, measure, open_bench
from tuner.workers import Worker

RECOVERY_S = 60
"""How long to wait for a GPU that is being reset."""


class LostGpuError(GfxtuneError):
    """It says nothing about the candidate."""


class Station(Protocol):
    """On this machine, or on a cluster's. One thread at a time may call."""

    def assign(self, device: Device, eviction: Eviction | None, tasks: dict[Task, int]) -> None:
        """Once, before `measure`."""

    def measure(self, what: tuple[Any, ...], deadline_s: float) -> float:
        """`what` is for `timing.measure`. Raises TrialError, or LostGpuError."""


class Posting(NamedTuple):
    """A station, and the GPU that it is to measure on."""

    station: Station
    device: Device


class LocalStation:
    def __init__(self) -> None:
        self._worker = Worker(["tuner.measure.timing"], single_threaded=False)
        self._is_open = False

    def find(self, spec: str | None) -> list[Device]:
        return self._worker.call(find_devices, spec, deadline_s=RECOVERY_S)

    def assign(self, device: Device, eviction: Eviction | None, tasks: dict[Task, int]) -> None:
        self._device = device
        self._eviction = eviction
        self._tasks = tasks

    def _open(self) -> None:
        """A new worker may find the GPU still being reset after the fault that ended the last."""
        give_up = time.monotonic() + RECOVERY_S
        while not self._is_open:
            try:
                self._worker.call(
                    open_bench, self._device, self._eviction, self._tasks, deadline_s=RECOVERY_S
                )
                self._is_open = True
            except GfxtuneError as error:
                self._worker.kill()
                if time.monotonic() > give_up:
                    raise LostGpuError(
                        f"the GPU {self._device} does not answer ({error}); the log is intact,"
                        " and `gfxtune resume` goes on once the GPU is back"
                    ) from error
                time.sleep(0.5)

    def measure(self, what: tuple[Any, ...], deadline_s: float) -> float:
        with sole_use(self._device):
            self._open()
            try:
                return self._worker.call(measure, *what, deadline_s=deadline_s)
            except TrialError as error:
                # After a fault every later call in that process would fail too.
                if error.cause != "wrong-result":
                    self._worker.kill()
                    self._is_open = False
                raise

    def close(self) -> None:
        self._worker.close()
