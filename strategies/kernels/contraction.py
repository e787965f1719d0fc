"""The tiled contraction, which convolution, matmul and Winograd's middle stage all run on.

A workgroup computes one tile of the output, a step of the depth at a time, while the loads
for later steps are under way. Its threads may form groups that each take a share of every
step. The depth may also be split between workgroups; a second kernel then adds their parts.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from hwparams.dtypes import DTYPES
from hwparams.gpu import Gpu
from hwparams.occupancy import Count, ceil_div
from strategies.interface import Footprint
from strategies.kernels.engine import Engine
from strategies.kernels.matrix_engine import MatrixEngine
from strategies.kernels.nest import elementwise_schedule, nest_footprint
from strategies.kernels.staging import (
    BranchFreeStaging,
    DirectStaging,
    Source,
    Staging,
    StraightStaging,
)
from strategies.kernels.values import VECTOR_BYTES
from strategies.tasks.expression import Load, Op, added, find_in
from strategies.tasks.index import ravel, volume
from strategies.tasks.task import Contraction, LoopNest, loaded_bytes, stored_bytes

EXCHANGE_BYTES = 32 * 1024
"""LDS that the groups may take to add their sums, even where the tiles need less."""
MAX_ALU_PER_MATRIX = 2
MAX_SPLITS_WITH_HIDING = 6
MAX_PREFETCHED_BLOCKS = 18
MIN_INTERLEAVED_STEPS = 4
MAX_STRAIGHT_LOADS = 16
"""In a step. LLVM keeps each one's place in LDS in a scalar register, and would spill more."""
EARLY_FETCH_SUMS = 32
"""A thread that finishes no more sums than this loads its bias and residual at the start."""


@dataclass(frozen=True)
class Pipeline:
    splits: Count
    """Workgroups that share the depth of one tile."""
    buffers: Count
    """With two copies of the tiles in LDS, a step needs one barrier instead of two."""
    prefetch: Count
    """Steps by which the loads run ahead."""
    straight: int = 0
    """Whether the loads go straight to LDS, with no stop in registers."""


@dataclass(frozen=True)
class TiledContraction:
    body: Contraction
    """Its operands are those of `sources`, however it names them itself."""
    sources: tuple[Source, Source]
    gpu: Gpu
    engine: Engine
    pipeline: Pipeline

    @cached_property
    def threads(self) -> Count:
        return self.engine.groups * self.engine.group_threads

    @property
    def is_interleaved(self) -> bool:
        """Which of the main loops it has."""
        return isinstance(self.engine, MatrixEngine) and bool(self.engine.interleaved)

    @cached_property
    def stagings(self) -> tuple[Staging, Staging]:
        (left, right), engine = self.sources, self.engine
        if isinstance(engine, MatrixEngine) and engine.interleaved:
            straight = partial(StraightStaging.of, arch=self.gpu.arch)
            make = straight if self.pipeline.straight else BranchFreeStaging
            return make(left, engine.left, self.threads), make(right, engine.right, self.threads)
        first = Staging(left, engine.left, self.threads)
        if isinstance(engine, MatrixEngine) and engine.direct:
            return first, DirectStaging(right, engine.right, self.threads, engine)
        return first, Staging(right, engine.right, self.threads)

    @cached_property
    def tiles(self) -> tuple[Count, Count]:
        (_, rows, columns, _), (left, right) = self.body.sizes, self.stagings
        return ceil_div(rows, left.layout.outer), ceil_div(columns, right.layout.outer)

    @property
    def workgroups(self) -> Count:
        return self.pipeline.splits * volume(self.body.batch) * self.tiles[0] * self.tiles[1]

    @cached_property
    def step_depth(self) -> Count:
        return self.stagings[0].layout.depth

    @cached_property
    def steps(self) -> Count:
        return ceil_div(volume(self.body.depth), self.step_depth * self.pipeline.splits)

    @cached_property
    def tile_bytes(self) -> Count:
        return sum(staging.lds_bytes for staging in self.stagings)

    @cached_property
    def pieces_per_exchange(self) -> Count:
        room = np.maximum(self.tile_bytes * self.pipeline.buffers, EXCHANGE_BYTES)
        fit = np.maximum(room // (self.threads * self.engine.piece_width * 4), 1)
        return ceil_div(self.engine.pieces, ceil_div(self.engine.pieces, fit))

    @property
    def lds_bytes(self) -> Count:
        exchange = self.pieces_per_exchange * self.threads * self.engine.piece_width * 4
        return np.maximum(
            self.tile_bytes * self.pipeline.buffers, exchange * (self.engine.groups > 1)
        )

    @cached_property
    def finished_sums(self) -> Count:
        return ceil_div(self.engine.pieces, self.engine.groups) * self.engine.piece_width

    @property
    def _hides_enough(self) -> Count:
        """Whether a deeper prefetch, or the interleaved loop, can be worth its price.

        Many splits bring many workgroups, which hide each other's loads. A large tile's products
        outlast a load. The interleaved loop prepares one step more than there are.
        """
        engine, pipeline = self.engine, self.pipeline
        few_splits = pipeline.splits <= MAX_SPLITS_WITH_HIDING
        if self.is_interleaved:
            return few_splits & (self.steps >= MIN_INTERLEAVED_STEPS)
        if isinstance(engine, MatrixEngine):
            blocks = engine.blocks_down * engine.blocks_across
            waits = few_splits & (pipeline.prefetch * blocks <= MAX_PREFETCHED_BLOCKS)
        else:
            waits = pipeline.splits == 1
        return (pipeline.prefetch == 1) | waits

    @property
    def is_sensible(self) -> Count:
        """Whether the choices fit together, and none of them is idle."""
        pipeline, (left, right) = self.pipeline, self.stagings
        unsplit = self.workgroups // pipeline.splits
        return (
            left.fits
            & right.fits
            & ((pipeline.splits - 1) * self.steps * self.step_depth < volume(self.body.depth))
            & (np.maximum(pipeline.buffers, pipeline.prefetch) <= self.steps)
            & self._hides_enough
            & (pipeline.straight * (left.loads + right.loads) <= MAX_STRAIGHT_LOADS)
            & ((pipeline.splits == 1) | (unsplit < 2 * self.gpu.compute_units))
        )

    def sum_of_parts(self, splits: int) -> LoopNest:
        position, size = ravel(self.body.axes), volume(self.body.axes)
        parts = (Load("parts", position + n * size, "float32") for n in range(splits))
        return self.body.finished_from(added(parts))

    def _main_footprint(self) -> Footprint:
        engine, pipeline, steps, cost = self.engine, self.pipeline, self.steps, self.engine.cost
        (left, right), grouped, whole = self.stagings, engine.groups > 1, pipeline.splits == 1
        epilogue_loads = whole * len(find_in(self.body.values, Load))
        epilogue_ops = whole * len(find_in(self.body.values, Op))
        outputs = left.layout.outer * right.layout.outer
        early = self.finished_sums <= EARLY_FETCH_SUMS
        held = (left.registers + right.registers) * pipeline.prefetch
        staging = left.instructions + right.instructions + 4 * pipeline.buffers
        # Where the two do not overlap, the matrix cores idle through a long run of addressing.
        excess = np.maximum(staging - MAX_ALU_PER_MATRIX * cost.matrix_instructions, 0)
        crowded = (excess > 0) & (cost.matrix_instructions > 0)
        staging += excess * crowded * 8 * (1 - self.gpu.arch.matrix_overlap)
        per_step = cost.other_instructions + staging + 6
        if self.is_interleaved:
            # One other instruction is issued while each matrix instruction runs.
            per_step -= np.minimum(cost.matrix_instructions, per_step // 2)
        stored_size = np.where(whole, DTYPES[self.body.stores[0].dtype].bits / 8, 4)
        bytes_an_output = np.maximum(stored_size, 12 / engine.piece_width)
        operands = (source.value for source in self.sources)
        return Footprint(
            workgroups=self.workgroups,
            threads=self.threads,
            lds_bytes=self.lds_bytes,
            registers=20 + cost.registers + held + left.loads + right.loads,
            vector_bytes=np.minimum(engine.piece_width * stored_size, VECTOR_BYTES),
            multiply_adds=steps * cost.multiply_adds,
            other_instructions=40
            + 10 * (left.loads + right.loads)
            + steps * per_step
            + grouped * engine.pieces * engine.piece_width * 1.5
            + self.finished_sums * (2 + epilogue_loads + epilogue_ops),
            lds_traffic_bytes=steps
            * (cost.lds_traffic_bytes + left.lds_traffic_bytes + right.lds_traffic_bytes)
            + grouped * 2 * engine.groups * outputs * 4,
            cache_traffic_bytes=steps * (left.loaded_bytes + right.loaded_bytes)
            + outputs * bytes_an_output * (len(self.body.stores) + epilogue_loads / 2),
            round_trips=ceil_div(steps, pipeline.prefetch) + (epilogue_loads > 0) * (1 - early),
            barriers=steps * (3 - pipeline.buffers)
            + grouped * 2 * ceil_div(engine.pieces, self.pieces_per_exchange),
            memory_bytes=loaded_bytes(*operands, *self.body.values)
            + stored_bytes(self.body.stores),
            matrix_cycles=steps * cost.matrix_cycles,
            crowded=crowded,
        )

    def footprints(self) -> list[Footprint]:
        splits, nest = self.pipeline.splits, self.sum_of_parts(1)
        second = nest_footprint(nest, self.gpu.arch, elementwise_schedule(nest, self.gpu))
        second = replace(
            second,
            workgroups=second.workgroups * (splits > 1),
            other_instructions=second.other_instructions + 6 * splits,
            cache_traffic_bytes=second.cache_traffic_bytes * (splits + 1) / 2,
        )
        return [self._main_footprint(), second]
