"""Any loop nest as a kernel: a team of threads takes a row, reduces it, and writes its columns."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from tvm import tirx

from hwparams.architectures import Architecture
from hwparams.dtypes import DTYPES
from hwparams.gpu import Gpu
from hwparams.occupancy import Count, ceil_div
from strategies.interface import Footprint, Kernel
from strategies.kernels.builder import KernelBuilder, Value, build_kernel, multiply_add
from strategies.kernels.functions import FUNCTIONS
from strategies.kernels.passes import SECTOR_BYTES, bytes_an_element, passes_of
from strategies.kernels.teams import Teams, exchange_bytes
from strategies.kernels.values import VECTOR_BYTES, Vectors, lane_axis, nearest_inside
from strategies.tasks.dtypes import bytes_of
from strategies.tasks.expression import Load, Op, Reduce, apply, both, cast, find_in, within
from strategies.tasks.index import Axis, Index, substitute, unravel, volume
from strategies.tasks.node import Node
from strategies.tasks.task import Buffer, LoopNest, loaded_bytes, stored_bytes

MAX_UNROLL = 16


@dataclass(frozen=True)
class NestSchedule:
    threads: Count
    members: Count
    """Threads that share a row."""
    width: Count
    """Elements that a thread handles as one vector."""
    along: Count
    """1 if vectors run along a row, 0 if they run across rows."""

    @property
    def row_width(self) -> Count:
        return np.where(self.along, 1, self.width)

    def workgroups(self, nest: LoopNest) -> Count:
        return ceil_div(volume(nest.rows), self.threads // self.members * self.row_width)

    def trips(self, axes: Sequence[Axis]) -> Count:
        return ceil_div(volume(axes), self.members * self.width // self.row_width)

    def lds_bytes(self, nest: LoopNest, arch: Architecture) -> Count:
        span = np.where(self.along, self.members, self.threads)
        needs = [
            exchange_bytes(self.threads, span, arch.wave_size, self.row_width, _summed_as(r))
            for r in nest.reductions
        ]
        return np.max(needs, axis=0) * (self.members > 1) if needs else 0


def reduces_only_floats(nest: LoopNest) -> bool:
    return all(reduction.kind == "float32" for reduction in nest.reductions)


def _summed_as(reduction: Reduce) -> str:
    return "float32" if reduction.kind == "float32" else "int64"


@lru_cache(4096)
def widest_run(access: Load, axes: tuple[Axis, ...], limit: int = VECTOR_BYTES) -> int:
    """How many consecutive points of `axes` one vector access can serve."""
    for width in (16, 8, 4, 2):
        if bytes_of(width, access.dtype) <= limit and volume(axes) % width == 0:
            lane = lane_axis(width)
            position = Axis("vector", volume(axes) // width).index * width + lane.index
            if substitute(access, unravel(position, axes)).runs_along(lane):
                return width
    return 1


def _access_cost(
    access: Load, axes: tuple[Axis, ...], width: Count, neighbours: Count
) -> tuple[Count, Count]:
    """(instructions, bytes moved) of one thread's access to a vector along `axes`, where so many
    adjacent threads take adjacent vectors."""
    if set(axes).isdisjoint(access.find(Axis)):
        return 1, DTYPES[access.dtype].bits / 8 / 4
    moved = bytes_an_element(access, axes)
    together = np.clip(neighbours * width, 1, len(moved))
    count = ceil_div(width, widest_run(access, axes))
    # Each instruction touches all the sectors that the vectors lie in.
    return count, width * np.minimum(count * moved[together - 1], SECTOR_BYTES)


def nest_footprint(nest: LoopNest, arch: Architecture, schedule: NestSchedule) -> Footprint:
    width, row_width = schedule.width, schedule.row_width
    teams, rows = schedule.threads // schedule.members, nest.rows
    instructions = traffic = round_trips = registers = 0
    for each in (passes := passes_of(nest)):
        trips = schedule.trips(each.axes)
        instructions = instructions + trips * (1 + each.operations) * width
        instructions = instructions + each.row_operations * row_width
        waits = in_flight = held = 0
        for access in each.accesses:
            along = _access_cost(access.place, each.axes, width, schedule.members)
            across = _access_cost(access.place, rows, width, teams)
            count, moved = (
                np.where(schedule.along, *pair) for pair in zip(along, across, strict=True)
            )
            times = trips if access.moves else 1
            if not access.moves:
                # The members of a team share it.
                moved = moved / schedule.members
            in_flight = in_flight + np.minimum(times, MAX_UNROLL) * width
            if access.repeats:
                held = held + times * width * (trips <= MAX_UNROLL)
                times = np.where(trips <= MAX_UNROLL, 0, times)
            instructions = instructions + times * count * (4 + len(access.place.index.terms))
            traffic = traffic + times * moved
            waits = np.maximum(waits, access.is_load * ceil_div(times, MAX_UNROLL))
        round_trips = round_trips + waits
        registers = np.maximum(registers, 24 + np.maximum(held, np.minimum(in_flight, 104)))
    places = (access.place for each in passes for access in each.accesses)
    largest = max(places, key=lambda place: volume(place.index.find(Axis)))
    lds_bytes = schedule.lds_bytes(nest, arch)
    reductions = len(nest.reductions)
    shuffles = np.log2(schedule.members)
    # Only floats are shuffled within a wave first.
    sharers = schedule.threads // (arch.wave_size if reduces_only_floats(nest) else 1)
    lds_reads = np.minimum(schedule.members, sharers) * (lds_bytes > 0)
    exchanged = reductions * row_width
    return Footprint(
        workgroups=schedule.workgroups(nest),
        threads=schedule.threads,
        lds_bytes=lds_bytes,
        registers=registers,
        vector_bytes=np.minimum(bytes_of(width, largest.dtype), VECTOR_BYTES),
        multiply_adds=0,
        other_instructions=20 + instructions + exchanged * (shuffles * 8 + lds_reads),
        lds_traffic_bytes=exchanged * (shuffles + lds_reads) * schedule.threads * 4,
        cache_traffic_bytes=traffic * schedule.threads,
        round_trips=round_trips,
        barriers=2 * reductions * (lds_bytes > 0),
        memory_bytes=loaded_bytes(*nest.values) + stored_bytes(nest.stores),
    )


def accumulate(vectors: Vectors, combine: str, term: Node, sums: Sequence[Value]) -> list[Value]:
    """`sums` combined with one more term."""
    if combine == "add" and isinstance(term, Op) and (term.name, term.kind) == ("mul", "float32"):
        lanes = zip(*map(vectors, term.args), sums, strict=True)
        return [vectors.kernel.bind(multiply_add(*lane)) for lane in lanes]
    lanes = zip(sums, vectors(term), strict=True)
    return [vectors.kernel.bind(FUNCTIONS[combine](*lane)) for lane in lanes]


@dataclass(frozen=True)
class _Row:
    """A team's walk over the axes of its row."""

    teams: Teams
    vectors: Vectors
    schedule: NestSchedule

    @contextmanager
    def visit(self, axes: Sequence[Axis]) -> Iterator[tuple[Node, dict[Axis, Index]]]:
        """Yields whether the point is inside `axes`, and the nearest one that is."""
        kernel, size = self.teams.kernel, volume(axes)
        lane = self.vectors.lane if self.schedule.along else lane_axis(1)
        trips = int(self.schedule.trips(axes))
        unroll = ceil_div(trips, ceil_div(trips, MAX_UNROLL))
        with (
            kernel.loop("trip", ceil_div(trips, unroll)) as outer,
            kernel.loop("unrolled", unroll, unrolled=True) as inner,
        ):
            slot = (outer * unroll + inner) * self.teams.members + self.teams.member
            position = slot * lane.extent + lane.index
            yield within(position, size), unravel(nearest_inside(position, lane, size), axes)

    def reduce(self, reduction: Reduce) -> list[Value]:
        kernel, width, kind = self.teams.kernel, self.vectors.lane.extent, _summed_as(reduction)
        function = FUNCTIONS[reduction.combine]
        term = Reduce(reduction.combine, reduction.axes, cast(reduction.body, kind))
        sums = kernel.registers("sums", width, kind)
        sums.fill(tirx.const(term.neutral.value, kind))
        with self.visit(term.axes) as (inside, point):
            value = apply("select", inside, substitute(term.body, point), term.neutral)
            so_far = [sums[n] for n in range(width)]
            for lane, total in enumerate(accumulate(self.vectors, term.combine, value, so_far)):
                sums[lane] = total
        values = [sums[lane] for lane in range(width)]
        while self.schedule.along and len(values) > 1:
            values = [function(*values[at : at + 2]) for at in range(0, len(values), 2)]
        totals = self.teams.combine(reduction.combine, values, kind)
        return [total > 0 for total in totals] if reduction.kind == "bool" else totals


def nest_kernel(
    name: str,
    nest: LoopNest,
    buffers: Mapping[str, Buffer],
    arch: Architecture,
    schedule: NestSchedule,
) -> Kernel:
    def emit(kernel: KernelBuilder) -> None:
        teams = Teams(kernel, schedule.members, bool(schedule.along), arch.wave_size)
        vectors = Vectors(kernel, lane_axis(schedule.width))
        lane, rows = lane_axis(schedule.row_width), volume(nest.rows)
        row = (kernel.workgroup * teams.count + teams.team) * lane.extent + lane.index
        point = unravel(nearest_inside(row, lane, rows), nest.rows)
        stores = [store.at(point) for store in nest.stores]
        walk = _Row(teams, vectors, schedule)
        for reduction in find_in((store.value for store in stores), Reduce):
            vectors.define(reduction, walk.reduce(reduction))
        with walk.visit(nest.columns) as (inside, column):
            for store in stores:
                vectors.store(store.at(column).only_if(both(within(row, rows), inside)))

    return build_kernel(name, buffers, emit, nest_footprint(nest, arch, schedule))


def elementwise_schedule(nest: LoopNest, gpu: Gpu) -> NestSchedule:
    """A schedule for a small helper kernel, which is not worth a search of its own."""
    threads = 128 if gpu.arch.max_threads >= 128 else gpu.arch.wave_size
    return NestSchedule(threads, members=1, width=math.gcd(volume(nest.axes), 4), along=0)
