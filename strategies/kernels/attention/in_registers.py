"""Attention on the matrix cores, with the scores in registers from one product to the next.

Each wave has queries of its own. The first product leaves a lane with one query's scores for a few
neighbouring keys, and that is just what the lane must feed to the second. So only the keys and the
values pass through LDS, and the lanes that share a query exchange nothing but its highest score.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from tvm import tirx

from hwparams.gpu import Gpu
from hwparams.matrix import instructions_of
from hwparams.occupancy import Count, ceil_div, power_of_two_above, register_limit
from strategies.interface import Footprint, Knobs, product
from strategies.kernels.attention.walk import Walk
from strategies.kernels.attention.walker import BOUNDS, LOWEST, Block, Piece, Walker, scale_sums
from strategies.kernels.builder import (
    KernelBuilder,
    Lds,
    Registers,
    Value,
    multiply_add,
    pack,
    unpack,
)
from strategies.kernels.engine import piece_values
from strategies.kernels.functions import fast_exp2, max_dropping_nan, number, select
from strategies.kernels.matrix_engine import LEFT, MatrixEngine, Operand
from strategies.kernels.staging import Staging
from strategies.kernels.teams import shuffle_xor
from strategies.kernels.transposing import staging_for
from strategies.kernels.values import narrow
from strategies.tasks.expression import TRUE, Load
from strategies.tasks.index import Index, as_index, volume
from strategies.tasks.node import Node
from strategies.tasks.task import Attention, Task

MAX_THREADS = 512
MAX_UNSHARED_COLUMNS = 128
WEIGHT_EXPONENT = 8
"""Weights are 2^8 times too large, and so is their sum. Fewer are then subnormal in fp16."""
_BLOCKS_AT_ONCE = 2
"""With just one, each instruction would wait for the result of the one before."""
Operands = dict[Operand, list[Value]]


def tiles_in_registers(task: Task, gpu: Gpu) -> Iterator[Knobs]:
    assert isinstance(task.body, Attention)
    tiles = product(
        rows=(1, 2),
        waves=(1, 2, 4, 8),
        keys=(32, 64, 128),
        buffers=(1, 2),
        holds_queries=(0, 1),
        column_tiles=(1, 2) if task.body.mix.column.extent > MAX_UNSHARED_COLUMNS else (1,),
    )
    for row in instructions_of(gpu.arch, task.precision):
        yield {**tiles, "instruction": row.name}


@dataclass(frozen=True)
class InRegisters:
    """With one buffer, the values are loaded during the first product and the next keys during the
    second. With two, both are loaded a block ahead, and a block needs one barrier instead of two.
    """

    task: Task
    gpu: Gpu
    knobs: Knobs

    @cached_property
    def _unit(self) -> MatrixEngine:
        rows, waves = self.knobs["rows"], self.knobs["waves"]
        return MatrixEngine(self.gpu.arch, self.knobs["instruction"], rows, 1, waves, 1, 1, 1)

    @cached_property
    def walk(self) -> Walk:
        return Walk.of(self.task, self.gpu, self.knobs, self._unit.left.outer)

    @property
    def threads(self) -> Count:
        return self._unit.group_threads

    @cached_property
    def _scoring_unit(self) -> MatrixEngine:
        """The second product takes the depth in the order of the scores, but this one may take it
        in whichever is quickest to read."""
        return replace(self._unit, interleaved=1)

    @property
    def head_slices(self) -> int:
        return int(ceil_div(volume(self.walk.body.scores.depth), self._scoring_unit.slice_depth))

    @cached_property
    def scoring(self) -> MatrixEngine:
        blocks, slices = self.walk.keys // self._unit.block, power_of_two_above(self.head_slices)
        return replace(self._scoring_unit, blocks_across=blocks, slices=slices)

    @cached_property
    def mixing(self) -> MatrixEngine:
        unit, walk = self._unit, self.walk
        blocks = ceil_div(walk.body.mix.column.extent, unit.block * walk.column_tiles)
        return replace(unit, blocks_across=blocks, slices=walk.keys // unit.slice_depth)

    @cached_property
    def stagings(self) -> list[Staging]:
        """Of the queries, the keys and the values."""
        layouts = self.scoring.left, self.scoring.right, self.mixing.right
        sides = zip(self.walk.sources, layouts, strict=True)
        return [staging_for(source, layout, self.threads) for source, layout in sides]

    @property
    def block_bytes(self) -> Count:
        """Of LDS, for the keys and the values."""
        return self.scoring.right.bytes + self.mixing.right.bytes

    @property
    def _walked_bytes(self) -> Count:
        return self.block_bytes * np.minimum(self.knobs["buffers"], self.walk.most_blocks)

    @property
    def queries_start(self) -> Count:
        """In LDS. Those that go on to registers lie where nothing is written before the loop's
        first barrier."""
        late = np.where(self.knobs["buffers"] == 1, self.scoring.right.bytes, self.block_bytes)
        return np.where(self.knobs["holds_queries"], late, self._walked_bytes)

    @property
    def is_sensible(self) -> Count:
        knobs, limit = self.knobs, register_limit(self.gpu.arch, self.threads)
        # A single block is loaded all at once, and uses its queries only once.
        suits_one_block = (knobs["buffers"] == 2) & (knobs["holds_queries"] == 0)
        return (
            reduce(np.logical_and, [staging.fits for staging in self.stagings])
            & self.walk.is_sensible
            & (self.threads <= MAX_THREADS)
            & ((self.walk.most_blocks > 1) | suits_one_block)
            & (self._registers <= limit)
        )

    @property
    def _query_words(self) -> Count:
        return self.head_slices * self.scoring.blocks_down * self.scoring.operand_words

    @property
    def _registers(self) -> Count:
        """A low guess. What needs more by it is sure to spill, and is very slow to compile."""
        knobs, (_, keys, values) = self.knobs, self.stagings
        scores, sums = (e.pieces * e.piece_width for e in (self.scoring, self.mixing))
        staged = np.where(
            knobs["buffers"] == 1,
            np.maximum(keys.registers, values.registers),
            keys.registers + values.registers,
        )
        operands = knobs["holds_queries"] * self._query_words + 4 * self.mixing.operand_words
        masks = scores * bool(self.walk.edge_score.find(Load))
        return 30 + scores + scores // 2 + masks + sums + staged + operands

    @property
    def footprint(self) -> Footprint:
        walk, scoring, mixing, knobs = self.walk, self.scoring, self.mixing, self.knobs
        queries, keys, values = self.stagings
        blocks, holds = walk.mean_blocks, knobs["holds_queries"]
        scores, sums = (engine.pieces * engine.piece_width for engine in (scoring, mixing))
        # The keys' tile is padded to a power of two, but only its real slices are multiplied.
        real_share = self.head_slices / scoring.slices
        key_words = self.head_slices * scoring.blocks_across * scoring.operand_words
        reads = (key_words + (1 - holds) * self._query_words) / 4
        reads += mixing.right_chunks

        def total(name: str) -> Count:
            return real_share * getattr(scoring.cost, name) + getattr(mixing.cost, name)

        softmax = scores * (7 + walk.mask_instructions + 2 * scoring.row.repeats) + sums
        issued = total("matrix_instructions") * self.gpu.arch.matrix_overlap
        per_block = 40 + softmax + reads + issued + keys.instructions + values.instructions
        lds_bytes = np.maximum(self._walked_bytes, self.queries_start + queries.lds_bytes)
        return Footprint(
            workgroups=walk.workgroups,
            threads=self.threads,
            lds_bytes=np.maximum(lds_bytes, walk.skips * self.threads * BOUNDS * 4),
            registers=self._registers,
            vector_bytes=16,
            multiply_adds=0,
            other_instructions=100 + queries.instructions + 3 * sums + blocks * per_block,
            lds_traffic_bytes=blocks
            * (reads * self.threads * 16 + keys.lds_traffic_bytes + values.lds_traffic_bytes),
            cache_traffic_bytes=2 * queries.loaded_bytes
            + blocks * (keys.loaded_bytes + values.loaded_bytes + walk.mask_bytes),
            round_trips=blocks + walk.skips,
            barriers=(3 - knobs["buffers"]) * blocks + holds,
            memory_bytes=self.task.touched_bytes,
            matrix_cycles=blocks * total("matrix_cycles"),
        )

    def emit(self, kernel: KernelBuilder) -> None:
        _Workgroup(self, kernel).emit()


def _narrow_weight(weight: Value, dtype: str) -> Value:
    """A weight cannot overflow, and if it is NaN then so is the sum, so bf16 needs no such care."""
    if dtype == "bfloat16":
        return tirx.Cast("uint16", (tirx.reinterpret("uint32", weight) + 0x8000) >> 16)
    return narrow(weight, dtype)


class _Workgroup:
    def __init__(self, schedule: InRegisters, kernel: KernelBuilder) -> None:
        self.schedule, self.kernel = schedule, kernel
        self.scoring, self.mixing = schedule.scoring, schedule.mixing
        self.walker = Walker(schedule.walk, kernel)
        self.first_column = self.walker.column_tile * int(self.mixing.right.outer)
        self.dtype = self.scoring.left.dtype
        self.query_window = Lds(self.dtype, as_index(int(schedule.queries_start)))
        self.lines = int(self.scoring.blocks_down) * self.scoring.row.fragments
        """The queries that a lane has a part of."""
        self.pieces = [
            Piece(*self.scoring.place(kernel.thread, as_index(piece)))
            for piece in range(self.scoring.pieces)
        ]
        self.sums = self.mixing.zeroed_sums(kernel)
        self.highest = kernel.registers("highest", self.lines, "float32")
        self.highest.fill(number(LOWEST))
        self.totals = kernel.zeroed("totals", self.lines, 1)

    def _over_parts(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        """Over the lanes that share a query."""
        row = self.scoring.row
        nearest = row.size if row.lines_first else 1
        for bit in range(row.parts.bit_length() - 1):
            value = self.kernel.bind_opaque(value)
            value = combine(value, shuffle_xor(value, nearest << bit))
        return self.kernel.bind_opaque(value)

    def _chunks(self, weights: list[Value]) -> list[Value]:
        """What the lane feeds to the second product, for one piece of the scores."""
        kernel, row = self.kernel, self.scoring.row
        own = kernel.bind_opaque(pack([_narrow_weight(weight, self.dtype) for weight in weights]))
        if not row.repeats:
            return [kernel.bind(tirx.reinterpret("uint32x4", own))]
        # Each half of the wave needs the other's weights too, and in the same order.
        mine = [kernel.bind(x) for x in unpack(kernel.bind(tirx.reinterpret("float32x4", own)), 4)]
        theirs = [kernel.bind(shuffle_xor(word, row.size)) for word in mine]
        is_first = kernel.below(kernel.thread % row.wave_size, row.size)
        chunks = (
            pack([select(is_first, *pair) for pair in zip(*order, strict=True)])
            for order in ((mine, theirs), (theirs, mine))
        )
        return [kernel.bind(tirx.reinterpret("uint32x4", chunk)) for chunk in chunks]

    def _softmax(self, scores: list[list[Value]]) -> Operands:
        """Brings the running sums up to date, and gives the weights."""
        kernel, slices = self.kernel, int(self.mixing.slices)
        chunks = defaultdict[Operand, list[Value]](list)
        shrinks, to_exponent = [], number(self.schedule.walk.gain * math.log2(math.e))
        for line in range(self.lines):
            pieces = scores[line * slices : (line + 1) * slices]
            own = reduce(
                max_dropping_nan, (x for piece in pieces for x in piece), self.highest[line]
            )
            highest = self._over_parts(max_dropping_nan, own)
            shrinks.append(fast_exp2((self.highest[line] - highest) * to_exponent))
            total = self.totals[line] * shrinks[-1]
            for number_of_slice, piece in enumerate(pieces):
                # The difference comes first: a mask's lowest float times log2(e) would overflow.
                weights = [
                    fast_exp2(multiply_add(x - highest, to_exponent, number(WEIGHT_EXPONENT)))
                    for x in piece
                ]
                total = kernel.bind_opaque(sum(weights, total))
                block = line // self.scoring.row.fragments
                chunks[Operand(LEFT, number_of_slice, block)] += self._chunks(weights)
            self.highest[line], self.totals[line] = highest, total
        if self.schedule.walk.most_blocks > 1:
            scale_sums(self.mixing, self.sums, lambda piece: shrinks[self._line_of(piece)])
        return {operand: self.mixing.by_turn(kernel, own) for operand, own in chunks.items()}

    def _line_of(self, piece: int) -> int:
        """Of a piece of the sums."""
        return piece * self.lines // int(self.mixing.pieces)

    def _multiply(
        self, engine: MatrixEngine, sums: Registers, left: Operands, right: Lds, slices: int
    ) -> None:
        """A few blocks of the right operand at a time, so that few registers hold it. What `left`
        lacks are queries that stay in LDS."""
        kernel, operands = self.kernel, dict(left)
        calls = [call for call in engine.products() if call.rows.slice < slices]
        calls.sort(key=lambda c: (c.rows.slice, c.columns.block // _BLOCKS_AT_ONCE, c.turn))
        for call in calls:
            for operand, window in ((call.rows, self.query_window), (call.columns, right)):
                if operand not in operands:
                    operands[operand] = engine.read(kernel, window, Index(), kernel.thread, operand)
            engine.add_product(sums, call, operands)

    def _weights(self, block: Block, queries: Operands, keys: Lds) -> Operands:
        engine = self.scoring
        sums = engine.zeroed_sums(self.kernel)
        self._multiply(engine, sums, queries, keys, self.schedule.head_slices)
        scores = [
            self.walker.scores(block, piece, piece_values(engine, sums, count))
            for count, piece in enumerate(self.pieces)
        ]
        return self._softmax(scores)

    def _held_queries(self) -> Operands:
        kernel, engine = self.kernel, self.scoring
        if not self.schedule.knobs["holds_queries"]:
            return {}
        kernel.barrier()
        places = np.ndindex(self.schedule.head_slices, engine.blocks_down)
        return {
            operand: engine.read(kernel, self.query_window, Index(), kernel.thread, operand)
            for operand in (Operand(LEFT, *place) for place in places)
        }

    def emit(self) -> None:
        kernel, schedule, walker = self.kernel, self.schedule, self.walker
        stagings = [walker.at_own_head(staging) for staging in schedule.stagings]
        (_, keys, values), is_doubled = stagings, schedule.knobs["buffers"] == 2
        held_queries, held_keys, held_values = (staging.allocate(kernel) for staging in stagings)

        def fetch_ahead(start: Index, wanted: Node = TRUE) -> None:
            keys.fetch(held_keys, start, Index(), wanted)
            if is_doubled:
                values.fetch(held_values, self.first_column, start, wanted)

        stagings[0].fetch(held_queries, walker.first_query, Index())
        fetch_ahead(walker.find_blocks())
        stagings[0].commit(held_queries, self.query_window, walker.first_query, Index())
        queries = self._held_queries()

        def take(block: Block) -> None:
            offset = block.turn % schedule.knobs["buffers"] * schedule.block_bytes
            key_window = Lds(self.dtype, offset)
            value_window = Lds(self.dtype, offset + keys.lds_bytes)
            keys.commit(held_keys, key_window, block.start, Index())
            if is_doubled:
                values.commit(held_values, value_window, self.first_column, block.start)
            # Loads end in order. Waiting for the mask must not mean waiting for a later block.
            walker.fetch_mask(block, self.pieces, int(self.scoring.piece_width))
            # Each load starts ahead of a barrier, past which no compiler puts it off.
            if is_doubled:
                walker.fetch_next(block, fetch_ahead)
            else:
                values.fetch(held_values, self.first_column, block.start)
            kernel.barrier()
            weights = self._weights(block, queries, key_window)
            if not is_doubled:
                values.commit(held_values, value_window, self.first_column, block.start)
                walker.fetch_next(block, fetch_ahead)
                kernel.barrier()
            self._multiply(self.mixing, self.sums, weights, value_window, self.mixing.slices)

        walker.walk_blocks(take)
        self._finish()

    def _finish(self) -> None:
        totals = [self._over_parts(tirx.Add, self.totals[line]) for line in range(self.lines)]
        for piece in range(self.mixing.pieces):
            query, column = self.mixing.place(self.kernel.thread, as_index(piece))
            weighted, line = piece_values(self.mixing, self.sums, piece), self._line_of(piece)
            self.walker.finish(
                query, self.first_column + column, weighted, self.highest[line], totals[line]
            )
