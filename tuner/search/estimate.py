"""The analytic model: a kernel's latency from its footprint and the hardware profile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hwparams.gpu import Gpu
from hwparams.matrix import instructions_of
from hwparams.occupancy import ceil_div, register_limit, resident_workgroups
from hwparams.validation import Resources
from strategies.interface import Footprint
from strategies.registry import STRATEGIES
from strategies.tasks.task import Task

# How GPUs in general fall short of their peaks. All that tells one from another is in its profile.
CACHE_BYTES_PER_CU_CLOCK = 40
REACHABLE_BANDWIDTH = 0.9
"""The share of the memory's peak that a kernel can stream, by `benchmarks/amd_timings.py`."""
BARRIER_CYCLES = 80
PAIRED_FMA_RATE = 0.75
"""Packed and dual-issue multiply-adds need their operands in matching registers."""
LONE_WAVE_STALL = 0.6
"""A lone wave stalls on every read of LDS; more waves fill each other's gaps."""
LATER_ROUND_TRIP = 0.45
"""The share of the memory latency that a thread's later loads show, with the stream flowing."""
OVERLAP = 1.6
"""Computing, moving and waiting combine in this norm: 1 is their sum, infinity the largest."""
DOUBT = 1.1
"""Narrow accesses and crowded matrix loops have costs that the terms miss: they lose near ties."""


@dataclass(frozen=True)
class Breakdown:
    """The terms of the estimate. They are also the cost model's features."""

    fill: Any
    """Workgroups for each processor."""
    balance: Any
    """The share of processor time that is not spent waiting for the busiest one."""
    resident_waves: Any
    """Waves for each SIMD to switch between."""
    alu_us: Any
    matrix_us: Any
    lds_us: Any
    cache_us: Any
    memory_us: Any
    waiting_us: Any
    """Memory latency, if nothing hid it."""
    latency_us: Any


def as_loaded_by(task: Task, gpu: Gpu) -> Gpu:
    """The GPU to estimate with. Its clock is only known to fall under 16-bit products, of which
    the matrix cores make many more in a cycle than of fp32 ones."""
    return replace(gpu, matrix_clock_mhz=0) if task.precision == "float32" else gpu


def _throttling_us(need: Footprint, gpu: Gpu) -> Any:
    """What the power limit adds. It binds the chip as a whole, so the clock falls with the share
    of the time that all of its matrix cores together are busy."""
    slowed_mhz = min(gpu.matrix_clock_mhz or gpu.clock_mhz, gpu.clock_mhz)
    cycles = need.matrix_cycles * need.workgroups / gpu.compute_units
    return cycles / slowed_mhz - cycles / gpu.clock_mhz


def breakdown(need: Footprint, gpu: Gpu) -> Breakdown:
    arch = gpu.arch
    processors, cus = max(gpu.compute_units // arch.cus_per_processor, 1), arch.cus_per_processor
    waves = ceil_div(need.threads, arch.wave_size)
    registers = np.minimum(need.registers, register_limit(arch, need.threads))
    fitting = np.maximum(resident_workgroups(arch, need.threads, registers, need.lds_bytes), 1)
    queued = np.maximum(ceil_div(need.workgroups, processors), 1)
    resident = np.minimum(queued, fitting)
    busy_simds = np.minimum(resident * waves, arch.simds_per_processor)
    fma_cycles = arch.wave_size * arch.simds_per_cu / arch.fma_per_cu_clock
    fma_cycles /= PAIRED_FMA_RATE if fma_cycles < arch.issue_cycles else 1
    wave_cycles = need.multiply_adds * fma_cycles + need.other_instructions * arch.issue_cycles
    # If all start at once, no short workgroups are left to fill in beside a long one.
    per_us = (queued + (need.longest - 1) * (queued <= fitting)) / gpu.clock_mhz
    alu_us = per_us * waves * wave_cycles / busy_simds
    matrix_us = per_us * need.matrix_cycles * arch.simds_per_cu / busy_simds
    lds_us = per_us * need.lds_traffic_bytes / (arch.lds_bytes_per_clock * cus)
    cache_us = per_us * need.cache_traffic_bytes / (CACHE_BYTES_PER_CU_CLOCK * cus)
    memory_us = need.memory_bytes / (REACHABLE_BANDWIDTH * gpu.memory_gbps * 1e3)
    rounds, trip_us = ceil_div(queued, fitting), arch.memory_latency_cycles / gpu.clock_mhz
    waiting_us = rounds * need.round_trips * LATER_ROUND_TRIP * trip_us
    resident_waves = resident * waves / arch.simds_per_processor
    stalls = 1 + LONE_WAVE_STALL / np.maximum(resident_waves, 1)
    issuing_us = alu_us + matrix_us - arch.matrix_overlap * np.minimum(alu_us, matrix_us)
    computing_us = stalls * np.maximum(issuing_us, lds_us)
    computing_us += rounds * need.barriers * BARRIER_CYCLES / gpu.clock_mhz / resident
    parts = computing_us, cache_us, memory_us, waiting_us
    busy_us = sum(part**OVERLAP for part in parts) ** (1 / OVERLAP)
    busy_us += rounds * (1 - LATER_ROUND_TRIP) * trip_us
    busy_us = busy_us * np.where(need.vector_bytes < arch.max_vector_bytes, DOUBT, 1)
    busy_us = busy_us * np.where(need.crowded, DOUBT, 1)
    busy_us = busy_us + _throttling_us(need, gpu)
    return Breakdown(
        fill=need.workgroups / processors,
        balance=need.workgroups / (queued * processors),
        resident_waves=resident_waves,
        alu_us=alu_us,
        matrix_us=matrix_us,
        lds_us=lds_us,
        cache_us=cache_us,
        memory_us=memory_us,
        waiting_us=waiting_us,
        latency_us=np.where(need.workgroups > 0, arch.launch_us + busy_us, 0),
    )


def roofline_us(task: Task, gpu: Gpu) -> float:
    """One launch, and then the cheapest algorithm at the GPU's peak arithmetic rate, or the bytes
    at peak bandwidth."""
    rates = [gpu.arch.fma_per_cu_clock]
    for dtype in {contraction.dtype for contraction in task.contractions}:
        rates.append(rates[0] * 2 if gpu.arch.has_dot2 and dtype == "float16" else 0)
        rates += [row.fma_per_cu_clock[gpu.arch.name] for row in instructions_of(gpu.arch, dtype)]
    flops = task.flops / max(strategy.saving(task) for strategy in STRATEGIES.values())
    arithmetic_us = flops / (2 * max(rates) * gpu.compute_units * gpu.clock_mhz)
    return gpu.arch.launch_us + max(arithmetic_us, task.touched_bytes / (gpu.memory_gbps * 1e3))


def estimate_compiled_us(
    footprints: Sequence[Footprint], kernels: Sequence[Resources], gpu: Gpu
) -> float:
    """With the registers that the code objects really use."""
    launched = [need for need in footprints if need.workgroups > 0]
    needs = (replace(n, registers=k.registers) for n, k in zip(launched, kernels, strict=True))
    return float(sum(breakdown(need, gpu).latency_us for need in needs))
