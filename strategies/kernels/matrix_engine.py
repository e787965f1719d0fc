"""Multiplies on the matrix cores: each wave holds blocks of sums.

The right operand goes in as the instruction's A, and its columns are dealt out so that the sums
a lane ends up with are neighbours in memory. Any order of the depth will do as long as both
sides share it, so a lane reads 16 bytes at a time and feeds several instructions from them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from tvm import tirx

from hwparams.architectures import Architecture
from hwparams.matrix import MATRIX_INSTRUCTIONS, MatrixInstruction, instructions_of
from hwparams.occupancy import Count
from strategies.interface import Knobs, keep, product
from strategies.kernels.builder import KernelBuilder, Lds, Registers, Value, pack, unpack
from strategies.kernels.engine import Staged, StepCost
from strategies.kernels.layouts import CHUNK_BYTES, WORD_BYTES, SwizzledLines
from strategies.tasks.index import Index, digits

MAX_SUMS = 128
LEFT, RIGHT = 0, 1


class Operand(NamedTuple):
    """What a wave reads of one block of a tile, for one slice of the depth."""

    side: int
    slice: int
    block: int


class Product(NamedTuple):
    """One call of the matrix instruction. A slice takes one for each turn."""

    rows: Operand
    columns: Operand
    turn: int


@dataclass(frozen=True)
class MatrixEngine:
    arch: Architecture
    instruction: str
    blocks_down: Count
    blocks_across: Count
    waves_down: Count
    waves_across: Count
    groups: Count
    slices: Count
    direct: int = 0
    """Whether each lane loads its share of the right operand itself, with no stop in LDS."""
    interleaved: int = 0
    """Whether the main loop takes `products` one by one, in place of `multiply`."""

    @property
    def row(self) -> MatrixInstruction:
        return MATRIX_INSTRUCTIONS[self.instruction]

    @property
    def block(self) -> int:
        return self.row.size * self.row.fragments

    @property
    def _chunk(self) -> int:
        """Operands in one read of LDS."""
        return int(self.row.operand_type.count_in(CHUNK_BYTES))

    @property
    def _reads_by_wave(self) -> bool:
        """Whether one instruction deals a call's operand out to the lanes, as the bench's
        `ldmatrix` does. AMD's lanes need no such help: their own chunks are the operand."""
        return bool(self.interleaved) and not self.row.lines_first

    @property
    def _lane_depth(self) -> int:
        return self.row.width if self._reads_by_wave else max(self.row.width, self._chunk)

    @property
    def _turns(self) -> int:
        return self._lane_depth // self.row.width

    @property
    def slice_depth(self) -> int:
        return self._turns * self.row.depth

    @property
    def call_words(self) -> int:
        """That a lane holds of each operand of a product."""
        return (
            int(self.row.operand_type.bytes_of(self.row.fragments * self.row.width)) // WORD_BYTES
        )

    @property
    def operand_words(self) -> int:
        """That a lane holds of one block of a slice."""
        return self._turns * self.call_words

    @property
    def slice_products(self) -> Count:
        return self.blocks_down * self.blocks_across * self._turns

    @property
    def _lane_columns(self) -> Count:
        return self.blocks_across * self.row.fragments * self.row.sums

    @property
    def piece_width(self) -> Count:
        return np.gcd(self._lane_columns, self._chunk)

    @property
    def pieces(self) -> Count:
        return self.blocks_down * self.row.fragments * self._lane_columns // self.piece_width

    @property
    def group_threads(self) -> Count:
        return self.waves_down * self.waves_across * self.row.wave_size

    @property
    def _chunks_read_together(self) -> int:
        """Neighbouring chunks of a line that the lanes of one cycle of LDS read."""
        if not self.row.lines_first:
            return 1 if self._reads_by_wave else self.row.parts
        # gfx950 serves 16 lanes a cycle, which it picks from among 32.
        return 32 // self.row.size if self.arch.name == "gfx950" else 1

    def _tile(self, blocks: Count) -> SwizzledLines:
        return SwizzledLines(
            self.row.operand_type.name,
            outer=blocks * self.block,
            depth=self.groups * self.slices * self.slice_depth,
            bank_chunks=self.arch.lds_bytes_per_clock // CHUNK_BYTES,
            read_together=self._chunks_read_together,
        )

    @property
    def left(self) -> SwizzledLines:
        return self._tile(self.waves_down * self.blocks_down)

    @property
    def right(self) -> SwizzledLines:
        tile = self._tile(self.waves_across * self.blocks_across)
        # In runs of one, neighbouring columns lie two lines apart, and so in the same banks.
        by_line = self.row.run == 1
        return replace(tile, line_of=self._line_of, outer_of=self._column_of, fill_by_line=by_line)

    def _line_of(self, column: Index) -> Index:
        """Where a column must lie for its sums to end up where `place` says."""
        row = self.row
        width = int(self.piece_width)
        piece, part, within_piece = digits(column, (0, row.parts, width))
        fragment, register = divmod(piece * width + within_piece, row.sums)
        run, within_run = divmod(register, row.run)
        return fragment * row.size + (run * row.parts + part) * row.run + within_run

    def _column_of(self, line: Index) -> Index:
        """The inverse of `_line_of`."""
        row = self.row
        fragment, run, part, within_run = digits(line, (0, row.sums // row.run, row.parts, row.run))
        position = fragment * row.sums + run * row.run + within_run
        piece, within_piece = divmod(position, int(self.piece_width))
        return (piece * row.parts + part) * int(self.piece_width) + within_piece

    @property
    def _lane_chunks(self) -> int:
        return self._lane_depth // self._chunk

    @property
    def right_chunks(self) -> Count:
        """That a lane reads in a step."""
        return self.slices * self.blocks_across * self.row.fragments * self._lane_chunks

    def _depth(self, group: Index, part: Index, number: int) -> Index:
        own_depth = Index() if self.row.repeats else part * self._lane_depth
        return (group * int(self.slices) + number) * self.slice_depth + own_depth

    def right_chunk(self, thread: Index, number: int) -> tuple[Index, Index]:
        """The column and depth, in the tile, at which one of a thread's chunks starts."""
        group, member = divmod(thread, self.group_threads)
        _, first_column, line, part = self._wave(member)
        shape = self.slices, self.blocks_across * self.row.fragments, self._lane_chunks
        slice_number, fragment, chunk = map(int, np.unravel_index(number, shape))
        column = first_column + self._column_of(line + fragment * self.row.size)
        return column, self._depth(group, part, slice_number) + chunk * self.left.chunk

    def _wave(self, member: Index) -> tuple[Index, Index, Index, Index]:
        """The wave's first row and column, and the lane's line and part."""
        down, across, lane = digits(member, (0, self.waves_across, self.row.wave_size))
        starts = down * (self.blocks_down * self.block), across * (self.blocks_across * self.block)
        return *starts, *self.row.line_and_part(lane)

    def place(self, member: Index, piece: Index) -> tuple[Index, Index]:
        first_row, first_column, line, part = self._wave(member)
        down, across = divmod(piece, self._lane_columns // self.piece_width)
        column = (across * self.row.parts + part) * self.piece_width
        return first_row + down * self.row.size + line, first_column + column

    def zeroed_sums(self, kernel: KernelBuilder) -> Registers:
        width = self.row.fragments**2 * self.row.sums
        return kernel.zeroed(
            "sums", self.blocks_down * self.blocks_across, width, self.row.sum_type.name
        )

    def slots(self, piece: int) -> list[tuple[int, int]]:
        per_block = self.row.fragments * self.row.sums
        width = int(self.piece_width)
        line, first = divmod(piece * width, self._lane_columns)
        down, fragment = divmod(line, self.row.fragments)
        return [
            (
                down * self.blocks_across + column // per_block,
                fragment * per_block + column % per_block,
            )
            for column in range(first, first + width)
        ]

    @property
    def cost(self) -> StepCost:
        row = self.row
        blocks_in_lds = self.blocks_down if self.direct else self.blocks_down + self.blocks_across
        block_reads = self.operand_words * WORD_BYTES // CHUNK_BYTES
        reads = blocks_in_lds * block_reads
        held_chunks = reads + self.right_chunks if self.direct else reads
        products = self.left.outer * self.right.outer * self.left.depth
        calls = self.slice_products * row.fragments
        return StepCost(
            registers=self.pieces * self.piece_width + held_chunks * (CHUNK_BYTES // WORD_BYTES),
            multiply_adds=0,
            other_instructions=self.slices * (reads + calls * self.arch.matrix_overlap),
            matrix_instructions=self.slices * calls,
            lds_traffic_bytes=self.slices * reads * self.groups * self.group_threads * CHUNK_BYTES,
            matrix_cycles=products / row.fma_per_cu_clock.get(self.arch.name, 1),
        )

    def read(
        self, kernel: KernelBuilder, window: Lds, group: Index, member: Index, operand: Operand
    ) -> list[Value]:
        """A lane's words for each turn."""
        *starts, line, part = self._wave(member)
        first_line, layout = starts[operand.side] + operand.block * self.block, self.left
        if self._reads_by_wave:
            depth = self._depth(group, Index(), operand.slice)
            return [self._read_by_wave(kernel, window, first_line, depth, operand.side)]
        depth = self._depth(group, part, operand.slice)
        places = (
            layout.index(first_line + line + fragment * self.row.size, depth + n * layout.chunk)
            for fragment, n in np.ndindex(self.row.fragments, self._lane_chunks)
        )
        loaded = (kernel.load_lds(window, place, layout.chunk) for place in places)
        return self.by_turn(kernel, [kernel.bind(tirx.reinterpret("uint32x4", x)) for x in loaded])

    def _read_by_wave(
        self, kernel: KernelBuilder, window: Lds, first_line: Index, depth: Index, side: int
    ) -> Value:
        """The lanes name 32 chunks, and each gets a word out of every eight of them. Their order
        is such that the words come in the registers that the instruction wants them in."""
        layout = self.left
        major, minor, line = digits(kernel.thread % self.row.wave_size, (0, 2, self.row.size))
        fragment, chunk = (minor, major) if side == LEFT else (major, minor)
        line += first_line + fragment * self.row.size
        place = layout.index(line, depth + chunk * layout.chunk)
        address = kernel.lds_address(window, place, layout.chunk)
        words = unpack(kernel.bind(tirx.call_extern("uint32x4", "gfx_read_by_wave", address)), 4)
        return kernel.bind(pack(words[0::2] + words[1::2] if side == LEFT else words))

    def by_turn(self, kernel: KernelBuilder, chunks: Sequence[Value]) -> list[Value]:
        """A lane's words for each turn, from its chunks of one operand."""
        words = [word for chunk in chunks for word in unpack(chunk, 4)]
        numbers = np.arange(len(words)).reshape(self.row.fragments, self._turns, -1).swapaxes(0, 1)
        return [kernel.bind(pack([words[n] for n in turn.ravel()])) for turn in numbers]

    def products(self) -> list[Product]:
        """Of a step. Row by row, so that a block of rows is soon done with."""
        shape = self.slices, self.blocks_down, self._turns, self.blocks_across
        return [
            Product(Operand(LEFT, number, down), Operand(RIGHT, number, across), turn)
            for number, down, turn, across in np.ndindex(shape)
        ]

    def add_product(
        self, sums: Registers, product: Product, operands: Mapping[Operand, list[Value]]
    ) -> None:
        rows, columns, turn = product
        at = rows.block * self.blocks_across + columns.block
        arguments = operands[columns][turn], operands[rows][turn], sums[at]
        sums.kernel.use(self.row)
        sums[at] = tirx.call_extern(sums[at].ty, "gfx_matrix", *arguments)

    def multiply(
        self, sums: Registers, group: Index, member: Index, left: Staged, right: Staged
    ) -> None:
        kernel = sums.kernel

        def words(tile: Staged, operand: Operand) -> list[Value]:
            if isinstance(tile, Lds):
                return self.read(kernel, tile, group, member, operand)
            count = self.row.fragments * self._lane_chunks
            first = (operand.slice * self.blocks_across + operand.block) * count
            return self.by_turn(kernel, tile[first : first + count])

        products = self.products()
        for number in range(self.slices):
            rows = [Operand(LEFT, number, block) for block in range(self.blocks_down)]
            columns = [Operand(RIGHT, number, block) for block in range(self.blocks_across)]
            operands = {operand: words(left, operand) for operand in rows}
            operands |= {operand: words(right, operand) for operand in columns}
            in_slice = [call for call in products if call.rows.slice == number]
            # Turn by turn, so that no block waits for its own last result.
            for call in sorted(in_slice, key=lambda call: call.turn):
                self.add_product(sums, call, operands)


def matrix_tiles(arch: Architecture, dtype: str) -> list[Knobs]:
    waves = {"waves_down": (1, 2, 4), "waves_across": (1, 2, 4, 8)}
    phased = product(
        blocks_down=(1, 2, 3, 4, 7),
        blocks_across=(1, 2, 3, 4),
        **waves,
        groups=(1, 2, 4, 8),
        slices=(1, 2, 4),
    )
    interleaved = product(
        blocks_down=(2, 3, 4, 7, 8), blocks_across=(2, 3, 4), **waves, groups=(1, 2), slices=(2, 4)
    )
    rows, spaces = instructions_of(arch, dtype), list[Knobs]()
    best_rate = max((row.fma_per_cu_clock[arch.name] for row in rows), default=0)
    for row in rows:
        is_fastest = row.fma_per_cu_clock[arch.name] == best_rate
        for tiles in (phased, interleaved | {"interleaved": 1}) if is_fastest else (phased,):
            engine = MatrixEngine(arch, row.name, **tiles)
            sums_fit = engine.pieces * engine.piece_width <= MAX_SUMS
            spaces.append(keep(tiles, sums_fit) | {"instruction": row.name})
    return spaces
