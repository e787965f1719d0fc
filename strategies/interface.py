"""What a strategy declares, and what it builds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwparams.gpu import Gpu
from hwparams.matrix import MatrixInstruction
from hwparams.occupancy import Count
from strategies.tasks.task import Buffer, LoopNest, Task

Knobs = Mapping[str, Count]
"""A schedule's choices by name: integers for one candidate, or equal arrays for a whole space.
`instruction` alone is no number, but the name of a matrix instruction."""


@dataclass(frozen=True)
class Footprint:
    """What one kernel of a schedule asks of a GPU, told without building it."""

    workgroups: Count
    """Zero for candidates that do not launch this kernel."""
    threads: Count
    lds_bytes: Count
    registers: Count
    """A guess; the code object has the last word."""
    vector_bytes: Count
    """Of the accesses to memory, those whose width the schedule chooses."""
    multiply_adds: Count
    """On the vector ALU, per thread, padding included."""
    other_instructions: Count
    """Per thread: addresses, loads, stores, conversions."""
    lds_traffic_bytes: Count
    """Per workgroup, with what a wave shares counted once."""
    cache_traffic_bytes: Count
    """Per workgroup: global loads and stores."""
    round_trips: Count
    """Waits for global memory that follow one another in a thread."""
    barriers: Count
    memory_bytes: Count
    """For the whole grid, each byte counted once."""
    matrix_cycles: Count = 0
    """Per workgroup, if it had all of a compute unit's matrix cores."""
    longest: Count = 1
    """The work of the busiest workgroup, over the mean that the other fields give."""
    crowded: Count = False
    """Whether the main loop has over two other vector instructions for each matrix one."""


@dataclass(frozen=True)
class Kernel:
    name: str
    function: Any
    """The TIR."""
    writes: tuple[str, ...]
    """The buffers that it stores to, and never reads."""
    workgroups: int
    threads: int
    lds_bytes: int
    instruction: MatrixInstruction | None = None


@dataclass(frozen=True)
class Program:
    """Kernels that, launched in order, compute a task."""

    kernels: tuple[Kernel, ...]
    workspaces: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class PackedWeight:
    """A buffer computed once, at export, from the task's constants."""

    buffer: Buffer
    nest: LoopNest


def _no_weights(task: Task, gpu: Gpu, knobs: Knobs) -> list[PackedWeight]:
    return []


@dataclass(frozen=True)
class Strategy:
    name: str
    spaces: Callable[[Task, Gpu], Iterable[Knobs]]
    """The candidates worth a thought, in families; none where the strategy does not apply. A knob
    that changes the kernel's structure is a plain value in each family. The search drops the
    candidates that break the GPU's limits."""
    footprints: Callable[[Task, Gpu, Knobs], list[Footprint]]
    """One for each kernel, in launch order."""
    build: Callable[[Task, Gpu, Knobs], Program]
    weights: Callable[[Task, Gpu, Knobs], list[PackedWeight]] = field(default=_no_weights)
    saving: Callable[[Task], float] = field(default=lambda task: 1)
    """The most by which it can divide the direct algorithm's multiplications."""


def product(**choices: Sequence[int]) -> dict[str, Count]:
    """Every combination of the choices."""
    grids = np.meshgrid(*(np.array(values) for values in choices.values()), indexing="ij")
    return {name: grid.ravel() for name, grid in zip(choices, grids, strict=True)}


def size_of(space: Knobs) -> int:
    return max(np.size(values) for values in space.values() if np.ndim(values))


def keep(space: Knobs, wanted: Count) -> dict[str, Count]:
    return {name: values[wanted] if np.ndim(values) else values for name, values in space.items()}


def cross(first: Knobs, second: Knobs) -> dict[str, Count]:
    """Every candidate of one space with every candidate of another."""
    rows, columns = np.indices((size_of(first), size_of(second))).reshape(2, -1)
    return keep(first, rows) | keep(second, columns)


def powers_of_two(low: int, high: int) -> list[int]:
    return [1 << power for power in range(int(high).bit_length()) if 1 << power >= low]
