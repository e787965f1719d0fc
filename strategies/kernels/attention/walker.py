"""Emits one workgroup's walk over its keys: its place, its loop, its scores' mask and its end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from strategies.kernels.attention.walk import Walk, normalised
from strategies.kernels.builder import KernelBuilder, Registers, Value, pack
from strategies.kernels.engine import Engine, piece_values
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
    scaled: dict[tuple[int, int], Value] = {}
    for piece in range(engine.pieces):
        factor = factor_of(piece)
        values = [sums.kernel.bind(x * factor) for x in piece_values(engine, sums, piece)]
        scaled.update(zip(engine.slots(piece), values, strict=True))
    for register in sorted({register for register, _ in scaled}):
        sums[register] = pack([scaled[slot] for slot in sorted(scaled) if slot[0] == register])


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
        walk, band = self.walk, self.walk.mask.band
        everything = tirx.const(0, "int32"), tirx.const(walk.key_count, "int32")
        keys = self._keys_in_band(band) if band else _Keys(everything, everything)
        if not walk.skips:
            return keys
        in_table = self._keys_in_table()
        return in_table if walk.has_plain_bounds else replace(keys, seen=in_table.seen)

    def find_blocks(self) -> Index:
        """Settles which blocks to walk, and gives the first. That one exists even if there are
        none to walk. LDS must not be in use yet."""
        kernel, walk = self.kernel, self.walk
        keys, size, splits = self._own_keys(), int(walk.keys), int(walk.splits)

        def inside(key: Value) -> Value:
            return kernel.bind(tirx.Max(tirx.Min(key, walk.key_count), 0))

        first_key, end_key = map(inside, keys.seen)
        first, end = tirx.Div(first_key, size), tirx.Div(end_key + (size - 1), size)
        share = kernel.bind(tirx.Div(tirx.Max(end - first, 0) + (splits - 1), splits))
        self._first_block = kernel.bind(first + kernel.integer(self.split) * share)
        self._count = kernel.bind(tirx.Min(share, end - self._first_block))
        self._plain_keys = tuple(map(inside, keys.plain))
        return self._block("first_block", tirx.Min(self._first_block, int(walk.blocks) - 1))

    def _block(self, name: str, value: Value) -> Index:
        """The first key of the block with this number."""
        return self.kernel.known(name, value, int(self.walk.blocks)) * int(self.walk.keys)

    @contextmanager
    def blocks(self) -> Iterator[tuple[Index, Index]]:
        """The loop. Yields the number of the turn, and the first key of its block."""
        with self.kernel.counted_loop("turn", self._count, int(self.walk.most_blocks)) as turn:
            yield turn, self._block("block", self._first_block + self.kernel.integer(turn))

    def fetch_next(self, turn: Index, fetch: Callable[[Index, Node], None]) -> None:
        """Calls `fetch` with the following block's first key, and with whether it is walked."""
        if self.walk.most_blocks > 1:
            kernel, following = self.kernel, self.kernel.integer(turn + 1)
            is_past = kernel.known("is_past", tirx.Cast("int32", following >= self._count), 2)
            block = tirx.Min(self._first_block + following, int(self.walk.blocks) - 1)
            fetch(self._block("next_block", block), within(is_past, 1))

    def _scoring(self, score: Node, width: int) -> Epilogue:
        scores = self.walk.body.scores
        body = scores.with_stores([replace(scores.stores[0], value=score)])
        return Epilogue(Vectors(self.kernel, lane_axis(width)), body, self.batch)

    def fetch_mask(self, start: Index, pieces: Sequence[Piece], width: int) -> None:
        """Starts loading what the scores of even a plain block need."""
        scoring = self._scoring(self.walk.plain_score, width)
        for piece in pieces:
            scoring.fetch(self.first_query + piece.query, start + piece.key)

    def scores(
        self, start: Index, pieces: Sequence[Piece], products: Sequence[list[Value]]
    ) -> list[list[Value]]:
        """From the products of queries and keys. Keys past the end get -inf."""
        kernel, walk, width = self.kernel, self.walk, len(products[0])
        results = kernel.registers("scores", len(pieces) * width, "float32")

        def compute(score: Node, is_at_edge: bool) -> None:
            scoring = self._scoring(score, width)
            for count, (piece, sums) in enumerate(zip(pieces, products, strict=True)):
                key = start + piece.key
                values = scoring.values(self.first_query + piece.query, key, sums)
                if is_at_edge:
                    real = scoring.vectors(within(key + scoring.vectors.lane.index, walk.key_count))
                    pairs = zip(real, values, strict=True)
                    values = [select(*pair, number(-np.inf)) for pair in pairs]
                for lane, value in enumerate(values, count * width):
                    results[lane] = value

        if walk.plain_score == walk.mask.score and walk.key_count % walk.keys == 0:
            compute(walk.plain_score, is_at_edge=False)
        else:
            first, end = self._plain_keys
            start_key = kernel.integer(start)
            kernel.branch(
                tirx.And(first <= start_key, start_key + int(walk.keys) <= end),
                lambda: compute(walk.plain_score, is_at_edge=False),
                lambda: compute(walk.mask.score, is_at_edge=True),
            )
        return [
            [kernel.bind(results[count * width + lane]) for lane in range(width)]
            for count in range(len(pieces))
        ]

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
