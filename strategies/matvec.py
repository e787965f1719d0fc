"""Matrix times vector: with a few rows at most, the job is to stream the weights once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from hwparams.gpu import Gpu
from hwparams.occupancy import Count, ceil_div
from strategies.interface import (
    Footprint,
    Knobs,
    PackedWeight,
    Program,
    Strategy,
    keep,
    powers_of_two,
    product,
)
from strategies.kernels.builder import KernelBuilder, build_kernel, multiply_add
from strategies.kernels.epilogue import Epilogue
from strategies.kernels.nest import widest_run
from strategies.kernels.teams import Teams, exchange_bytes
from strategies.kernels.values import Vectors, lane_axis
from strategies.tasks.dtypes import bytes_of
from strategies.tasks.expression import largest_load, only_where, within
from strategies.tasks.index import as_index, substitute, unravel, volume
from strategies.tasks.task import Buffer, Contraction, LoopNest, Task, loaded_bytes

MAX_ROWS = 4


@dataclass(frozen=True)
class _Schedule:
    threads: Count
    members: Count
    """Threads that share the sum for a column."""
    columns: Count
    """Columns a team, which share the loads of the vector."""
    unroll: Count


def weights(task: Task, gpu: Gpu, knobs: Knobs) -> list[PackedWeight]:
    """A constant matrix is stored column by column."""
    body = task.body
    assert isinstance(body, Contraction)
    if not task.is_constant(body.right):
        return []
    axes = (*body.batch, body.column, *body.depth)
    buffer = Buffer("columns", body.dtype, volume(axes), constant=True)
    return [PackedWeight(buffer, LoopNest.filling(buffer, axes, body.right))]


@dataclass(frozen=True)
class _Matvec:
    body: Contraction
    buffers: dict[str, Buffer]
    schedule: _Schedule
    wave_size: int

    @staticmethod
    def of(task: Task, gpu: Gpu, knobs: Knobs) -> "_Matvec":
        body, buffers = task.body, task.buffers
        assert isinstance(body, Contraction)
        for packed in weights(task, gpu, knobs):
            buffers[packed.buffer.name] = packed.buffer
            body = replace(body, right=packed.nest.stores[0].place)
        return _Matvec(body, buffers, _Schedule(**knobs), gpu.arch.wave_size)

    @property
    def width(self) -> int:
        return widest_run(largest_load(self.body.right), self.body.depth)

    @property
    def trips(self) -> Count:
        per_trip = self.schedule.members * self.schedule.unroll * self.width
        return ceil_div(volume(self.body.depth), per_trip)

    @property
    def workgroups_per_batch(self) -> Count:
        teams = self.schedule.threads // self.schedule.members
        return ceil_div(self.body.column.extent, teams * self.schedule.columns)

    @property
    def footprint(self) -> Footprint:
        schedule, (batch, rows, _, _) = self.schedule, self.body.sizes
        sums, vectors = rows * schedule.columns, self.trips * schedule.unroll
        vector_bytes = bytes_of(self.width, largest_load(self.body.right).dtype)
        lds_bytes = exchange_bytes(
            schedule.threads, schedule.members, self.wave_size, sums, "float32"
        )
        loads = rows + schedule.columns
        return Footprint(
            workgroups=batch * self.workgroups_per_batch,
            threads=schedule.threads,
            lds_bytes=lds_bytes,
            registers=20 + sums + loads * schedule.unroll * vector_bytes // 4,
            vector_bytes=vector_bytes,
            multiply_adds=vectors * self.width * sums,
            other_instructions=30 + vectors * loads * 4 + sums * 30,
            lds_traffic_bytes=lds_bytes * 2,
            cache_traffic_bytes=vectors * vector_bytes * schedule.threads * (loads - rows * 0.75),
            round_trips=self.trips,
            barriers=2 * (lds_bytes > 0),
            memory_bytes=loaded_bytes(*self.body.expressions),
        )

    def emit(self, kernel: KernelBuilder) -> None:
        body, schedule, (_, rows, columns, depth) = self.body, self.schedule, self.body.sizes
        teams = Teams(kernel, schedule.members, True, self.wave_size)
        batch, block = divmod(kernel.workgroup, self.workgroups_per_batch)
        first = (block * teams.count + teams.team) * schedule.columns
        places = [(as_index(r), first + c) for r in range(rows) for c in range(schedule.columns)]
        epilogue = Epilogue(Vectors(kernel, lane_axis(1)), body, batch)
        for row, column in places:
            epilogue.fetch(row, column)
        sums = kernel.registers("sums", len(places), "float32")
        sums.fill(tirx.const(0, "float32"))
        vectors = Vectors(kernel, lane_axis(self.width))
        with (
            kernel.loop("trip", self.trips) as trip,
            kernel.loop("unrolled", schedule.unroll, unrolled=True) as unrolled,
        ):
            slot = (trip * schedule.unroll + unrolled) * teams.members + teams.member
            position = slot * self.width + vectors.lane.index
            point = unravel(batch, body.batch) | unravel(position, body.depth)
            for at, (row, column) in enumerate(places):
                here = point | unravel(row, body.rows) | {body.column: column.clamp(columns)}
                left, right = (
                    vectors(only_where(within(position, depth), substitute(operand, here)))
                    for operand in (body.left, body.right)
                )
                for a, b in zip(left, right, strict=True):
                    sums[at] = multiply_add(a, b, sums[at])
        totals = teams.combine("add", [sums[at] for at in range(len(places))], "float32")
        with kernel.when(kernel.below(teams.member, 1)):
            for (row, column), total in zip(places, totals, strict=True):
                epilogue.store(row, column, [total])


def spaces(task: Task, gpu: Gpu) -> Iterator[Knobs]:
    if not isinstance(task.body, Contraction) or volume(task.body.rows) > MAX_ROWS:
        return
    knobs = product(
        threads=powers_of_two(gpu.arch.wave_size, 512),
        members=powers_of_two(1, 512),
        columns=(1, 2, 4),
        unroll=(1, 2, 4, 8),
    )
    matvec, (_, _, columns, depth) = _Matvec.of(task, gpu, knobs), task.body.sizes
    schedule = matvec.schedule
    per_trip = schedule.members * schedule.unroll * matvec.width
    yield keep(
        knobs,
        (schedule.members <= schedule.threads)
        & (schedule.columns <= columns)
        & (per_trip < 2 * depth)
        & (schedule.members >= min(8, depth // matvec.width // 2)),
    )


def footprints(task: Task, gpu: Gpu, knobs: Knobs) -> list[Footprint]:
    return [_Matvec.of(task, gpu, knobs).footprint]


def build(task: Task, gpu: Gpu, knobs: Knobs) -> Program:
    matvec = _Matvec.of(task, gpu, knobs)
    kernel = build_kernel("matvec", matvec.buffers, matvec.emit, matvec.footprint)
    return Program((kernel,))


STRATEGY = Strategy("matvec", spaces, footprints, build, weights)
