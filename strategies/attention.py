"""Fused attention: the scores and the weights of the keys never reach memory."""

from collections.abc import Iterator

from hwparams.gpu import Gpu
from strategies.interface import Footprint, Knobs, PackedWeight, Program, Strategy, keep
from strategies.kernels.attention.in_lds import InLds, tiles_in_lds
from strategies.kernels.attention.in_registers import InRegisters, tiles_in_registers
from strategies.kernels.attention.walk import with_walks
from strategies.kernels.builder import build_kernel
from strategies.tasks.task import Attention, Task


def _schedule(task: Task, gpu: Gpu, knobs: Knobs) -> InLds | InRegisters:
    return (InRegisters if "waves" in knobs else InLds)(task, gpu, knobs)


def spaces(task: Task, gpu: Gpu) -> Iterator[Knobs]:
    if not isinstance(task.body, Attention):
        return
    for tiles in (*tiles_in_registers(task, gpu), *tiles_in_lds(task, gpu)):
        for knobs in with_walks(task, tiles):
            yield keep(knobs, _schedule(task, gpu, knobs).is_sensible)


def footprints(task: Task, gpu: Gpu, knobs: Knobs) -> list[Footprint]:
    schedule = _schedule(task, gpu, knobs)
    return schedule.walk.footprints(schedule.footprint)


def weights(task: Task, gpu: Gpu, knobs: Knobs) -> list[PackedWeight]:
    return _schedule(task, gpu, knobs).walk.weights


def build(task: Task, gpu: Gpu, knobs: Knobs) -> Program:
    schedule = _schedule(task, gpu, knobs)
    walk = schedule.walk
    return walk.program(build_kernel("attention", walk.buffers, schedule.emit, schedule.footprint))


STRATEGY = Strategy("attention", spaces, footprints, build, weights)
