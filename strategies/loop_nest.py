"""The template-free strategy: schedules any operator from its loop nest alone."""

from collections.abc import Iterator

import numpy as np

from hwparams.gpu import Gpu
from strategies.interface import Footprint, Knobs, Program, Strategy, keep, powers_of_two, product
from strategies.kernels.nest import NestSchedule, nest_footprint, nest_kernel
from strategies.tasks.index import volume
from strategies.tasks.sums import streamlined
from strategies.tasks.task import Attention, Contraction, LoopNest, Task

NARROW_COLUMNS = 8
"""A contraction with so few columns a group, such as a depthwise one, leaves tiles empty."""


def _nest(task: Task) -> LoopNest:
    assert not isinstance(task.body, Attention)
    return streamlined(task.body) if isinstance(task.body, LoopNest) else task.body.as_loop_nest()


def spaces(task: Task, gpu: Gpu) -> Iterator[Knobs]:
    is_wide = isinstance(task.body, Contraction) and task.body.column.extent > NARROW_COLUMNS
    if is_wide or isinstance(task.body, Attention):
        return
    nest = _nest(task)
    longest = max((volume(reduction.axes) for reduction in nest.reductions), default=1)
    knobs = product(
        threads=powers_of_two(gpu.arch.wave_size, 1024),
        members=powers_of_two(1, 1024),
        width=(1, 2, 4, 8),
        along=(0, 1) if longest > 1 else (0,),
    )
    schedule = NestSchedule(**knobs)
    vector_span = np.where(schedule.along, longest, volume(nest.rows))
    teams = schedule.threads // schedule.members
    yield keep(
        knobs,
        (schedule.members <= schedule.threads)
        & (schedule.members * schedule.width < 2 * longest * schedule.row_width)
        & (schedule.width <= vector_span)
        & ((teams < 2 * volume(nest.rows)) | (schedule.threads == gpu.arch.wave_size)),
    )


def footprints(task: Task, gpu: Gpu, knobs: Knobs) -> list[Footprint]:
    return [nest_footprint(_nest(task), gpu.arch, NestSchedule(**knobs))]


def build(task: Task, gpu: Gpu, knobs: Knobs) -> Program:
    schedule = NestSchedule(**knobs)
    return Program((nest_kernel("nest", _nest(task), task.buffers, gpu.arch, schedule),))


STRATEGY = Strategy("loop-nest", spaces, footprints, build)
