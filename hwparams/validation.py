"""The rules a kernel must keep: on its schedule before compiling, on its code object after."""

from dataclasses import dataclass

from hwparams.architectures import Architecture
from hwparams.matrix import MatrixInstruction
from hwparams.occupancy import Count, register_limit, round_up

MAX_WORK_ITEMS = 2**32 - 1
MAX_ELEMENTS, MAX_BUFFER_BYTES = 10**9, 4 * 10**9
"""Kernels have signed 32-bit indices and unsigned 32-bit byte offsets, and a tile that overhangs
its buffer must not overflow them."""


@dataclass(frozen=True)
class Check:
    """One rule applied to one kernel, or to an array of candidates at once."""

    rule: str
    what: str
    value: Count
    limit: Count
    broken: Count

    @property
    def message(self) -> str:
        return f"{self.what}: {self.value} (limit: {self.limit})"


@dataclass(frozen=True)
class Resources:
    """What a compiled kernel declares that it needs."""

    kernel: str
    arch: str
    wave_size: int
    max_threads: int
    lds_bytes: int
    registers: int
    scalar_registers: int
    spills: int
    scratch_bytes: int
    required_threads: int = 0
    """Zero if any workgroup up to the maximum will do."""


def _at_most(rule: str, what: str, value: Count, limit: Count) -> Check:
    return Check(rule, what, value, limit, value > limit)


def _whole_waves(threads: Count, wave_size: int) -> Check:
    return Check("wave", "threads", threads, f"a multiple of {wave_size}", threads % wave_size != 0)


def size_check(elements: int, element_bits: int) -> Check:
    return _at_most(
        "size", "elements", elements, min(MAX_ELEMENTS, MAX_BUFFER_BYTES * 8 // element_bits)
    )


def schedule_checks(
    arch: Architecture, workgroups: Count, threads: Count, lds_bytes: Count, vector_bytes: Count
) -> list[Check]:
    """What can be told without compiling."""
    return [
        _at_most("workgroup", "threads in a workgroup", threads, arch.max_threads),
        _whole_waves(threads, arch.wave_size),
        _at_most("lds", "bytes of LDS", lds_bytes, arch.lds_bytes),
        _at_most("vector", "bytes in one access", vector_bytes, arch.max_vector_bytes),
        _at_most("grid", "work-items", workgroups * threads, MAX_WORK_ITEMS),
    ]


def code_object_checks(arch: Architecture, kernel: Resources, threads: int | None) -> list[Check]:
    """What only the final code object tells, for a launch with `threads` a workgroup. Without
    them, the launch is the largest that the kernel declares."""
    launched = threads or kernel.max_threads
    max_threads = min(kernel.max_threads, arch.max_threads)
    required = kernel.required_threads or launched
    # A wave of twice the usual size takes twice the registers.
    lanes = round_up(min(launched, max_threads), kernel.wave_size)
    scalars = kernel.scalar_registers
    return [
        Check("arch", "built for", kernel.arch, arch.name, not arch.runs(kernel.arch)),
        _at_most("workgroup", "threads in a workgroup", launched, max_threads),
        Check("workgroup", "threads", launched, f"exactly {required}", launched < required),
        _whole_waves(threads or kernel.wave_size, kernel.wave_size),
        _at_most("lds", "bytes of LDS", kernel.lds_bytes, arch.lds_bytes),
        _at_most("registers", "vector registers", kernel.registers, register_limit(arch, lanes)),
        _at_most("registers", "scalar registers", scalars, arch.max_scalar_registers),
        _at_most("spills", "spilled registers", kernel.spills, 0),
        _at_most("scratch", "bytes of scratch a thread", kernel.scratch_bytes, 0),
    ]


def instruction_check(arch: Architecture, instruction: MatrixInstruction) -> Check:
    """LLVM aborts on a matrix instruction that the chip lacks."""
    chips = instruction.fma_per_cu_clock
    what = f"{instruction.intrinsic} on"
    return Check("matrix", what, arch.name, ", ".join(chips), arch.name not in chips)
