"""Attention whose scores pass through LDS, so that any engine can compute them.

It serves the vector ALU, and on the matrix cores few queries, since several waves can share one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate

import numpy as np

from hwparams.gpu import Gpu
from hwparams.matrix import instructions_of
from hwparams.occupancy import Count, ceil_div, power_of_two_above, round_up
from strategies.interface import Footprint, Knobs, product
from strategies.kernels.attention.walk import Walk
from strategies.kernels.attention.walker import LOWEST, Block, Piece, Walker, scale_sums
from strategies.kernels.builder import KernelBuilder, Lds, Registers, Value, pack, unpack
from strategies.kernels.engine import Engine, piece_values
from strategies.kernels.functions import exp, max_dropping_nan, number
from strategies.kernels.matrix_engine import MatrixEngine
from strategies.kernels.staging import Staging
from strategies.kernels.teams import Teams
from strategies.kernels.transposing import staging_for
from strategies.kernels.values import narrow
from strategies.kernels.vector_engine import VectorEngine
from strategies.tasks.expression import TRUE
from strategies.tasks.index import Index, as_index, volume
from strategies.tasks.node import Node
from strategies.tasks.task import Attention, Task

QUAD = 4


def tiles_in_lds(task: Task, gpu: Gpu) -> Iterator[Knobs]:
    keys = (16, 32, 64, 128, 256)
    on_waves = product(rows=(1, 2), down=(1, 2, 4), across=(1, 2, 4, 8), keys=keys)
    for row in instructions_of(gpu.arch, task.precision):
        yield {**on_waves, "instruction": row.name}
    yield product(rows=(1, 2, 4), down=(2, 4, 8, 16, 32), across=(4, 8, 16, 32), keys=keys)


def _engine(gpu: Gpu, knobs: Knobs, columns: Count, depth: Count) -> Engine:
    """The knobs' threads, laid over at least so many columns and so much depth."""
    rows, down, across = knobs["rows"], knobs["down"], knobs["across"]
    if "instruction" not in knobs:
        thread_columns = round_up(ceil_div(columns, across), QUAD)
        return VectorEngine(rows, thread_columns, down, across, 1, ceil_div(depth, 2 * QUAD) * 2)
    unit = MatrixEngine(gpu.arch, knobs["instruction"], rows, 1, down, across, 1, 1)
    slices = power_of_two_above(ceil_div(depth, unit.slice_depth))
    return replace(unit, blocks_across=ceil_div(columns, across * unit.block), slices=slices)


@dataclass(frozen=True)
class InLds:
    task: Task
    gpu: Gpu
    knobs: Knobs

    @cached_property
    def engines(self) -> tuple[Engine, Engine]:
        """For the scores, and for mixing the values."""
        body, keys = self.task.body, self.knobs["keys"]
        assert isinstance(body, Attention)
        scoring = _engine(self.gpu, self.knobs, keys, volume(body.scores.depth))
        return scoring, _engine(self.gpu, self.knobs, body.mix.column.extent, keys)

    @cached_property
    def walk(self) -> Walk:
        return Walk.of(self.task, self.gpu, self.knobs, self.engines[0].left.outer)

    @property
    def threads(self) -> Count:
        return self.engines[0].group_threads

    @cached_property
    def stagings(self) -> list[Staging]:
        """Of the queries, the keys and the values."""
        scoring, mixing = self.engines
        layouts = scoring.left, scoring.right, mixing.right
        staging = staging_for if "instruction" in self.knobs else Staging
        sides = zip(self.walk.sources, layouts, strict=True)
        return [staging(source, layout, self.threads) for source, layout in sides]

    @property
    def score_pitch(self) -> Count:
        return self.walk.keys + QUAD

    @property
    def lds_sizes(self) -> list[Count]:
        """Queries, keys, values, weights, products, and a factor for each query."""
        tiles = [*(staging.layout.bytes for staging in self.stagings), self.engines[1].left.bytes]
        return [*tiles, self.walk.queries * self.score_pitch * 4, self.walk.queries * 4]

    @property
    def is_sensible(self) -> Count:
        (first, second), keys = self.engines, self.walk.keys
        members = self.threads // self.walk.queries
        return (
            reduce(np.logical_and, [staging.fits for staging in self.stagings])
            & self.walk.is_sensible
            & (first.right.outer == keys)
            & (second.left.depth == keys)
            & (self.threads >= self.gpu.arch.wave_size)
            & (self.threads <= 512)
            & (members >= 1)
            & (members <= np.minimum(keys // QUAD, self.gpu.arch.wave_size))
        )

    @property
    def footprint(self) -> Footprint:
        walk, costs = self.walk, [engine.cost for engine in self.engines]
        queries, *walked = self.stagings
        blocks, scores = walk.mean_blocks, walk.queries * walk.keys

        def total(name: str, *parts: object) -> Count:
            return sum(getattr(part, name) for part in parts)

        sums = self.engines[1].pieces * self.engines[1].piece_width
        softmax = 80 + (20 + walk.mask_instructions) * scores / self.threads + sums
        per_block = total("other_instructions", *costs) + total("instructions", *walked) + softmax
        return Footprint(
            workgroups=walk.workgroups,
            threads=self.threads,
            lds_bytes=sum(self.lds_sizes),
            registers=30 + total("registers", *costs, *walked),
            vector_bytes=16,
            multiply_adds=blocks * total("multiply_adds", *costs),
            other_instructions=100 + queries.instructions + blocks * per_block,
            lds_traffic_bytes=blocks * (total("lds_traffic_bytes", *costs, *walked) + 12 * scores),
            cache_traffic_bytes=2 * queries.loaded_bytes
            + blocks * (total("loaded_bytes", *walked) + walk.mask_bytes),
            round_trips=blocks + walk.skips,
            barriers=4 * blocks + 2,
            memory_bytes=self.task.touched_bytes,
            matrix_cycles=blocks * total("matrix_cycles", *costs),
        )

    def emit(self, kernel: KernelBuilder) -> None:
        _Workgroup(self, kernel).emit()


class _Workgroup:
    def __init__(self, schedule: InLds, kernel: KernelBuilder) -> None:
        self.schedule, self.kernel = schedule, kernel
        self.scoring, self.mixing = schedule.engines
        self.walker = Walker(schedule.walk, kernel)
        self.stagings = [self.walker.at_own_head(staging) for staging in schedule.stagings]
        dtypes = [*[self.scoring.left.dtype] * 4, "float32", "float32"]
        starts = accumulate(schedule.lds_sizes[:-1], initial=0)
        self.queries, self.keys, self.values, self.weights, self.products, self.factors = (
            Lds(dtype, as_index(start)) for dtype, start in zip(dtypes, starts, strict=True)
        )
        members = int(schedule.threads // schedule.walk.queries)
        self.teams = Teams(kernel, members, True, schedule.gpu.arch.wave_size)
        self.pieces = [
            Piece(self.teams.team, self.teams.member * QUAD + key)
            for key in range(0, schedule.walk.keys, members * QUAD)
        ]
        """The scores that this thread takes the softmax of."""

    def _multiply_keys(self) -> None:
        kernel, engine = self.kernel, self.scoring
        sums = engine.zeroed_sums(kernel)
        engine.multiply(sums, Index(), kernel.thread, self.queries, self.keys)
        for piece in range(engine.pieces):
            row, column = engine.place(kernel.thread, as_index(piece))
            values = piece_values(engine, sums, piece)
            for at in range(0, len(values), QUAD):
                place = row * self.schedule.score_pitch + column + at
                kernel.store_lds(self.products, place, pack(values[at : at + QUAD]), QUAD)

    def _softmax(self, block: Block, running: Registers) -> Value:
        """Updates the highest score and the sum of weights. Gives what earlier sums shrink by."""
        kernel, pitch = self.kernel, self.schedule.score_pitch
        gain, scores = self.schedule.walk.gain, []
        for piece in self.pieces:
            products = kernel.load_lds(self.products, piece.query * pitch + piece.key, QUAD)
            scores.append(self.walker.scores(block, piece, unpack(products, QUAD)))
        highest = reduce(max_dropping_nan, (x for quad in scores for x in quad), running[0])
        (highest,) = self.teams.combine("max", [kernel.bind_opaque(highest)], "float32")
        highest = kernel.bind_opaque(highest)
        shrink = exp((running[0] - highest) * gain)
        total = running[1] * shrink
        for piece, quad in zip(self.pieces, scores, strict=True):
            weights = [exp((score - highest) * gain) for score in quad]
            total = kernel.bind_opaque(sum(weights, total))
            stored = pack([narrow(weight, self.weights.dtype) for weight in weights])
            place = self.mixing.left.index(piece.query, piece.key)
            kernel.store_lds(self.weights, place, stored, QUAD)
        running[0], running[1] = highest, total
        return shrink

    def _publish(self, window: Lds, numbers: list[Value]) -> None:
        """From a query's team to the threads that hold its sums."""
        with self.kernel.when(self.kernel.below(self.teams.member, 1)):
            count = len(numbers)
            self.kernel.store_lds(window, self.teams.team * count, pack(numbers), count)
        self.kernel.barrier()

    def _published(self, window: Lds, piece: int, count: int) -> Value:
        row, _ = self.mixing.place(self.kernel.thread, as_index(piece))
        return self.kernel.load_lds(window, row * count, count)

    def emit(self) -> None:
        kernel, walker = self.kernel, self.walker
        queries, keys, values = self.stagings
        held_queries, held_keys, held_values = (s.allocate(kernel) for s in self.stagings)

        def fetch(start: Index, wanted: Node = TRUE) -> None:
            keys.fetch(held_keys, start, Index(), wanted)
            values.fetch(held_values, Index(), start, wanted)

        queries.fetch(held_queries, walker.first_query, Index())
        fetch(walker.find_blocks())
        queries.commit(held_queries, self.queries, walker.first_query, Index())
        sums, running = self.mixing.zeroed_sums(kernel), kernel.registers("running", 2, "float32")
        running[0], running[1] = number(LOWEST), number(0)

        def take(block: Block) -> None:
            walker.fetch_mask(block, self.pieces, QUAD)
            keys.commit(held_keys, self.keys, block.start, Index())
            values.commit(held_values, self.values, Index(), block.start)
            kernel.barrier()
            walker.fetch_next(block, fetch)
            self._multiply_keys()
            kernel.barrier()
            self._publish(self.factors, [self._softmax(block, running)])
            if self.schedule.walk.most_blocks > 1:
                scale_sums(self.mixing, sums, lambda piece: self._published(self.factors, piece, 1))
            self.mixing.multiply(sums, Index(), kernel.thread, self.weights, self.values)
            kernel.barrier()

        walker.walk_blocks(take)
        (total,) = self.teams.combine("add", [running[1]], "float32")
        self._publish(self.products, [running[0], total])
        for piece in range(self.mixing.pieces):
            row, column = self.mixing.place(kernel.thread, as_index(piece))
            weighted = piece_values(self.mixing, sums, piece)
            highest, total = unpack(self._published(self.products, piece, 2), 2)
            walker.finish(row, column, weighted, highest, total)
