"""Fused attention: the scores and probabilities of a block of keys never leave LDS.

A workgroup takes some queries of one head and walks the keys block by block. It keeps a running
maximum and sum for each query, and rescales the output so far whenever the maximum grows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate

import numpy as np

from hwparams.gpu import Gpu
from hwparams.matrix import instructions_of
from hwparams.occupancy import Count, ceil_div, round_up
from strategies.interface import Footprint, Knobs, Program, Strategy, keep, product
from strategies.kernels.builder import (
    KernelBuilder,
    Lds,
    Registers,
    Value,
    build_kernel,
    pack,
    unpack,
)
from strategies.kernels.engine import Engine, piece_values
from strategies.kernels.epilogue import Epilogue
from strategies.kernels.functions import FUNCTIONS, exp, number, select
from strategies.kernels.matrix_engine import MatrixEngine
from strategies.kernels.staging import Source, Staging
from strategies.kernels.teams import Teams
from strategies.kernels.values import Vectors, lane_axis, narrow
from strategies.kernels.vector_engine import VectorEngine
from strategies.tasks.expression import within
from strategies.tasks.index import Index, as_index, unravel, volume
from strategies.tasks.task import Attention, SafeAttention, Task

QUAD = 4
LOWEST = -float(np.finfo(np.float32).max)


def _engine(gpu: Gpu, knobs: Knobs, columns: Count, depth: Count) -> Engine:
    """The knobs' threads, laid over at least so many columns and so much depth."""
    rows, down, across = knobs["rows"], knobs["down"], knobs["across"]
    if "instruction" not in knobs:
        thread_columns = round_up(ceil_div(columns, across), QUAD)
        return VectorEngine(rows, thread_columns, down, across, 1, ceil_div(depth, 2 * QUAD) * 2)
    unit = MatrixEngine(gpu.arch, knobs["instruction"], rows, 1, down, across, 1, 1)
    slices = 1 << np.ceil(np.log2(ceil_div(depth, unit.slice_depth))).astype(int)
    return replace(unit, blocks_across=ceil_div(columns, across * unit.block), slices=slices)


@dataclass(frozen=True)
class _Fused:
    task: Task
    gpu: Gpu
    knobs: Knobs

    @cached_property
    def body(self) -> Attention:
        assert isinstance(self.task.body, Attention)
        return self.task.body

    @cached_property
    def engines(self) -> tuple[Engine, Engine]:
        """For the scores, and for mixing the values."""
        keys = self.knobs["keys"]
        scoring = _engine(self.gpu, self.knobs, keys, volume(self.body.scores.depth))
        return scoring, _engine(self.gpu, self.knobs, self.body.mix.column.extent, keys)

    @property
    def threads(self) -> Count:
        return self.engines[0].group_threads

    @property
    def queries(self) -> Count:
        return self.engines[0].left.outer

    @property
    def blocks(self) -> Count:
        return ceil_div(self.body.scores.column.extent, self.knobs["keys"])

    @cached_property
    def stagings(self) -> list[Staging]:
        """Of the queries, the keys and the values."""
        scores, mix, (first, second) = self.body.scores, self.body.mix, self.engines
        return [
            Staging(Source(scores.left, scores.rows, scores.depth), first.left, self.threads),
            Staging(
                Source(scores.right, (scores.column,), scores.depth), first.right, self.threads
            ),
            Staging(Source(mix.right, (mix.column,), mix.depth), second.right, self.threads),
        ]

    @property
    def score_pitch(self) -> Count:
        return self.knobs["keys"] + QUAD

    @property
    def lds_sizes(self) -> list[Count]:
        """Queries, keys, values, probabilities, scores, and a factor for each query."""
        tiles = [*(staging.layout.bytes for staging in self.stagings), self.engines[1].left.bytes]
        return [*tiles, self.queries * self.score_pitch * 4, self.queries * 4]

    @property
    def is_sensible(self) -> Count:
        first, second = self.engines
        keys = self.knobs["keys"]
        members = self.threads // self.queries
        return (
            reduce(np.logical_and, [staging.fits for staging in self.stagings])
            & (first.right.outer == keys)
            & (second.left.depth == keys)
            & (self.threads >= self.gpu.arch.wave_size)
            & (self.threads <= 512)
            & (members >= 1)
            & (members <= np.minimum(keys // QUAD, self.gpu.arch.wave_size))
            & (keys < max(2 * self.body.scores.column.extent, 65))
            & (self.queries < max(2 * volume(self.body.scores.rows), 33))
        )

    @property
    def footprint(self) -> Footprint:
        costs = [engine.cost for engine in self.engines]
        queries, *walked = self.stagings
        blocks = self.blocks
        batch, rows, _, _ = self.body.scores.sizes
        scores = self.queries * self.knobs["keys"]

        def total(name: str, *parts: object) -> Count:
            return sum(getattr(part, name) for part in parts)

        per_block = total("other_instructions", *costs) + total("instructions", *walked)
        return Footprint(
            workgroups=batch * ceil_div(rows, self.queries),
            threads=self.threads,
            lds_bytes=sum(self.lds_sizes),
            registers=30 + total("registers", *costs, *walked),
            vector_bytes=16,
            multiply_adds=blocks * total("multiply_adds", *costs),
            other_instructions=100
            + queries.instructions
            + blocks * (per_block + 60 + 14 * scores / self.threads),
            lds_traffic_bytes=blocks * (total("lds_traffic_bytes", *costs, *walked) + 12 * scores),
            cache_traffic_bytes=2 * queries.loaded_bytes + blocks * total("loaded_bytes", *walked),
            round_trips=blocks,
            barriers=4 * blocks + 2,
            memory_bytes=self.task.touched_bytes,
            matrix_cycles=blocks * total("matrix_cycles", *costs),
        )


class _Workgroup:
    def __init__(self, fused: _Fused, kernel: KernelBuilder) -> None:
        self.fused, self.kernel, (self.first, self.second) = fused, kernel, fused.engines
        body = fused.body
        batch, tile = divmod(kernel.workgroup, ceil_div(volume(body.scores.rows), fused.queries))
        self.first_query = tile * fused.queries
        self.stagings = [
            replace(staging, source=staging.source.at(unravel(batch, user.batch)))
            for staging, user in zip(
                fused.stagings, (body.scores, body.scores, body.mix), strict=True
            )
        ]
        dtypes = [*[self.first.left.dtype] * 4, "float32", "float32"]
        starts = accumulate(fused.lds_sizes[:-1], initial=0)
        self.windows = [
            Lds(dtype, as_index(start)) for dtype, start in zip(dtypes, starts, strict=True)
        ]
        self.teams = Teams(
            kernel, int(fused.threads // fused.queries), True, fused.gpu.arch.wave_size
        )
        self.scoring = Epilogue(Vectors(kernel, lane_axis(QUAD)), body.scores, batch)
        self.finishing = Epilogue(
            Vectors(kernel, lane_axis(self.second.piece_width)), body.mix, batch
        )

    def _fetch(self, held: list[Registers], block: Index) -> None:
        start = block * self.fused.knobs["keys"]
        self.stagings[1].fetch(held[1], start, Index())
        self.stagings[2].fetch(held[2], Index(), start)

    def _quads(self) -> list[Index]:
        """The first of each four keys that this thread takes the softmax of."""
        teams = self.teams
        return [
            teams.member * QUAD + at
            for at in range(0, self.fused.knobs["keys"], teams.members * QUAD)
        ]

    def _score(self) -> None:
        kernel, engine, (queries, keys, _, _, scores, _) = self.kernel, self.first, self.windows
        sums = engine.zeroed_sums(kernel)
        engine.multiply(sums, Index(), kernel.thread, queries, keys)
        for piece in range(engine.pieces):
            row, column = engine.place(kernel.thread, as_index(piece))
            values = piece_values(engine, sums, piece)
            for at in range(0, len(values), QUAD):
                place = row * self.fused.score_pitch + column + at
                kernel.store_lds(scores, place, pack(values[at : at + QUAD]), QUAD)

    def _softmax(self, start: Index, running: Registers) -> None:
        """Updates the running maximum and sum, and leaves what the output so far must shrink by."""
        kernel, teams, (*_, scores, _) = self.kernel, self.teams, self.windows
        vectors, logits = self.scoring.vectors, []
        for key in self._quads():
            sums = unpack(
                kernel.load_lds(scores, teams.team * self.fused.score_pitch + key, QUAD), QUAD
            )
            values = self.scoring.values(self.first_query + teams.team, start + key, sums)
            real = vectors(
                within(start + key + vectors.lane.index, self.fused.body.scores.column.extent)
            )
            logits += [
                kernel.bind(select(*pair, number(-np.inf)))
                for pair in zip(real, values, strict=True)
            ]
        largest = running[0]
        for logit in logits:
            largest = FUNCTIONS["max"](largest, logit)
        (largest,) = teams.combine("max", [largest], "float32")
        weights, shrink = [exp(logit - largest) for logit in logits], exp(running[0] - largest)
        total = sum(weights, running[1] * shrink)
        self._store_probabilities(weights)
        if isinstance(self.fused.body, SafeAttention):
            # A score of NaN or +inf makes the whole softmax NaN, and so the guard makes it zero.
            is_undefined = kernel.bind(FUNCTIONS["not"](largest < number(np.inf)))
            shrink, total = (
                kernel.bind(select(is_undefined, number(0), x)) for x in (shrink, total)
            )
            with kernel.when(is_undefined):
                self._store_probabilities([number(0)] * len(weights))
        running[0], running[1] = largest, total
        self._publish(shrink)

    def _store_probabilities(self, weights: list[Value]) -> None:
        window = self.windows[3]
        for at, key in enumerate(self._quads()):
            quad = pack([narrow(weight, window.dtype) for weight in weights[at * QUAD :][:QUAD]])
            self.kernel.store_lds(window, self.second.left.index(self.teams.team, key), quad, QUAD)

    def _publish(self, factor: Value) -> None:
        with self.kernel.when(self.kernel.below(self.teams.member, 1)):
            self.kernel.store_lds(self.windows[-1], self.teams.team, factor, 1)
        self.kernel.barrier()

    def _scaled(self, sums: Registers, piece: int) -> list[Value]:
        row, _ = self.second.place(self.kernel.thread, as_index(piece))
        factor = self.kernel.load_lds(self.windows[-1], row, 1)
        return [
            self.kernel.bind(value * factor) for value in piece_values(self.second, sums, piece)
        ]

    def _rescale(self, sums: Registers) -> None:
        scaled: dict[tuple[int, int], Value] = {}
        for piece in range(self.second.pieces):
            scaled.update(zip(self.second.slots(piece), self._scaled(sums, piece), strict=True))
        for register in sorted({register for register, _ in scaled}):
            sums[register] = pack([scaled[slot] for slot in sorted(scaled) if slot[0] == register])

    def emit(self) -> None:
        kernel, blocks, windows = self.kernel, self.fused.blocks, self.windows
        held = [staging.allocate(kernel) for staging in self.stagings]
        self.stagings[0].fetch(held[0], self.first_query, Index())
        self._fetch(held, Index())
        sums, running = self.second.zeroed_sums(kernel), kernel.registers("running", 2, "float32")
        running[0], running[1] = number(LOWEST), number(0)
        with kernel.loop("block", blocks) as block:
            start = block * self.fused.knobs["keys"]
            for key in self._quads():
                self.scoring.fetch(self.first_query + self.teams.team, start + key)
            with kernel.when(kernel.below(block, 1)):
                self.stagings[0].commit(held[0], windows[0], self.first_query, Index())
            self.stagings[1].commit(held[1], windows[1], start, Index())
            self.stagings[2].commit(held[2], windows[2], Index(), start)
            kernel.barrier()
            if blocks > 1:
                with kernel.when(kernel.below(block + 1, blocks)):
                    self._fetch(held, kernel.known_below("later", block + 1, blocks))
            self._score()
            kernel.barrier()
            self._softmax(start, running)
            if blocks > 1:
                self._rescale(sums)
            self.second.multiply(sums, Index(), kernel.thread, windows[3], windows[2])
            kernel.barrier()
        (total,) = self.teams.combine("add", [running[1]], "float32")
        if isinstance(self.fused.body, SafeAttention):
            # It is at least 1, unless every weight is zero.
            total = FUNCTIONS["max"](total, number(0.5))
        self._publish(1.0 / total)
        for piece in range(self.second.pieces):
            row, column = self.second.place(kernel.thread, as_index(piece))
            self.finishing.store(self.first_query + row, column, self._scaled(sums, piece))


def spaces(task: Task, gpu: Gpu) -> Iterator[Knobs]:
    if not isinstance(task.body, Attention):
        return
    keys = (16, 32, 64, 128, 256)
    on_waves = product(rows=(1, 2), down=(1, 2, 4), across=(1, 2, 4, 8), keys=keys)
    usable = instructions_of(gpu.arch, task.precision)
    families: list[Knobs] = [{**on_waves, "instruction": row.name} for row in usable]
    families.append(
        product(rows=(1, 2, 4), down=(2, 4, 8, 16, 32), across=(4, 8, 16, 32), keys=keys)
    )
    for knobs in families:
        yield keep(knobs, _Fused(task, gpu, knobs).is_sensible)


def footprints(task: Task, gpu: Gpu, knobs: Knobs) -> list[Footprint]:
    return [_Fused(task, gpu, knobs).footprint]


def build(task: Task, gpu: Gpu, knobs: Knobs) -> Program:
    fused = _Fused(task, gpu, knobs)
    kernel = build_kernel(
        "attention", task.buffers, lambda k: _Workgroup(fused, k).emit(), fused.footprint
    )
    return Program((kernel,))


STRATEGY = Strategy("attention", spaces, footprints, build)
