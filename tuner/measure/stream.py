"""In-order work on one GPU: memory, copies, launches, graphs and timing."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_float, c_size_t
from ctypes import c_void_p as pointer
from functools import partial
from typing import Any

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.measure.driver import Driver, DriverError

ALIGNMENT = 256
"""Of buffers that share an allocation."""
NOT_READY = 600
_NO_GRAPHS = (801, 900, 901)
_NON_BLOCKING = _THREAD_LOCAL = 1

Work = Callable[[], None]
"""Puts something on the stream, and returns without waiting for it."""


class Stream:
    """What it makes lives until `close`, or to the end of a `scope`."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self.index, self.has_graphs = driver, index, True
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
            self._scopes.pop().close()

    def close(self) -> None:
        self._scopes[0].close()

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self.driver.call("memory", byref(free), byref(total))
        return free.value

    def allocate(self, size: int) -> int:
        return self._own("allocate", "free", max(size, 1))

    def pinned(self, size: int) -> Array:
        """Host bytes that the GPU can reach, and whose changes both sides see at once."""
        address = self._own("pin", "unpin", max(size, 1), self.driver.coherent_pinned_flags)
        return np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(address))

    def upload(self, address: int, pinned: Array) -> Work:
        return partial(
            self.driver.call, "upload", address, pinned.ctypes.data, pinned.nbytes, self.handle
        )

    def download(self, pinned: Array, address: int) -> Work:
        return partial(
            self.driver.call, "download", pinned.ctypes.data, address, pinned.nbytes, self.handle
        )

    def put(self, address: int, array: Array, staging: Array) -> None:
        """Copies any array to the GPU through pinned `staging`, and waits."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, data.size, staging.size):
            part = data[start : start + staging.size]
            staging[: part.size] = part
            self.upload(address + start, staging[: part.size])()
            self.wait()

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
        driver, graph = self.driver, pointer()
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

    def is_busy(self) -> bool:
        code = self.driver.functions["query"](self.handle)
        if code not in (0, NOT_READY):
            self.driver.fail("query", code)
        return bool(code)

    def wait(self) -> None:
        """Polls, since HIP's blocking calls can return milliseconds late."""
        while self.is_busy():
            pass

    def time_us(self, work: Work, lead_in: Work, samples: int) -> list[float]:
        """Times `work` between device events. `lead_in` runs just before and keeps the GPU busy
        while the host enqueues, so that no wait for the host is counted."""
        driver, elapsed_ms, times = self.driver, c_float(), []
        with self.scope():
            pairs = [[self._own("event", "destroy_event", 0) for _ in "ab"] for _ in range(samples)]
            for start, stop in pairs:
                lead_in()
                driver.call("record", start, self.handle)
                work()
                driver.call("record", stop, self.handle)
            self.wait()
            for start, stop in pairs:
                driver.call("elapsed", byref(elapsed_ms), start, stop)
                times.append(elapsed_ms.value * 1000)
        return times


def in_order(work: Sequence[Work]) -> Work:
    def enqueue() -> None:
        for step in work:
            step()

    return enqueue
