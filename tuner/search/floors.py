"""A candidate's floor: the least that it can be estimated at, once it has been compiled.

Compiling tells the estimate only one thing, the number of registers. That in turn decides only
how many waves fit on a SIMD.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from hwparams.gpu import Gpu
from hwparams.occupancy import waves_by_registers
from strategies.interface import Footprint
from strategies.tasks.dtypes import Array
from tuner.search.estimate import breakdown


def _kernel_floors_us(need: Footprint, gpu: Gpu) -> Array:
    # Room for more waves never slows equal workgroups. Unequal ones may balance better with less.
    counts = np.array([1])
    if np.any(need.longest != 1):
        every_count = np.arange(1, gpu.arch.max_registers + 1)
        _, firsts = np.unique(waves_by_registers(gpu.arch, every_count), return_index=True)
        counts = every_count[firsts]
    latencies_us = (breakdown(replace(need, registers=count), gpu).latency_us for count in counts)
    return np.asarray(reduce(np.minimum, latencies_us))


def floors_us(needs: Sequence[Footprint], gpu: Gpu) -> Array:
    return np.asarray(sum(_kernel_floors_us(need, gpu) for need in needs))
