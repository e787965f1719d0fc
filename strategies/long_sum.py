"""Long reductions with few rows, which one team a row cannot spread over the GPU.

That is a group norm, a global pooling, or a softmax over a vocabulary. `tasks/partial_sums.py`
rewrites such a nest as several with many rows, and each of those is a kernel of the loop-nest kind.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from hwparams.gpu import Gpu
from hwparams.occupancy import Count, ceil_div
from strategies.interface import Footprint, Knobs, Program, Strategy, keep, powers_of_two, product
from strategies.kernels.nest import (
    MAX_UNROLL,
    NestSchedule,
    nest_footprint,
    nest_kernel,
    reduces_only_floats,
)
from strategies.tasks.index import volume
from strategies.tasks.partial_sums import Split, Stage, Walk, can_split, split
from strategies.tasks.sums import streamlined
from strategies.tasks.task import LoopNest, Task

MIN_ROW_LENGTH = 512
MIN_TERMS = 1 << 15
"""Fewer, in all rows together, take less time than a second launch."""
MAX_ROWS_A_CU_ALONG = 4
"""More rows than so many for each compute unit fill the GPU as they are."""
MAX_ROWS_A_CU_ACROSS = 128
"""The same where rows lie side by side in memory, so that a workgroup must take many together."""
ROWS_A_WORKGROUP_ACROSS = 64
"""About so many."""
MIN_TERMS_A_WORKGROUP = 1 << 10
AMPLE_TERMS_A_WORKGROUP = 1 << 13
MAX_TERMS_A_WORKGROUP = 1 << 16
MAX_WORKGROUPS_A_CU = 16
"""Parts are shorter than ample only to reach so many. Beyond, they only add partial results."""
MAX_MERGED_AGAIN = 512
"""So many partial results of a row may be merged anew for each part of its columns."""
MAX_COLUMN_TRIPS = 8
MERGE_THREADS = 256
WIDTHS = 1, 2, 4, 8

_split = lru_cache(256)(split)


@dataclass(frozen=True)
class _Schedule:
    threads: Count
    members: Count
    """Threads that share a part."""
    width: Count
    length: int
    """Of the parts that are reduced."""
    column_length: int
    """Of the parts in which the columns are computed; zero if there are none."""
    merges_apart: int
    """1 if a kernel of its own merges the partial results before the columns are computed."""

    def of_parts(self, walk: Walk) -> NestSchedule:
        return NestSchedule(self.threads, self.members, self.width, int(walk.along))

    def of_columns(self, sums: Walk, columns: Walk) -> NestSchedule:
        """Where the result lies the other way round from the input, the teams do too."""
        if sums.along == columns.along:
            return self.of_parts(columns)
        members = self.threads if columns.along else self.threads // max(WIDTHS)
        return NestSchedule(self.threads, members, self.width, int(columns.along))

    def split(self, nest: LoopNest) -> Split:
        return _split(nest, int(self.length), int(self.column_length), bool(self.merges_apart))


def _largest_team(nest: LoopNest, gpu: Gpu) -> int:
    """Each member reads all the others' integers from LDS, which takes two registers apiece."""
    return gpu.arch.max_threads if reduces_only_floats(nest) else gpu.arch.wave_size


def _merge_schedule(merge: LoopNest, gpu: Gpu) -> NestSchedule:
    """It has little to do, and is bound by latency: as few trips as can be."""
    most = min(MERGE_THREADS, _largest_team(merge, gpu), volume(merge.reductions[0].axes))
    members = powers_of_two(1, most)[-1]
    return NestSchedule(max(members, gpu.arch.wave_size), members, width=1, along=1)


def _nest(task: Task) -> LoopNest:
    assert isinstance(task.body, LoopNest)
    return streamlined(task.body)


def _launches(task: Task, gpu: Gpu, knobs: Knobs) -> Iterator[tuple[str, LoopNest, NestSchedule]]:
    nest, schedule = _nest(task), _Schedule(**knobs)
    sums = Walk.over_sums(nest)
    for number, (stage, each) in enumerate(schedule.split(nest).nests):
        if stage is Stage.PARTS:
            launch = schedule.of_parts(sums)
        elif stage is Stage.MERGE:
            launch = _merge_schedule(each, gpu)
        else:
            launch = schedule.of_columns(sums, Walk.over_columns(nest))
        yield f"{stage.value}{number}", each, launch


def _is_long_with_few_rows(nest: LoopNest, gpu: Gpu) -> bool:
    walk, rows = Walk.over_sums(nest), volume(nest.rows)
    length = volume(nest.reductions[0].axes)
    if walk.along:
        is_few = rows < MAX_ROWS_A_CU_ALONG * gpu.compute_units
    else:
        is_few = rows * volume(walk.apart) < MAX_ROWS_A_CU_ACROSS * gpu.compute_units
    return is_few and rows * length >= MIN_TERMS


def _rows_a_workgroup(walk: Walk) -> int:
    return 1 if walk.along else ROWS_A_WORKGROUP_ACROSS


def _lengths(nest: LoopNest, gpu: Gpu) -> Iterator[tuple[int, int, int]]:
    """(length, column_length, merges_apart) of each family."""
    sums = Walk.over_sums(nest)
    row_length = volume((*sums.cut, *sums.apart))
    terms_to_fill = volume(sums.rows) * row_length // (MAX_WORKGROUPS_A_CU * gpu.compute_units)
    fewest_terms = max(MIN_TERMS_A_WORKGROUP, min(terms_to_fill, AMPLE_TERMS_A_WORKGROUP))
    for terms in powers_of_two(fewest_terms, MAX_TERMS_A_WORKGROUP):
        length = terms // _rows_a_workgroup(sums)
        if length >= volume(sums.cut):
            return
        if not nest.columns:
            yield length, 0, 0
            continue
        column_length = terms // _rows_a_workgroup(Walk.over_columns(nest))
        if row_length <= length * MAX_MERGED_AGAIN:
            yield length, column_length, 0
        yield length, column_length, 1
        # Shorter parts overlap their loads, arithmetic and stores better.
        yield length, column_length // 4, 1


def _fits(schedule: NestSchedule, length: int, max_trips: int) -> Count:
    """Whether no thread is idle, and each can have all of its loads in flight at once."""
    per_trip = schedule.members * schedule.width // schedule.row_width
    return (per_trip <= length) & (ceil_div(length, per_trip) <= max_trips)


def spaces(task: Task, gpu: Gpu) -> Iterator[Knobs]:
    body = task.body
    if not isinstance(body, LoopNest) or not body.reductions:
        return
    # Most nests end here, before any is rewritten.
    if max(volume(reduction.axes) for reduction in body.reductions) < MIN_ROW_LENGTH:
        return
    if not can_split(nest := _nest(task)) or not _is_long_with_few_rows(nest, gpu):
        return
    teams = product(
        threads=powers_of_two(gpu.arch.wave_size, 1024),
        members=powers_of_two(1, _largest_team(nest, gpu)),
        width=WIDTHS,
    )
    sums = Walk.over_sums(nest)
    for length, column_length, merges_apart in _lengths(nest, gpu):
        lengths = {"length": length, "column_length": column_length, "merges_apart": merges_apart}
        schedule = _Schedule(**(knobs := teams | lengths))
        parts_a_workgroup = schedule.threads // schedule.members
        wanted = parts_a_workgroup == 1 if sums.along else parts_a_workgroup > 1
        wanted &= _fits(schedule.of_parts(sums), length, MAX_UNROLL)
        if nest.columns:
            columns = schedule.of_columns(sums, Walk.over_columns(nest))
            wanted &= _fits(columns, column_length, MAX_COLUMN_TRIPS)
        yield keep(knobs, wanted)


def footprints(task: Task, gpu: Gpu, knobs: Knobs) -> list[Footprint]:
    launches = _launches(task, gpu, knobs)
    return [nest_footprint(nest, gpu.arch, schedule) for _, nest, schedule in launches]


def build(task: Task, gpu: Gpu, knobs: Knobs) -> Program:
    workspaces = tuple(_Schedule(**knobs).split(_nest(task)).workspaces)
    buffers = task.buffers | {buffer.name: buffer for buffer in workspaces}
    kernels = (
        nest_kernel(name, nest, buffers, gpu.arch, schedule)
        for name, nest, schedule in _launches(task, gpu, knobs)
    )
    return Program(tuple(kernels), workspaces)


STRATEGY = Strategy("long-sum", spaces, footprints, build)
