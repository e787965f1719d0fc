"""Emits the kernels of a tiled contraction."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from tvm import tirx

from strategies.interface import Program
from strategies.kernels.builder import (
    KernelBuilder,
    Lds,
    Registers,
    Value,
    build_kernel,
    pack,
    unpack,
)
from strategies.kernels.contraction import EARLY_FETCH_SUMS, TiledContraction
from strategies.kernels.engine import piece_values
from strategies.kernels.epilogue import Epilogue
from strategies.kernels.main_loops import InterleavedLoop, PhasedLoop
from strategies.kernels.nest import elementwise_schedule, nest_kernel
from strategies.kernels.values import Vectors, lane_axis
from strategies.tasks.expression import Accumulator
from strategies.tasks.index import Index, as_index, digits, ravel, unravel, volume
from strategies.tasks.task import Buffer, Store, loaded_bytes

MAX_BAND = 16


def _position(tiled: TiledContraction, kernel: KernelBuilder) -> tuple[Index, Index, Index, Index]:
    """The workgroup's split, batch, row tile and column tile, in an order that suits the cache."""
    count, chiplets, number = int(tiled.workgroups), tiled.gpu.chiplets, kernel.workgroup
    if chiplets > 1:
        # Workgroups are dealt to the chiplets in turn; give each chiplet a run of neighbours.
        turn, chiplet = divmod(number, chiplets)
        start = chiplet * (count // chiplets) + chiplet.clamp(count % chiplets + 1)
        number = kernel.known_below("tile", start + turn, count)
    # The larger operand is walked once, and a band of the smaller stays in the cache meanwhile.
    sizes = [loaded_bytes(source.value) // volume(tiled.body.batch) for source in tiled.sources]
    rows_first = sizes[0] < sizes[1]
    fast, slow = tiled.tiles if rows_first else tiled.tiles[::-1]
    band = fast
    if 2 * min(sizes) > tiled.gpu.l2_bytes // chiplets:
        band = max(width for width in range(1, MAX_BAND + 1) if fast % width == 0)
    shape = tiled.pipeline.splits, volume(tiled.body.batch), fast // band, slow, band
    split, batch, bands, along, within_band = digits(number, shape)
    across = bands * band + within_band
    return (split, batch, across, along) if rows_first else (split, batch, along, across)


class _Workgroup:
    def __init__(self, tiled: TiledContraction, kernel: KernelBuilder, parts: Buffer) -> None:
        self.tiled, self.kernel, self.engine = tiled, kernel, tiled.engine
        split, batch, row_tile, column_tile = _position(tiled, kernel)
        self.starts = row_tile * self.engine.left.outer, column_tile * self.engine.right.outer
        body = tiled.body
        in_batch = unravel(batch, body.batch)
        stagings = [replace(s, source=s.source.at(in_batch)) for s in tiled.stagings]
        form = InterleavedLoop if tiled.is_interleaved else PhasedLoop
        self.loop = form(tiled, kernel, stagings, self.starts, split)
        self.group, self.member = self.loop.group, self.loop.member
        if tiled.pipeline.splits > 1:
            position = ravel(body.axes) + split * volume(body.axes)
            body = body.with_stores([Store(parts.name, position, parts.dtype, Accumulator())])
        vectors = Vectors(kernel, lane_axis(self.engine.piece_width))
        self.epilogue = Epilogue(vectors, body, batch)

    def emit(self) -> None:
        self.loop.start()
        if self.tiled.finished_sums <= EARLY_FETCH_SUMS:
            for pieces in self._exchanges():
                self._fetch_epilogue(pieces)
        sums = self.engine.zeroed_sums(self.kernel)
        self.loop.run(sums)
        for pieces in self._exchanges():
            self._finish(pieces, sums)

    def _exchanges(self) -> list[range]:
        """The pieces, in portions that fit in LDS."""
        pieces = int(self.engine.pieces)
        portion = int(self.tiled.pieces_per_exchange) if self.engine.groups > 1 else pieces
        return [range(pieces)[first : first + portion] for first in range(0, pieces, portion)]

    def _shares(self, pieces: range) -> list[tuple[Index, Index, Index]]:
        """(position in `pieces`, row, column) of what this thread finishes of them."""
        shares = []
        for first in range(0, len(pieces), self.engine.groups):
            position = self.group + first
            row, column = self.engine.place(self.member, position.clamp(len(pieces)) + pieces.start)
            shares.append((position, row + self.starts[0], column + self.starts[1]))
        return shares

    def _fetch_epilogue(self, pieces: range) -> None:
        for _, row, column in self._shares(pieces):
            self.epilogue.fetch(row, column)

    def _finish(self, pieces: range, sums: Registers) -> None:
        kernel, engine = self.kernel, self.engine
        self._fetch_epilogue(pieces)
        exchange, quads = Lds("float32", as_index(0)), int(engine.piece_width) // 4

        def slot(position: Index, quad: int, thread: Index) -> Index:
            return ((position * quads + quad) * kernel.threads + thread) * 4

        def totals(position: Index) -> list[Value]:
            if engine.groups == 1:
                return piece_values(engine, sums, pieces[position.offset])
            threads = [self.member + group * engine.group_threads for group in range(engine.groups)]
            parts = (
                [kernel.load_lds(exchange, slot(position, quad, thread), 4) for thread in threads]
                for quad in range(quads)
            )
            return [x for part in parts for x in unpack(kernel.bind(reduce(tirx.Add, part)), 4)]

        if engine.groups > 1:
            kernel.barrier()
            for number, piece in enumerate(pieces):
                values = piece_values(engine, sums, piece)
                for quad in range(quads):
                    place = slot(as_index(number), quad, kernel.thread)
                    kernel.store_lds(exchange, place, pack(values[4 * quad : 4 * quad + 4]), 4)
            kernel.barrier()
        for position, row, column in self._shares(pieces):
            with kernel.when(kernel.below(position, len(pieces))):
                self.epilogue.store(row, column, totals(position))


def contraction_program(
    name: str, tiled: TiledContraction, buffers: Mapping[str, Buffer]
) -> Program:
    splits = tiled.pipeline.splits
    parts = Buffer("parts", "float32", splits * volume(tiled.body.axes))
    buffers = {**buffers, parts.name: parts} if splits > 1 else buffers
    need = tiled.footprints()[0]
    main = build_kernel(name, buffers, lambda kernel: _Workgroup(tiled, kernel, parts).emit(), need)
    if splits == 1:
        return Program((main,))
    nest = tiled.sum_of_parts(splits)
    schedule = elementwise_schedule(nest, tiled.gpu)
    second = nest_kernel(f"{name}_sum", nest, buffers, tiled.gpu.arch, schedule)
    return Program((main, second), (parts,))
