"""Checks a compiled candidate on the CPU, for a GPU that is not there."""

from functools import lru_cache

import numpy as np

from hwparams.architectures import Architecture
from hwparams.dtypes import DTYPES
from strategies.interface import PackedWeight
from strategies.tasks.dtypes import Array
from strategies.tasks.reference import written_part
from strategies.tasks.task import Task
from tuner.checking.problems import POISON, Problem, drawn_inputs, pack_weight
from tuner.compiler.binary import Binary, Compiled
from tuner.emulator.machine import UNWRITTEN, Argument, CpuKernel, require_written

WHOLE_GRID_FLOPS = 10**9
"""A larger task has all of its addresses checked, but only a sample of its results."""
SAMPLED_WORKGROUPS = 12

_whole_problem = lru_cache(1)(Problem.of)
"""A task's winners often follow one another, and its reference may take longer than their runs."""


class _Launch:
    def __init__(
        self,
        binary: Binary,
        arch: Architecture,
        memory: dict[str, Array],
        parts: dict[str, Array | None],
    ) -> None:
        """`parts` marks what the task writes of each output, where that is not all of it."""
        self.binary, self.arch, self.memory, self.parts = binary, arch, memory, parts
        self.everything = np.arange(binary.workgroups)

    def run(
        self, kernel: CpuKernel, workgroups: Array, traced: bool = False
    ) -> dict[str, Argument]:
        arguments = {
            name: Argument.output(name, self.memory[name])
            if name in self.binary.writes
            else Argument(name, self.memory[name])
            for name in self.binary.args
        }
        for argument in arguments.values():
            argument.read = np.zeros(argument.data.size, bool) if traced else None
        kernel.launch(list(arguments.values()), workgroups, self.binary.threads)
        if len(workgroups) == self.binary.workgroups:
            for name in self.binary.writes:
                written, part = arguments[name].written, self.parts.get(name)
                if part is not None:
                    written |= ~part
                require_written(name, written, kernel.name)
        return arguments

    def kernel(self, addresses_only: bool = False) -> CpuKernel:
        return CpuKernel(
            self.binary.llvm_ir, self.binary.resources.kernel, self.arch, addresses_only
        )


def _edges_and_some(writers: Array, count: int) -> Array:
    """The workgroups at both ends of the grid and of an output, and a few at random."""
    spread = np.random.default_rng(0).integers(0, count, SAMPLED_WORKGROUPS)
    return np.array([0, count - 1, *writers[writers != UNWRITTEN][[0, -1]], *spread])


def _sample(launches: list[_Launch]) -> list[Array]:
    """Some workgroups of the last launch, and of the others those that they depend on."""
    chosen: list[Array] = []
    needed: dict[str, Array] = {}
    for launch in reversed(launches):
        kernel, workgroups = launch.kernel(addresses_only=True), []
        arguments = launch.run(kernel, launch.everything)
        for name in launch.binary.writes:
            writers = arguments[name].writers
            assert writers is not None
            sample = _edges_and_some(writers, launch.binary.workgroups)
            workgroups.append(writers[needed[name]] if name in needed else sample)
        chosen.append(np.unique(np.concatenate(workgroups)))
        for name, argument in launch.run(kernel, chosen[-1], traced=True).items():
            assert argument.read is not None
            needed[name] = argument.read | needed.get(name, False)
    return chosen[::-1]


def check_on_cpu(
    task: Task, weights: list[PackedWeight], compiled: Compiled, arch: Architecture
) -> None:
    """Raises TrialError on a wrong element, a bad access, a race or an unwritten output."""
    inputs = drawn_inputs(task)
    memory = inputs | {weight.buffer.name: pack_weight(weight, inputs) for weight in weights}
    written = *task.outputs, *compiled.workspaces
    memory |= {buffer.name: np.zeros(buffer.size, DTYPES[buffer.dtype].numpy) for buffer in written}
    parts = {buffer.name: written_part(task, buffer) for buffer in task.outputs}
    launches = [_Launch(binary, arch, memory, parts) for binary in compiled.kernels]
    is_small = task.flops <= WHOLE_GRID_FLOPS
    grids = [launch.everything for launch in launches] if is_small else _sample(launches)
    # Only now: while addresses are traced, NaNs would send Winograd down its slow path.
    for buffer in written:
        memory[buffer.name].view(np.uint8).fill(POISON)
    for launch, workgroups in zip(launches, grids, strict=True):
        arguments = launch.run(launch.kernel(), workgroups)
    sampled = None if is_small else {name: arguments[name].written for name in parts}
    problem = Problem.on(task, inputs, sampled) if sampled else _whole_problem(task)
    for name in parts:
        problem.check(name, memory[name])
