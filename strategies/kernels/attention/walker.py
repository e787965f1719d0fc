"""Emits one workgroup's walk over its keys: its place, its loop, its scores' mask and its end."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from strategies.kernels.attention.walk import Walk, normalised
from strategies.kernels.builder import KernelBuilder, Registers, Value, pack
from strategies.kernels.engine import Engine
from strategies.kernels.epilogue import Epilogue
from strategies.kernels.functions import number, select
from strategies.kernels.staging import Staging
from strategies.kernels.teams import Teams
from strategies.kernels.values import Vectors, lane_axis
from strategies.tasks.expression import Accumulator, both, within
from strategies.tasks.index import Axis, Index, digits, substitute, total, unravel, volume
from strategies.tasks.masks import Band, Bound
from strategies.tasks.node import Node
from strategies.tasks.task import Store, loaded_bytes

LOWEST = -float(np.finfo(np.float32).max)
"""A query's highest score before it has any. Unlike -inf, it can be subtracted from -inf."""
BOUNDS = 4
"""Values that a workgroup's threads exchange to agree on their keys."""
_MAX_BLOCKS_IN_ONE_LOOP = 2
"""So few are all taken to be at an edge, which halves the code."""


@dataclass(frozen=True)
class _Keys:
    """A tile's keys. Each range is a first key and an end, and may reach past the real keys."""

    seen: tuple[Value, Value]
    """By any of its queries."""
    plain: tuple[Value, Value]
    """For all of them."""


@dataclass(frozen=True)
class Piece:
    """Scores that a thread holds: those of one query of the tile, for neighbouring keys."""

    query: Index
    key: Index
    """The first, within the block."""


@dataclass(frozen=True)
class Block:
    turn: Index
    """How many the workgroup has walked before it."""
    start: Index
    """Its first key."""
    is_at_edge: bool
    """Of the mask or of the keys. Otherwise all of its keys are plain."""


def _between(low: Value, value: Value, high: Value) -> Value:
    return tirx.Min(tirx.Max(value, low), high)


def _extremes(index: Index, axis: Axis) -> tuple[Index, Index]:
    """Bounds on `index` over all values of `axis`, both included."""
    varying = Index(tuple(term for term in index.terms if axis in term[0].find(Axis)))
    fixed = total((index, varying * -1))
    return fixed + varying.low, fixed + varying.high


def _heads_together(walk: Walk) -> int:
    """So many heads' keys and values fit in the cache side by side."""
    body, heads = walk.body, volume(walk.body.scores.batch)
    fitting = walk.gpu.l2_bytes // 2 * heads // loaded_bytes(body.scores.right, body.mix.right)
    # Workgroups are dealt to the chiplets in turn, so this keeps each head on one of them.
    most = min(max(fitting, walk.gpu.chiplets), heads)
    return max(count for count in range(1, most + 1) if heads % count == 0)


def scale_sums(engine: Engine, sums: Registers, factor_of: Callable[[int], Value]) -> None:
    """Multiplies each piece of the sums by its factor."""
    factors: dict[int, dict[int, Value]] = defaultdict(dict)
    for piece in range(engine.pieces):
        factor = factor_of(piece)
        for register, lane in engine.slots(piece):
            factors[register][lane] = factor
    for register, by_lane in factors.items():
        sums[register] *= pack([by_lane[lane] for lane in sorted(by_lane)])


class Walker:
    def __init__(self, walk: Walk, kernel: KernelBuilder) -> None:
        self.walk, self.kernel = walk, kernel
        heads, together = volume(walk.body.scores.batch), _heads_together(walk)
        shape = walk.splits, heads // together, walk.tiles, walk.column_tiles, together
        self.split, head_group, tile, self.column_tile, head = digits(kernel.workgroup, shape)
        self.batch = head_group * together + head
        # Under a causal mask the last tiles take the longest, so they start first.
        self.first_query = (tile * -1 + int(walk.tiles) - 1) * int(walk.queries)

    def at_own_head(self, staging: Staging) -> Staging:
        point = unravel(self.batch, self.walk.body.scores.batch)
        return replace(staging, source=staging.source.at(point))

    def _point(self, row: Index) -> dict[Axis, Index]:
        scores = self.walk.body.scores
        return unravel(self.batch, scores.batch) | unravel(row, scores.rows)

    def _keys_in_band(self, band: Band) -> _Keys:
        query = Axis("query", int(self.walk.queries))
        first = substitute(band.first, self._point(self.first_query + query.index))
        lowest, highest = map(self.kernel.integer, _extremes(first, query))
        return _Keys(seen=(lowest, highest + band.width), plain=(highest, lowest + band.width))

    def _keys_in_table(self) -> _Keys:
        kernel, walk = self.kernel, self.walk
        teams = Teams(kernel, int(walk.queries), True, walk.gpu.arch.wave_size)
        row = (self.first_query + teams.member).clamp(volume(walk.body.scores.rows))
        vectors = Vectors(kernel, lane_axis(1))
        first, end, plain_end = (
            vectors(substitute(walk.mask.bound(which), self._point(row)))[0] for which in Bound
        )
        largest = teams.combine("max", [-first, end, first, -plain_end], "float32")
        minus_first, end, last_first, minus_plain_end = (
            kernel.agreed(tirx.Cast("int32", bound)) for bound in largest
        )
        return _Keys(seen=(-minus_first, end), plain=(last_first, -minus_plain_end))

    def _own_keys(self) -> _Keys:
        if self.walk.skips:
            return self._keys_in_table()
        if band := self.walk.mask.band:
            return self._keys_in_band(band)
        everything = tirx.const(0, "int32"), tirx.const(self.walk.key_count, "int32")
        return _Keys(everything, everything)

    def find_blocks(self) -> Index:
        """Settles which blocks to walk, and gives the first key of the first. That one exists even
        if there are none to walk. LDS must not be in use yet."""
        kernel, walk = self.kernel, self.walk
        keys, size, splits = self._own_keys(), int(walk.keys), int(walk.splits)

        def block_of(key: Value, rounds_up: bool) -> Value:
            key = _between(0, key, walk.key_count)
            return kernel.bind_opaque(tirx.Div(key + (size - 1 if rounds_up else 0), size))

        first, end = block_of(keys.seen[0], False), block_of(keys.seen[1], True)
        share = kernel.bind_opaque(tirx.Div(tirx.Max(end - first, 0) + (splits - 1), splits))
        first = kernel.bind_opaque(first + kernel.integer(self.split) * share)
        self._count = kernel.bind_opaque(_between(0, end - first, share))
        self._end = end = kernel.bind_opaque(first + self._count)
        plain_first = kernel.bind_opaque(_between(first, block_of(keys.plain[0], True), end))
        self._plain_end = kernel.bind_opaque(
            _between(plain_first, block_of(keys.plain[1], False), end)
        )
        self._edges = kernel.bind_opaque(self._count - (self._plain_end - plain_first))
        return self._start(Index())

    def _start(self, turn: Index) -> Index:
        """The walk starts behind the plain blocks and wraps round, so that they come last."""
        number = self._plain_end + self.kernel.integer(turn)
        number = select(number < self._end, number, number - self._count)
        number = self.kernel.bind_opaque(tirx.Min(number, int(self.walk.blocks) - 1))
        return self.kernel.known("block", number, int(self.walk.blocks)) * int(self.walk.keys)

    def walk_blocks(self, emit: Callable[[Block], None]) -> None:
        """Blocks at an edge and plain ones each have a loop. A branch inside one loop would let
        the compiler put off the loads that should run ahead."""
        walk, zero = self.walk, tirx.const(0, "int32")
        has_edges = walk.plain_score != walk.edge_score or walk.key_count % walk.keys != 0
        loops = [(zero, self._count, has_edges)]
        if has_edges and walk.most_blocks > _MAX_BLOCKS_IN_ONE_LOOP:
            loops = [(zero, self._edges, True), (self._edges, self._count, False)]
        for first, end, is_at_edge in loops:
            with self.kernel.loop_between("turn", first, end, int(walk.most_blocks)) as turn:
                emit(Block(turn, self._start(turn), is_at_edge))

    def fetch_next(self, block: Block, fetch: Callable[[Index, Node], None]) -> None:
        """Calls `fetch` with the following block's first key, and with whether it is walked."""
        if self.walk.most_blocks > 1:
            is_past = tirx.Cast("int32", self.kernel.integer(block.turn + 1) >= self._count)
            fetch(self._start(block.turn + 1), within(self.kernel.known("is_past", is_past, 2), 1))

    def _scoring(self, block: Block, width: int) -> Epilogue:
        scores = self.walk.body.scores
        score = self.walk.edge_score if block.is_at_edge else self.walk.plain_score
        body = scores.with_stores([replace(scores.stores[0], value=score)])
        return Epilogue(Vectors(self.kernel, lane_axis(width)), body, self.batch)

    def fetch_mask(self, block: Block, pieces: Sequence[Piece], width: int) -> None:
        """Starts loading what the scores need besides the products."""
        scoring = self._scoring(block, width)
        for piece in pieces:
            scoring.fetch(self.first_query + piece.query, block.start + piece.key)

    def scores(self, block: Block, piece: Piece, products: list[Value]) -> list[Value]:
        """From the products of a query and its keys, without `Walk.gain`. Keys past the end get
        -inf."""
        scoring, key = self._scoring(block, len(products)), block.start + piece.key
        scores = scoring.values(self.first_query + piece.query, key, products)
        if not block.is_at_edge:
            return scores
        exists = scoring.vectors(within(key + scoring.vectors.lane.index, self.walk.key_count))
        pairs = zip(exists, scores, strict=True)
        return [self.kernel.bind(select(*pair, number(-np.inf))) for pair in pairs]

    def finish(
        self, query: Index, column: Index, weighted: list[Value], highest: Value, weights: Value
    ) -> None:
        """Stores neighbouring columns of one query of the tile. `weights` is the sum of them."""
        kernel, walk, mix = self.kernel, self.walk, self.walk.body.mix
        vectors, row = Vectors(kernel, lane_axis(len(weighted))), self.first_query + query
        if walk.splits == 1:
            results = normalised(walk.body, vectors.holding(weighted), vectors.holding([weights]))
            Epilogue(vectors, mix, self.batch).store(row, column, vectors(results))
            return
        part = Store("parts", walk.part(self.split), "float32", Accumulator())
        Epilogue(vectors, mix.with_stores([part]), self.batch).store(row, column, weighted)
        if column.low == 0:
            rows = volume(mix.rows)
            with kernel.when(vectors.condition(both(within(row, rows), within(column, 1)))):
                place = walk.statistic(self.split, int(walk.splits))
                place = substitute(place, self._point(row.clamp(rows)))
                kernel.store("statistics", kernel.integer(place), pack([highest, weights]), 2)
