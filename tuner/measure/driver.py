"""One interface to a GPU. HIP and CUDA's driver API differ in little but their names."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong
from ctypes import c_void_p as pointer
from functools import partial
from typing import Any, ClassVar

import numpy as np

from hwparams.report import Report
from strategies.tasks.dtypes import Array
from tuner.errors import GfxtuneError

NOT_READY = 600
_NO_GRAPHS = (801, 900, 901)
_NON_BLOCKING = _THREAD_LOCAL = 1

# Our name: HIP's, CUDA's, and the parameters. Both return an error code.
FUNCTIONS: dict[str, tuple[str, str, Sequence[Any]]] = {
    "init": ("hipInit", "cuInit", [c_uint]),
    "count": ("hipGetDeviceCount", "cuDeviceGetCount", [pointer]),
    "attribute": ("hipDeviceGetAttribute", "cuDeviceGetAttribute", [pointer, c_int, c_int]),
    "bus": ("hipDeviceGetPCIBusId", "cuDeviceGetPCIBusId", [pointer, c_int, c_int]),
    "capacity": ("hipDeviceTotalMem", "cuDeviceTotalMem_v2", [pointer, c_int]),
    "allocate": ("hipMalloc", "cuMemAlloc_v2", [pointer, c_size_t]),
    "free": ("hipFree", "cuMemFree_v2", [pointer]),
    "memory": ("hipMemGetInfo", "cuMemGetInfo_v2", [pointer, pointer]),
    "pin": ("hipHostMalloc", "cuMemHostAlloc", [pointer, c_size_t, c_uint]),
    "unpin": ("hipHostFree", "cuMemFreeHost", [pointer]),
    "map": ("hipHostGetDevicePointer", "cuMemHostGetDevicePointer_v2", [pointer, pointer, c_uint]),
    "upload": ("hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2", [pointer, pointer, c_size_t, pointer]),
    "download": (
        "hipMemcpyDtoHAsync",
        "cuMemcpyDtoHAsync_v2",
        [pointer, pointer, c_size_t, pointer],
    ),
    "copy": ("hipMemcpyDtoDAsync", "cuMemcpyDtoDAsync_v2", [pointer, pointer, c_size_t, pointer]),
    "fill": ("hipMemsetD8Async", "cuMemsetD8Async", [pointer, ctypes.c_ubyte, c_size_t, pointer]),
    "load": ("hipModuleLoadData", "cuModuleLoadData", [pointer, c_char_p]),
    "unload": ("hipModuleUnload", "cuModuleUnload", [pointer]),
    "function": ("hipModuleGetFunction", "cuModuleGetFunction", [pointer, pointer, c_char_p]),
    "launch": ("hipModuleLaunchKernel", "cuLaunchKernel", [pointer, *[c_uint] * 7, *[pointer] * 3]),
    "stream": ("hipStreamCreateWithFlags", "cuStreamCreate", [pointer, c_uint]),
    "destroy_stream": ("hipStreamDestroy", "cuStreamDestroy_v2", [pointer]),
    "query": ("hipStreamQuery", "cuStreamQuery", [pointer]),
    "synchronize": ("hipStreamSynchronize", "cuStreamSynchronize", [pointer]),
    "event": ("hipEventCreateWithFlags", "cuEventCreate", [pointer, c_uint]),
    "destroy_event": ("hipEventDestroy", "cuEventDestroy_v2", [pointer]),
    "record": ("hipEventRecord", "cuEventRecord", [pointer, pointer]),
    "elapsed": ("hipEventElapsedTime", "cuEventElapsedTime", [pointer, pointer, pointer]),
    "begin_capture": ("hipStreamBeginCapture", "cuStreamBeginCapture_v2", [pointer, c_int]),
    "end_capture": ("hipStreamEndCapture", "cuStreamEndCapture", [pointer, pointer]),
    "instantiate": (
        "hipGraphInstantiateWithFlags",
        "cuGraphInstantiateWithFlags",
        [pointer, pointer, c_ulonglong],
    ),
    "replay": ("hipGraphLaunch", "cuGraphLaunch", [pointer, pointer]),
    "destroy_graph": ("hipGraphDestroy", "cuGraphDestroy", [pointer]),
    "destroy_replay": ("hipGraphExecDestroy", "cuGraphExecDestroy", [pointer]),
}
_ERRORS = {
    1: "invalid value",
    2: "out of device memory",
    100: "no device",
    101: "invalid device",
    200: "invalid code object",
    209: "the code object is for another GPU",
    500: "not found",
    700: "illegal address",
    701: "launch out of resources",
    702: "launch timed out",
    719: "launch failure",
    801: "not supported",
}

Functions = dict[str, tuple[str, Sequence[Any]]]
Work = Callable[[], None]
"""Puts something on the stream, and returns without waiting for it."""


class DriverError(GfxtuneError):
    """A call failed. After a fault on the GPU, every later one in the process will too."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class Driver(ABC):
    """A vendor's library."""

    coherent_pinned_flags: ClassVar[int]

    def __init__(self, library: ctypes.CDLL, functions: Functions):
        self.functions = {}
        for name, (symbol, parameters) in functions.items():
            if not hasattr(library, symbol):
                raise DriverError(f"{library._name} is too old: it has no {symbol}")
            self.functions[name] = library[symbol]
            self.functions[name].argtypes = parameters

    def call(self, name: str, *args: Any) -> None:
        if code := self.functions[name](*args):
            self.fail(name, code)

    def fail(self, name: str, code: int) -> None:
        meaning = _ERRORS.get(code, "error")
        raise DriverError(f"{self.functions[name].__name__} failed: {meaning} ({code})", code)

    def make(self, name: str, *args: Any) -> int:
        """Calls a function whose first parameter receives a handle or an address."""
        made = pointer()
        self.call(name, byref(made), *args)
        return made.value or 0

    def number(self, name: str, *args: Any) -> int:
        result = c_int()
        self.call(name, byref(result), *args)
        return result.value

    def text(self, name: str, index: int) -> str:
        result = ctypes.create_string_buffer(256)
        self.call(name, result, len(result), index)
        return result.value.decode()

    def numbers(self, attributes: dict[str, int], index: int) -> dict[str, int]:
        """A report's values, given the vendor's code for each attribute."""
        values = {key: self.number("attribute", code, index) for key, code in attributes.items()}
        values["clock_mhz"] //= 1000
        return values | {"memory_mib": self.make("capacity", index) >> 20}

    def reports(self) -> list[Report]:
        self.call("init", 0)
        return [self.report(index) for index in range(self.number("count"))]

    @abstractmethod
    def report(self, index: int) -> Report: ...

    @abstractmethod
    def select(self, index: int) -> None:
        """Makes the device the calling thread's."""

    def allow_dynamic_lds(self, function: int, size: int) -> None:
        """Only CUDA needs telling."""
        return


class Stream:
    """In-order work on one GPU. What it makes lives until `close`, or to the end of a `scope`."""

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
