"""Launches translated kernels over NumPy arrays."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from hwparams.architectures import Architecture
from strategies.tasks.dtypes import Array
from tuner.emulator.memory import MAX_ACCESS_BYTES
from tuner.emulator.runtime import MAILBOX_BYTES, jit, runtime
from tuner.emulator.translation import MAX_FRAME_BYTES, translate
from tuner.errors import TrialError

UNWRITTEN = -1
_FAULTS = {
    1: ("out-of-bounds", "an access at byte {offset} of {buffer}, outside it"),
    2: ("misaligned", "a misaligned access at byte {offset} of {buffer}"),
    3: ("global-race", "a write to an input or a read of the output, at byte {offset} of {buffer}"),
    4: ("global-race", "a second write to byte {offset} of {buffer}"),
    5: ("out-of-bounds", "an access at byte {address} of LDS, outside it"),
    6: ("unwritten-lds", "a read of byte {address} of LDS, which nothing wrote"),
    7: ("missing-barrier", "byte {address} of LDS is shared with no fenced barrier in between"),
    8: ("divergence", "only some threads reach a barrier or a cross-lane operation"),
    9: ("misaligned", "a misaligned access at byte {address} of LDS"),
    10: ("emulation", "a work-item holds more than any GPU has registers for"),
    11: ("out-of-bounds", "a load at byte {offset} of {buffer}, across the end of its range"),
    12: ("missing-wait", "a load to LDS is still in flight at a barrier or at the end"),
}
_STATE_NUMBERS = "fault address thread workgroup stamp place mailbox lds_bytes buffer_count"
_STATE_POINTERS = "lds writers readers buffers mailboxes frames spare"


class _State(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in _STATE_NUMBERS.split()),
        *((name, ctypes.c_void_p) for name in _STATE_POINTERS.split()),
    )


@dataclass
class Argument:
    name: str
    data: Array
    """Contiguous."""
    writers: Array | None = None
    """For an output: the workgroup that wrote each element. An input has none."""
    read: Array | None = None
    """If given, it is set for each element that is read."""

    @staticmethod
    def output(name: str, data: Array) -> "Argument":
        return Argument(name, data, np.full(data.size, UNWRITTEN, np.int32))

    @property
    def written(self) -> Array:
        """Marks the elements of an output that the launch wrote."""
        return np.asarray(self.writers != UNWRITTEN)

    @property
    def table_row(self) -> list[int]:
        pointers = [0 if a is None else a.ctypes.data for a in (self.data, self.writers, self.read)]
        return [self.data.nbytes, self.data.itemsize.bit_length() - 1, *pointers]


def require_written(name: str, written: Array, kernel: str) -> None:
    if (missing := np.flatnonzero(~written)).size:
        what = f"{missing.size} elements of {name} unwritten, first element {missing[0]}"
        raise TrialError("unwritten-output", f"{kernel} leaves {what}")


class CpuKernel:
    """An AMD kernel, compiled for the host. Every fault is a TrialError."""

    def __init__(
        self, llvm_ir: str, name: str, arch: Architecture, addresses_only: bool = False
    ) -> None:
        self.name, self.arch = name, arch
        self._translation = translate(llvm_ir, name, arch, addresses_only)
        if self._translation.lds_bytes > arch.lds_bytes:
            raise TrialError("lds", f"{name} has more LDS than {arch.name}")
        library, declarations = runtime()
        try:
            self._engine = jit(f"{declarations}\n{self._translation.source}")
        except RuntimeError as error:
            raise TrialError("emulation", f"the CPU cannot run {name}: {error}") from error
        self._start = self._engine.get_function_address("start")
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3)
        self._run = signature(library.get_function_address("cpu_run"))

    def launch(
        self, arguments: Sequence[Argument], workgroups: Array, threads: int, cores: int = 1
    ) -> None:
        """Runs the workgroups with these numbers."""
        if len(arguments) != self._translation.arguments or not 0 < threads <= 1024:
            raise TrialError("launch", f"{self.name} cannot be launched with these arguments")
        chosen = np.ascontiguousarray(workgroups, np.int64)
        shares = [np.ascontiguousarray(chosen[core::cores]) for core in range(cores)]
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(lambda share: self._launch(arguments, share, threads), shares))

    def _launch(self, arguments: Sequence[Argument], workgroups: Array, threads: int) -> None:
        lds_bytes = self._translation.lds_bytes
        table = np.array([argument.table_row for argument in arguments], np.uint64)
        sizes = {
            "lds": lds_bytes,
            "writers": 2 * lds_bytes,
            "readers": 2 * lds_bytes,
            "mailboxes": 2 * MAILBOX_BYTES,
            "frames": threads * MAX_FRAME_BYTES,
            "spare": MAX_ACCESS_BYTES,
        }
        memory = {name: np.zeros(size + 64, np.uint8) for name, size in sizes.items()}
        aligned = {name: block.ctypes.data + 63 & -64 for name, block in memory.items()}
        state = _State(
            lds_bytes=lds_bytes, buffer_count=len(arguments), buffers=table.ctypes.data, **aligned
        )
        shape = len(workgroups), threads, self.arch.wave_size
        self._run(ctypes.byref(state), self._start, workgroups.ctypes.data, *shape)
        if state.fault:
            cause, template = _FAULTS[state.fault]
            number, offset = state.address >> 40, state.address % (1 << 40) - (1 << 39)
            buffer = arguments[number].name if number < len(arguments) else "no buffer"
            what = template.format(address=state.address, offset=offset, buffer=buffer)
            where = f"{self.name}, workgroup {state.workgroup}, thread {state.thread}"
            raise TrialError(cause, f"{where}: {what}")
