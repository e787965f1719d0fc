"""The space of tiled kernels for a contraction, and the step from knobs to one of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, cached_property, lru_cache

import numpy as np

from hwparams.architectures import Architecture
from hwparams.gpu import Gpu
from hwparams.occupancy import round_up
from strategies.interface import (
    Footprint,
    Knobs,
    PackedWeight,
    Program,
    Strategy,
    cross,
    keep,
    product,
)
from strategies.kernels.contraction import Pipeline, TiledContraction
from strategies.kernels.contraction_kernel import contraction_program
from strategies.kernels.engine import Engine
from strategies.kernels.matrix_engine import MatrixEngine, matrix_tiles
from strategies.kernels.staging import Source
from strategies.kernels.values import VECTOR_BYTES
from strategies.kernels.vector_engine import VectorEngine, vector_tiles
from strategies.tasks.dtypes import count_in
from strategies.tasks.expression import TRUE, Load, both, only_where, within
from strategies.tasks.index import Axis, ravel, substitute, unravel, volume
from strategies.tasks.node import Node
from strategies.tasks.task import Buffer, Contraction, LoopNest, Task

MAX_THREADS = 512
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
BLOCK_BYTES = 64
MAX_WAVES_LOADING_ALIKE = 2
RECENT_TASKS = 64
"""Every family of a space needs a task's operands, and working them out takes milliseconds."""
Tiles = Callable[[Architecture, str], list[Knobs]]


def any_tiles(arch: Architecture, dtype: str) -> list[Knobs]:
    """The matrix cores where they have the type; on the vector ALU the kernel would be slower."""
    return matrix_tiles(arch, dtype) or vector_tiles(arch, dtype)


def _chosen(record: type, knobs: Knobs) -> Knobs:
    """The knobs that are fields of a dataclass. One that a schedule lacks keeps its default."""
    return {field.name: knobs[field.name] for field in fields(record) if field.name in knobs}


def engine_of(arch: Architecture, knobs: Knobs) -> Engine:
    if "instruction" in knobs:
        return MatrixEngine(arch, **_chosen(MatrixEngine, knobs))
    return VectorEngine(**_chosen(VectorEngine, knobs), dual_issue=arch.has_dual_issue)


def _pipelines(arch: Architecture, tiles: Knobs, splits: Sequence[int]) -> Iterator[Knobs]:
    """Those that go with a family of tiles."""
    if "interleaved" not in tiles:
        prefetches = (1, 2, 3) if "instruction" in tiles else (1, 2)
        yield product(splits=splits, buffers=(1, 2), prefetch=prefetches)
        return
    yield product(splits=splits, buffers=(1, 2), prefetch=(1,))
    if arch.load_to_lds_bytes:
        yield product(splits=splits, buffers=(2,), prefetch=(1,)) | {"straight": 1}


@dataclass(frozen=True)
class Tiling:
    """The ways to tile one contraction."""

    body: Contraction
    packs_right: bool
    """Whether the right operand can be computed at export, and laid out as the engine likes."""
    left_counts: Node = TRUE
    """See `Source.counts`."""

    @staticmethod
    @lru_cache(RECENT_TASKS)
    def of(task: Task) -> "Tiling":
        assert isinstance(task.body, Contraction)
        return Tiling(task.body, packs_right=task.is_constant(task.body.right))

    @cached_property
    def _plain_sources(self) -> tuple[Source, Source]:
        body = self.body
        left = Source(body.left, body.rows, body.depth, self.left_counts)
        return left, Source(body.right, (body.column,), body.depth)

    @cached_property
    def _packings(self) -> Callable[[int], tuple[Source, PackedWeight]]:
        return cache(self._packed)

    def _right(self, engine: Engine) -> tuple[Source, list[PackedWeight]]:
        if not self.packs_right:
            return self._plain_sources[1], []
        # Whole vectors, with zeros past the edges, in the direction that LDS has them.
        along_depth = engine.right.run(along_depth=True) > 1
        block = count_in(BLOCK_BYTES, self.body.dtype) if along_depth else 1
        if isinstance(engine, MatrixEngine) and engine.direct and engine.row.lines_first:
            block = engine.right.chunk  # Neighbouring lanes load neighbouring columns.
        source, packed = self._packings(block)
        return source, [packed]

    def _packed(self, block: int) -> tuple[Source, PackedWeight]:
        """The right operand, with `block` neighbouring elements of each column together."""
        body, dtype = self.body, self.body.dtype
        _, _, columns, depth = body.sizes
        column = Axis(
            "column", round_up(columns, count_in(VECTOR_BYTES, dtype) if block == 1 else 1)
        )
        blocks, in_block = Axis("block", -(-depth // block)), Axis("in_block", block)
        axes, position = (*body.batch, blocks, column, in_block), ravel((blocks, in_block))
        inside = both(within(position, depth), within(column.index, columns))
        value = substitute(body.right, unravel(position, body.depth) | {body.column: column.index})
        buffer = Buffer("packed", dtype, volume(axes), constant=True)
        packed = PackedWeight(buffer, LoopNest.filling(buffer, axes, only_where(inside, value)))
        source = Source(Load(buffer.name, ravel(axes), dtype), (column,), (blocks, in_block))
        return source, packed

    def weights(self, gpu: Gpu, knobs: Knobs) -> list[PackedWeight]:
        return self._right(engine_of(gpu.arch, knobs))[1]

    def tiled(self, gpu: Gpu, knobs: Knobs) -> TiledContraction:
        engine = engine_of(gpu.arch, knobs)
        sources = self._plain_sources[0], self._right(engine)[0]
        pipeline = Pipeline(**_chosen(Pipeline, knobs))
        return TiledContraction(self.body, sources, gpu, engine, pipeline)

    def program(self, name: str, gpu: Gpu, knobs: Knobs, buffers: Mapping[str, Buffer]) -> Program:
        packed = {weight.buffer.name: weight.buffer for weight in self.weights(gpu, knobs)}
        return contraction_program(name, self.tiled(gpu, knobs), {**buffers, **packed})

    def spaces(self, gpu: Gpu, tiles: Tiles, splits: Sequence[int] = SPLITS) -> Iterator[Knobs]:
        _, rows, columns, depth = self.body.sizes
        for knobs in tiles(gpu.arch, self.body.dtype):
            engine = engine_of(gpu.arch, knobs)
            threads = engine.groups * engine.group_threads
            wanted = (threads >= gpu.arch.wave_size) & (threads <= MAX_THREADS)
            # No tile that is mostly empty, unless there is no smaller one.
            sides = engine.left.outer, engine.right.outer, engine.left.depth
            for side, size in zip(sides, (rows, columns, depth), strict=True):
                wanted &= side < max(2 * size, 2 * np.min(side) + 1, 17)
            for pipelines in _pipelines(gpu.arch, knobs, splits):
                family = cross(keep(knobs, wanted), pipelines)
                family = keep(family, self.tiled(gpu, family).is_sensible)
                yield family
                if "instruction" in knobs and "interleaved" not in knobs and self.packs_right:
                    few_load_alike = family["waves_down"] <= MAX_WAVES_LOADING_ALIKE
                    yield keep(family, few_load_alike) | {"direct": 1}


def direct_strategy(name: str, tiles: Tiles) -> Strategy:
    """Implicit GEMM: the task's own contraction, tiled."""

    def spaces(task: Task, gpu: Gpu) -> list[Knobs]:
        applies = isinstance(task.body, Contraction)
        return list(Tiling.of(task).spaces(gpu, tiles)) if applies else []

    def footprints(task: Task, gpu: Gpu, knobs: Knobs) -> list[Footprint]:
        return Tiling.of(task).tiled(gpu, knobs).footprints()

    return Strategy(
        name,
        spaces,
        footprints,
        build=lambda task, gpu, knobs: Tiling.of(task).program(name, gpu, knobs, task.buffers),
        weights=lambda task, gpu, knobs: Tiling.of(task).weights(gpu, knobs),
    )
