"""One interface to a GPU. HIP and CUDA's driver API differ in little but their names."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong
from ctypes import c_void_p as pointer
from dataclasses import dataclass
from typing import Any, ClassVar

from gfxtune_runtime.errors import GfxtuneError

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
    "query_event": ("hipEventQuery", "cuEventQuery", [pointer]),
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


@dataclass(frozen=True)
class Report:
    """What a driver says about a GPU, right or wrong."""

    source: str
    arch: str
    """With any features, as in gfx90a:sramecc+:xnack-."""
    name: str
    values: dict[str, int]
    integrated: bool | None
    """None if the driver cannot be trusted on that."""


class DriverError(GfxtuneError):
    """A call failed. After a fault on the GPU, every later one in the process will too."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class Driver(ABC):
    """A vendor's library."""

    pinned_flags: ClassVar[int] = 0
    timing_event_flags: ClassVar[int] = 0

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
