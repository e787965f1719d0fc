"""How many waves and workgroups fit on the chip at once."""

from typing import Any

import numpy as np

from hwparams.architectures import Architecture

BARRIERS_PER_CU = 16

Count = Any
"""An integer, or an array of them with one entry a candidate."""


def ceil_div(dividend: Count, divisor: Count) -> Count:
    return -(-dividend // divisor)


def power_of_two_above(count: Count) -> Count:
    """The least that is not below `count`."""
    return 1 << np.ceil(np.log2(count)).astype(int)


def round_up(value: Count, multiple: Count) -> Count:
    return ceil_div(value, multiple) * multiple


def waves_by_registers(arch: Architecture, registers: Count, scalars: Count = 0) -> Count:
    """Waves per SIMD that the register files hold."""
    allocated = round_up(np.maximum(registers, 1), arch.register_granule)
    waves = np.minimum(arch.max_waves_per_simd, arch.register_file // allocated)
    if arch.scalar_register_file:
        return np.minimum(waves, arch.scalar_register_file // np.maximum(round_up(scalars, 4), 1))
    return waves


def register_limit(arch: Architecture, threads: Count) -> Count:
    """Registers a thread may use if a workgroup of this size is to fit at all."""
    simds = arch.simds_per_processor
    share = arch.register_file // ceil_div(ceil_div(threads, arch.wave_size), simds)
    return np.minimum(arch.max_registers, share - share % arch.register_granule)


def workgroups_by_size(arch: Architecture, threads: Count, lds_bytes: Count) -> Count:
    waves, cus = ceil_div(threads, arch.wave_size), arch.cus_per_processor
    by_slots = arch.max_waves_per_simd * arch.simds_per_processor // waves
    by_lds = arch.lds_bytes * cus // np.maximum(lds_bytes, 1)
    # A workgroup of one wave needs no barrier.
    by_barriers = np.where(waves > 1, BARRIERS_PER_CU * cus, by_slots)
    return np.minimum(np.minimum(by_slots, by_lds), by_barriers)


def resident_workgroups(
    arch: Architecture, threads: Count, registers: Count, lds_bytes: Count, scalars: Count = 0
) -> Count:
    """Workgroups that run together on one processor (a compute unit, or RDNA's pair)."""
    waves = waves_by_registers(arch, registers, scalars) * arch.simds_per_processor
    by_registers = waves // ceil_div(threads, arch.wave_size)
    return np.minimum(by_registers, workgroups_by_size(arch, threads, lds_bytes))
