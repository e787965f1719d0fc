"""A job's workers on a Ray cluster. Each is the same process as on one machine, behind Ray's."""

import logging
import pickle
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any, cast
from urllib.parse import urlsplit

from gfxtune_runtime.devices import NoDeviceError, parse_device
from strategies.tasks.task import Task
from tuner.compiler.identity import compiler_identity
from tuner.errors import GfxtuneError, InputError
from tuner.job.crew import Crew
from tuner.measure.devices import Device, choose_devices
from tuner.measure.station import LocalStation, LostGpuError, Posting
from tuner.measure.timing import Eviction
from tuner.workers import ClosedError, Outcome, Result, Worker, outcome_of

try:
    import ray
    from ray.exceptions import RayActorError, RayError
except ImportError as error:
    raise InputError("--ray needs the extra gfxtune[ray]") from error

MAX_COMPILERS = 256
PATIENCE_S = 60
"""For a cluster with no CPU left, or a GPU that does not report."""


@cache
def _compiler() -> Worker:
    return Worker(["tuner.job.worker_side"], single_threaded=True)


def _unpack_and_call(identity: str, packed: bytes) -> Any:
    if compiler_identity() != identity:
        raise GfxtuneError(
            f"{socket.gethostname()} has another gfxtune ({compiler_identity()}) than this"
            f" machine ({identity}): install the same on every node"
        )
    function, args = pickle.loads(packed)
    return function(*args)


def _compile(identity: str, packed: bytes, deadline_s: float) -> Outcome:
    """The call stays packed on its way through, so that Ray's own process needs no TVM."""
    return outcome_of(
        lambda: _compiler().call(_unpack_and_call, identity, packed, deadline_s=deadline_s)
    )


class _Host:
    """An actor that holds one GPU."""

    def __init__(self) -> None:
        self._station = LocalStation()

    def do(self, method: str, *args: Any) -> Outcome:
        return outcome_of(lambda: getattr(self._station, method)(*args))


class _Cluster:
    def __init__(self) -> None:
        self.size = min(int(ray.cluster_resources().get("CPU", 0)), MAX_COMPILERS)
        if not self.size:
            raise InputError("the Ray cluster has no CPU to compile on")
        # Ray runs a call again, elsewhere, if its node dies.
        self._compile = ray.remote(num_cpus=1, max_retries=-1)(_compile)
        self._closed = False
        self._in_ray = threading.Condition()
        self._callers = 0

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Ray must not be shut down under a thread, which would connect anew or crash."""
        with self._in_ray:
            if self._closed:
                raise ClosedError
            self._callers += 1
        try:
            yield
        finally:
            with self._in_ray:
                self._callers -= 1
                self._in_ray.notify_all()

    def result(self, method: Any, *args: Any) -> Any:
        with self._connected():
            reference = method.remote(*args)
            give_up = time.monotonic() + PATIENCE_S
            while not ray.wait([reference], timeout=0.2)[0]:
                if self._closed:
                    raise ClosedError
                if time.monotonic() > give_up:
                    if not ray.cluster_resources().get("CPU"):
                        raise GfxtuneError("the Ray cluster has no CPU left; the log is intact")
                    give_up += PATIENCE_S
            try:
                result, error = ray.get(reference)
            except RayActorError as lost:
                raise LostGpuError("the cluster has lost its last GPU; the log is intact") from lost
            except RayError as failure:
                reason = str(failure).strip().rpartition("\n")[2]
                raise GfxtuneError(f"Ray failed; is gfxtune on each node? {reason}") from failure
        if error is not None:
            raise error
        return result

    def call(self, function: Callable[..., Result], *args: Any, deadline_s: float) -> Result:
        packed = pickle.dumps((function, args))
        return cast(Result, self.result(self._compile, compiler_identity(), packed, deadline_s))

    def post(self, spec: str | None) -> list[Posting]:
        backend, which = parse_device(spec)
        if not ray.cluster_resources().get("GPU"):
            raise NoDeviceError(
                "the Ray cluster counts no GPU: Ray finds AMD's only if the package amdsmi is"
                " installed, so start each node with `ray start --num-gpus N`"
            )
        host = ray.remote(num_cpus=0, num_gpus=1)(_Host)
        hosts = [host.remote() for _ in range(int(ray.available_resources().get("GPU", 0)))]
        asked = {each.do.remote("find", backend): each for each in hosts}  # type: ignore[attr-defined]
        answered = (
            ray.wait(list(asked), num_returns=len(asked), timeout=PATIENCE_S)[0] if asked else []
        )
        found = []
        reason = "none is free"
        for reference in answered:
            with suppress(RayError):
                devices, error = ray.get(reference)
                found += [(asked[reference], device) for device in devices or []]
                reason = str(error or reason)
        if not found:
            raise NoDeviceError(f"the Ray cluster has no GPU for {backend}: {reason}")
        # Ray shows each host its GPU as the first, so here they go by their place in the cluster.
        numbered = [replace(device, index=place) for place, (_, device) in enumerate(found)]
        chosen = [found[device.index] for device in choose_devices(which or "all", numbered)]
        # Ray frees the other GPUs as their handles go.
        return [Posting(_Station(self, holder), device) for holder, device in chosen]

    def close(self) -> None:
        with self._in_ray:
            self._closed = True
            self._in_ray.wait_for(lambda: not self._callers)


class _Station:
    def __init__(self, cluster: _Cluster, host: Any) -> None:
        self._cluster, self._host = cluster, host

    def assign(self, device: Device, eviction: Eviction | None, tasks: dict[Task, int]) -> None:
        self._host.do.remote("assign", device, eviction, tasks)

    def measure(self, what: tuple[Any, ...], deadline_s: float) -> float:
        return float(self._cluster.result(self._host.do, "measure", what, deadline_s))


def _require_listener(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not url.hostname or not url.port:
            raise ValueError("give HOST:PORT, or auto")
        socket.create_connection((url.hostname, url.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Ray cluster at {address}: {error}") from error


@contextmanager
def cluster_crew(address: str) -> Iterator[Crew]:
    if address != "auto":
        _require_listener(address)
    try:
        connection = ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error
    with connection:
        cluster = _Cluster()
        try:
            yield Crew(cluster, cluster.post)
        finally:
            cluster.close()
