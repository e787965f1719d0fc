"""The CUDA adapter, for the test bench."""

import ctypes
from ctypes import c_int, c_void_p

from gfxtune_runtime.driver import FUNCTIONS, Driver, DriverError, Functions, Report

# CUdevice_attribute
_ATTRIBUTES = {
    "lds_bytes": 97,
    "registers_per_block": 12,
    "max_threads": 1,
    "wave_size": 10,
    "compute_units": 16,
    "clock_mhz": 13,
    "l2_bytes": 38,
}
_MAJOR, _MINOR = 75, 76
_MAX_DYNAMIC_SHARED_BYTES = 8
_OWN_FUNCTIONS: Functions = {
    "name": ("cuDeviceGetName", [c_void_p, c_int, c_int]),
    "context": ("cuDevicePrimaryCtxRetain", [c_void_p, c_int]),
    "select": ("cuCtxSetCurrent", [c_void_p]),
    "configure": ("cuFuncSetAttribute", [c_void_p, c_int, c_int]),
}


class Cuda(Driver):
    def __init__(self) -> None:
        try:
            library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise DriverError(f"the CUDA driver cannot be loaded: {error}") from error
        shared = {name: (symbol, types) for name, (_, symbol, types) in FUNCTIONS.items()}
        super().__init__(library, shared | _OWN_FUNCTIONS)
        self._contexts: dict[int, int] = {}

    def report(self, index: int) -> Report:
        name = self.text("name", index)
        values = self.numbers(_ATTRIBUTES, index)
        major, minor = (self.number("attribute", code, index) for code in (_MAJOR, _MINOR))
        return Report("cuda", f"sm_{major}{minor}", name, values, integrated=False)

    def select(self, index: int) -> None:
        if index not in self._contexts:
            self._contexts[index] = self.make("context", index)
        self.call("select", self._contexts[index])

    def allow_dynamic_lds(self, function: int, size: int) -> None:
        self.call("configure", function, _MAX_DYNAMIC_SHARED_BYTES, size)
