"""In-order work on one GPU: memory, copies, launches, graphs and timing."""

import ctypes
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_float, c_size_t
from ctypes import c_void_p as pointer
from functools import cached_property, partial
from typing import Any

import numpy as np

from gfxtune_runtime.driver import Driver, DriverError
from gfxtune_runtime.dtypes import Array

ALIGNMENT = 256
"""Of buffers that share an allocation."""
NOT_READY = 600
_NO_GRAPHS = (801, 900, 901)
"""Not supported, capture not supported, and capture invalidated."""
_NON_BLOCKING = 1
_THREAD_LOCAL = 1
_DISABLE_TIMING = 2
_DELAY_FILLS = (0, 1, 4, 32)
"""Ever longer delays before a sample, in fills of a spare buffer. A fill keeps the GPU busy for
longer than it takes to enqueue, which short kernels do not, however many of them there are."""
_FILL_BYTES = 128 << 20

Work = Callable[[], None]
"""Puts something on the stream, and returns without waiting for it."""


class Stream:
    """What it makes lives until `close`, or to the end of a `scope`."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver = driver
        self.index = index
        self.has_graphs = True
        self._is_stuck = False
        driver.select(index)
        self._scopes = [ExitStack()]
        self.handle = self._own("stream", "destroy_stream", _NON_BLOCKING)

    def _own(self, make: str, destroy: str, *args: Any) -> int:
        handle = self.driver.make(make, *args)
        self._scopes[-1].callback(self.driver.functions[destroy], handle)
        return handle

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append(ExitStack())
        try:
            yield
        finally:
            self._free(self._scopes.pop())

    def close(self) -> None:
        self._free(self._scopes[0])

    def _free(self, owned: ExitStack) -> None:
        # Freeing waits for the GPU, with no deadline.
        if not self._is_stuck:
            owned.close()

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self.driver.call("memory", byref(free), byref(total))
        return free.value

    def allocate(self, size: int) -> int:
        return self._own("allocate", "free", max(size, 1))

    def pinned(self, size: int) -> Array:
        """Host bytes for copies. What a download brings is there only after a `wait`."""
        address = self._own("pin", "unpin", max(size, 1), self.driver.pinned_flags)
        return np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(address))

    def upload(self, address: int, pinned: Array) -> Work:
        return partial(
            self.driver.call, "upload", address, pinned.ctypes.data, pinned.nbytes, self.handle
        )

    def download(self, pinned: Array, address: int) -> Work:
        return partial(
            self.driver.call, "download", pinned.ctypes.data, address, pinned.nbytes, self.handle
        )

    def put(self, address: int, array: Array, staging: Array, deadline_s: float = math.inf) -> None:
        """Copies any array to the GPU through pinned `staging`, and waits."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, data.size, staging.size):
            part = data[start : start + staging.size]
            staging[: part.size] = part
            self.upload(address + start, staging[: part.size])()
            self.wait(deadline_s)

    def load(self, code: bytes, kernel: str, dynamic_lds_bytes: int = 0) -> int:
        # The runtime may go on reading the image after it has loaded it.
        self._scopes[-1].callback(len, code)
        function = self.driver.make("function", self._own("load", "unload", code), kernel.encode())
        if dynamic_lds_bytes:
            self.driver.allow_dynamic_lds(function, dynamic_lds_bytes)
        return function

    def launcher(
        self, function: int, workgroups: int, threads: int, lds: int, addresses: Sequence[int]
    ) -> Work:
        values = (pointer * len(addresses))(*addresses)
        first = ctypes.addressof(values)
        parameters = (pointer * len(addresses))(*range(first, first + 8 * len(addresses), 8))
        vars(parameters)["values"] = values  # keeps them alive
        shape = workgroups, 1, 1, threads, 1, 1, lds
        return partial(self.driver.call, "launch", function, *shape, self.handle, parameters, None)

    def graph(self, work: Sequence[Work]) -> Work:
        """All of `work` in one call; as plain launches where the device has no graphs."""
        driver = self.driver
        graph = pointer()
        try:
            driver.call("begin_capture", self.handle, _THREAD_LOCAL)
            try:
                in_order(work)()
            finally:
                driver.call("end_capture", self.handle, byref(graph))
            self._scopes[-1].callback(driver.functions["destroy_graph"], graph)
            replay = self._own("instantiate", "destroy_replay", graph, 0)
        except DriverError as error:
            if error.code not in _NO_GRAPHS:
                raise
            self.has_graphs = False
            return in_order(work)
        return partial(driver.call, "replay", replay, self.handle)

    def event(self) -> int:
        """One to `record` and `wait_for`; it keeps no time."""
        return self._own("event", "destroy_event", _DISABLE_TIMING)

    def record(self, event: int) -> None:
        self.driver.call("record", event, self.handle)

    def _is_done(self, query: str, handle: int) -> bool:
        code: int = self.driver.functions[query](handle)
        if code not in (0, NOT_READY):
            self.driver.fail(query, code)
        return code == 0

    def _poll(self, query: str, handle: int, deadline_s: float) -> None:
        """HIP's blocking calls can return milliseconds late, and have no deadline."""
        give_up = time.monotonic() + deadline_s
        while True:
            # The clock is read first, or a host that was suspended would blame the GPU.
            is_overdue = time.monotonic() > give_up
            if self._is_done(query, handle):
                return
            if is_overdue:
                self._is_stuck = True
                raise DriverError(f"the GPU has not finished after {deadline_s} s")

    def wait(self, deadline_s: float = math.inf) -> None:
        """Until all work has ended, and the host can see what it wrote."""
        self._poll("query", self.handle, deadline_s)

    def wait_for(self, event: int, deadline_s: float) -> None:
        """The same, for the work before the event's latest `record`."""
        self._poll("query_event", event, deadline_s)

    @cached_property
    def _fill(self) -> Work:
        size = max(min(_FILL_BYTES, self.free_bytes() // 4), 1)
        spare = self.driver.make("allocate", size)
        self._scopes[0].callback(self.driver.functions["free"], spare)
        return partial(self.driver.call, "fill", spare, 0, size, self.handle)

    def _timing_event(self) -> int:
        return self._own("event", "destroy_event", self.driver.timing_event_flags)

    def time_us(self, work: Work, lead_in: Work, samples: int) -> list[float]:
        """Times `work` between device events. `lead_in` runs just before, to set the caches.

        If the GPU reaches a sample's start before the host has enqueued its end, it may have waited
        for the host: through ROCm 6.3, that dispatches even a graph's kernels one by one. The
        sample is then taken again behind a longer delay, for as long as there is one to try.
        """
        elapsed_ms = c_float()
        times = []
        delays = list(_DELAY_FILLS)
        with self.scope():
            pairs = [(self._timing_event(), self._timing_event()) for _ in range(samples)]
            for start, stop in pairs:
                while True:
                    for _ in range(delays[0] if delays else 0):
                        self._fill()
                    lead_in()
                    self.record(start)
                    work()
                    self.record(stop)
                    if not delays or not self._is_done("query_event", start):
                        break
                    del delays[0]
            self.wait()
            for start, stop in pairs:
                self.driver.call("elapsed", byref(elapsed_ms), start, stop)
                times.append(elapsed_ms.value * 1000)
        return times


def in_order(work: Sequence[Work]) -> Work:
    def enqueue() -> None:
        for step in work:
            step()

    return enqueue
