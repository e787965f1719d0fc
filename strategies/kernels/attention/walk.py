"""How attention is shared out: which queries and keys each workgroup takes, and the helper kernels.

A workgroup takes a tile of queries and walks their keys block by block. For each query it keeps the
highest score so far, the sum of the weights and the weighted sum of the values, and it shrinks both
sums whenever the highest score grows. It walks only the blocks from the first to the last that the
mask leaves to any of its queries.

Where the tiles alone would not fill the GPU, several workgroups split a tile's keys. Each stores
its sums, and a second kernel joins them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from hwparams.gpu import Gpu
from hwparams.occupancy import Count, ceil_div, power_of_two_above
from strategies.interface import (
    Footprint,
    Kernel,
    Knobs,
    PackedWeight,
    Program,
    cross,
    powers_of_two,
    product,
)
from strategies.kernels.nest import NestSchedule, nest_footprint, nest_kernel
from strategies.kernels.staging import Source
from strategies.tasks.dtypes import Array, bytes_of
from strategies.tasks.expression import TRUE, Const, Load, Op, Reduce, apply
from strategies.tasks.heads import regrouped
from strategies.tasks.index import Axis, Index, ravel, volume
from strategies.tasks.masks import MIN_KEYS_TO_SKIP, Mask, split_gain
from strategies.tasks.node import Node
from strategies.tasks.task import Attention, Buffer, LoopNest, SafeAttention, Task

SPLITS = (2, 4, 8, 16, 32, 64, 128)
LIKELY_SHARE_OF_KEYS = 0.75
"""That a mask leaves, where only its values can tell."""
_KEYS_A_THREAD, _PARTS_A_THREAD = 32, 4
_mask_of = lru_cache(256)(Mask)


def normalised(body: Attention, weighted: Node, total: Node) -> Node:
    """The result, from the sum of the weighted values and that of the weights."""
    if not isinstance(body, SafeAttention):
        return apply("mul", weighted, apply("div", Const(1), total))
    # The total is at least 1, unless every weight is zero. A score of NaN or +inf makes it NaN.
    result = apply("mul", weighted, apply("div", Const(1), apply("max", total, Const(0.5))))
    return apply("select", apply("isnan", total), Const(0), result)


def with_walks(task: Task, tiles: Knobs) -> Iterator[Knobs]:
    """The families that come of these tiles. One that neither splits nor skips has no such knob."""
    assert isinstance(task.body, Attention)
    mask = _mask_of(regrouped(task.body).scores)
    for family in (tiles, cross(tiles, product(splits=SPLITS))):
        yield family
        if mask.has_table and mask.scores.column.extent >= MIN_KEYS_TO_SKIP:
            yield {**family, "skips": 1}


@dataclass(frozen=True)
class Walk:
    task: Task
    gpu: Gpu
    queries: Count
    """In a tile."""
    keys: Count
    """In a block."""
    splits: Count
    skips: int
    """Whether it finds from the mask's values which keys to walk. A band needs no such table."""
    column_tiles: Count = 1
    """Workgroups that share the columns of the values. Each computes the scores again."""

    @staticmethod
    def of(task: Task, gpu: Gpu, knobs: Knobs, queries: Count) -> "Walk":
        splits, skips = knobs.get("splits", 1), knobs.get("skips", 0)
        return Walk(task, gpu, queries, knobs["keys"], splits, skips, knobs.get("column_tiles", 1))

    @cached_property
    def body(self) -> Attention:
        assert isinstance(self.task.body, Attention)
        return regrouped(self.task.body)

    @cached_property
    def mask(self) -> Mask:
        return _mask_of(self.body.scores)

    @cached_property
    def sources(self) -> tuple[Source, Source, Source]:
        """The queries, the keys and the values."""
        scores, mix = self.body.scores, self.body.mix
        return (
            Source(scores.left, scores.rows, scores.depth),
            Source(scores.right, (scores.column,), scores.depth),
            Source(mix.right, (mix.column,), mix.depth),
        )

    @property
    def key_count(self) -> int:
        return self.body.scores.column.extent

    @property
    def blocks(self) -> Count:
        return ceil_div(self.key_count, self.keys)

    @property
    def most_blocks(self) -> Count:
        """That one workgroup may have to walk."""
        return ceil_div(self.blocks, self.splits)

    @cached_property
    def _seen_keys(self) -> Array:
        """By queries from the first to the last."""
        band = self.mask.band
        share = LIKELY_SHARE_OF_KEYS if self.skips else 1
        if not band:
            return np.array([share * self.key_count])
        firsts = np.linspace(band.first.low, band.first.high, 33)
        ends = firsts + band.width
        seen: Array = ends.clip(0, self.key_count) - firsts.clip(0, self.key_count)
        return share * seen

    def _walked_blocks(self, keys: float) -> Count:
        """A tile sees more keys than any one of its queries."""
        blocks = np.minimum((keys + self.queries / 2) / self.keys + 0.5, self.blocks)
        return np.where(blocks < self.blocks, np.maximum(blocks / self.splits, 1), self.most_blocks)

    @cached_property
    def mean_blocks(self) -> Count:
        """That a workgroup walks."""
        return self._walked_blocks(self._seen_keys.mean())

    @property
    def tiles(self) -> Count:
        return ceil_div(volume(self.body.scores.rows), self.queries)

    @property
    def workgroups(self) -> Count:
        return volume(self.body.scores.batch) * self.tiles * self.column_tiles * self.splits

    @property
    def is_sensible(self) -> Count:
        has_idle_units = self.workgroups // self.splits < 2 * self.gpu.compute_units
        return (
            ((self.splits - 1) * self.most_blocks < self.blocks)
            & ((self.splits == 1) | has_idle_units)
            & (self.keys < max(2 * self.key_count, 65))
            & (self.queries < max(2 * volume(self.body.scores.rows), 33))
        )

    @cached_property
    def _computes_table(self) -> bool:
        """At run time. That of a constant mask is computed at export."""
        return bool(self.skips) and not self.task.is_constant(self.mask.score)

    @cached_property
    def gain(self) -> float:
        """A factor of every score, which the kernels apply only together with the exponential."""
        return 1 if self.skips else split_gain(self.mask.score_in_band)[0]

    @cached_property
    def plain_score(self) -> Node:
        """Of a key that the mask leaves alone, as far as this walk can tell."""
        return self.mask.plain_score if self.skips else split_gain(self.mask.score_in_band)[1]

    @cached_property
    def edge_score(self) -> Node:
        """Of any key."""
        if self.skips:
            return self.mask.score
        in_band = self.mask.band.condition if self.mask.band else TRUE
        return apply("select", in_band, self.plain_score, Const(-np.inf))

    @property
    def mask_instructions(self) -> int:
        """For each score of a plain block."""
        return len(self.plain_score.find(Op)) + len(self.plain_score.find(Load))

    @property
    def mask_bytes(self) -> Count:
        """That a workgroup loads for a plain block."""
        size = 0
        for load in self.plain_score.find(Load):
            has_rows = not set(load.find(Axis)).isdisjoint(self.body.scores.rows)
            size += bytes_of(self.keys * (self.queries if has_rows else 1), load.dtype)
        return size

    @property
    def weights(self) -> list[PackedWeight]:
        is_packed = self.skips and not self._computes_table
        return [PackedWeight(*self.mask.table(is_constant=True))] if is_packed else []

    def _table_schedule(self) -> NestSchedule:
        sizes = powers_of_two(1, 256)
        members = next((n for n in sizes if n * _KEYS_A_THREAD >= self.key_count), sizes[-1])
        threads = min(max(members, 2 * self.gpu.arch.wave_size), self.gpu.arch.max_threads)
        width = np.gcd(self.key_count, 4)
        return NestSchedule(threads, min(members, threads), width, along=1)

    def part(self, split: Index) -> Index:
        """Where a split leaves each weighted sum."""
        return split * volume(self.body.axes) + ravel(self.body.axes)

    def statistic(self, split: Index, splits: int) -> Index:
        """Where it leaves a query's highest score. The sum of the weights follows."""
        mix = self.body.mix
        return (ravel((*mix.batch, *mix.rows)) * splits + split) * 2

    def _joined(self, splits: int) -> LoopNest:
        for_highest, for_total, for_values = (Axis(f"split{n}", splits) for n in range(3))

        def statistic(split: Axis, which: int) -> Load:
            return Load("statistics", self.statistic(split.index, splits) + which, "float32")

        highest = Reduce("max", (for_highest,), statistic(for_highest, 0))

        def total(split: Axis, term: Load) -> Node:
            below = apply("sub", statistic(split, 0), highest)
            shrink = apply("exp", apply("mul", below, Const(self.gain)))
            return Reduce("add", (split,), apply("mul", shrink, term))

        weighted = total(for_values, Load("parts", self.part(for_values.index), "float32"))
        result = normalised(self.body, weighted, total(for_total, statistic(for_total, 1)))
        return self.body.mix.finished_from(result)

    def _joining_schedule(self) -> NestSchedule:
        """Within one wave, the members of a team need no LDS."""
        wave_size = self.gpu.arch.wave_size
        members = power_of_two_above(ceil_div(self.splits, _PARTS_A_THREAD))
        width = np.gcd(self.body.mix.column.extent, 4)
        return NestSchedule(wave_size, np.minimum(members, wave_size), width, along=0)

    def footprints(self, main: Footprint) -> list[Footprint]:
        arch = self.gpu.arch
        # A thread of the real kernel takes just as many parts.
        nest, schedule = self._joined(_PARTS_A_THREAD), self._joining_schedule()
        joining = nest_footprint(nest, arch, schedule)
        main = replace(main, longest=self._walked_blocks(self._seen_keys.max()) / self.mean_blocks)
        needs = [main, replace(joining, workgroups=joining.workgroups * (self.splits > 1))]
        if self._computes_table:
            _, nest = self.mask.table(is_constant=False)
            needs.insert(0, nest_footprint(nest, arch, self._table_schedule()))
        return needs

    @property
    def _workspaces(self) -> list[Buffer]:
        spaces = [self.mask.table(is_constant=False)[0]] if self._computes_table else []
        if self.splits > 1:
            outputs = volume(self.body.axes)
            queries = outputs // self.body.mix.column.extent
            spaces.append(Buffer("parts", "float32", self.splits * outputs))
            spaces.append(Buffer("statistics", "float32", self.splits * queries * 2))
        return spaces

    @property
    def buffers(self) -> Mapping[str, Buffer]:
        own = *self._workspaces, *(weight.buffer for weight in self.weights)
        return self.task.buffers | {buffer.name: buffer for buffer in own}

    def program(self, main: Kernel) -> Program:
        kernels, arch = [main], self.gpu.arch
        if self._computes_table:
            _, nest = self.mask.table(is_constant=False)
            schedule = self._table_schedule()
            kernels.insert(0, nest_kernel("attention_bounds", nest, self.buffers, arch, schedule))
        if self.splits > 1:
            nest, schedule = self._joined(int(self.splits)), self._joining_schedule()
            kernels.append(nest_kernel("attention_join", nest, self.buffers, arch, schedule))
        return Program(tuple(kernels), tuple(self._workspaces))
