"""Multiplies on the matrix cores: each wave holds blocks of sums.

The right operand goes in as the instruction's A, and its columns are dealt out so that the sums
a lane ends up with are neighbours in memory. Any order of the depth will do as long as both
sides share it, so a lane reads 16 bytes at a time and feeds several instructions from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    def _lane_depth(self) -> int:
        return max(self.row.width, self._chunk)

    @property
    def slice_depth(self) -> int:
        return self._lane_depth // self.row.width * self.row.depth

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

    def _tile(self, blocks: Count) -> SwizzledLines:
        return SwizzledLines(
            self.row.operand_type.name,
            outer=blocks * self.block,
            depth=self.groups * self.slices * self.slice_depth,
            bank_chunks=self.arch.lds_bytes_per_clock // CHUNK_BYTES,
            read_together=1 if self.row.lines_first else self.row.parts,
        )

    @property
    def left(self) -> SwizzledLines:
        return self._tile(self.waves_down * self.blocks_down)

    @property
    def right(self) -> SwizzledLines:
        return replace(self._tile(self.waves_across * self.blocks_across), line_of=self._line_of)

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
    def left_chunks(self) -> Count:
        """That a lane reads in a step."""
        return self.slices * self.blocks_down * self.row.fragments * self._lane_chunks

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
        blocks = self.blocks_down * self.blocks_across
        blocks_in_lds = self.blocks_down if self.direct else self.blocks_down + self.blocks_across
        reads = blocks_in_lds * row.fragments * self._lane_chunks
        held_chunks = reads + self.right_chunks if self.direct else reads
        products = self.left.outer * self.right.outer * self.left.depth
        calls = blocks * row.fragments * self._lane_depth // row.width
        return StepCost(
            registers=self.pieces * self.piece_width + held_chunks * (CHUNK_BYTES // WORD_BYTES),
            multiply_adds=0,
            other_instructions=self.slices * (reads + calls * self.arch.matrix_overlap),
            matrix_instructions=self.slices * calls,
            lds_traffic_bytes=self.slices * reads * self.groups * self.group_threads * CHUNK_BYTES,
            matrix_cycles=products / row.fma_per_cu_clock.get(self.arch.name, 1),
        )

    def _read(
        self, kernel: KernelBuilder, window: Lds, line: Index, blocks: int, depth: Index
    ) -> list[Value]:
        """A lane's chunks of one slice."""
        layout = self.left
        places = (
            layout.index(line + fragment * self.row.size, depth + chunk * layout.chunk)
            for fragment, chunk in np.ndindex(blocks * self.row.fragments, self._lane_chunks)
        )
        loaded = (kernel.load_lds(window, place, layout.chunk) for place in places)
        return [kernel.bind(tirx.reinterpret("uint32x4", chunk)) for chunk in loaded]

    def read_left(
        self, kernel: KernelBuilder, window: Lds, group: Index, member: Index
    ) -> list[Value]:
        """A lane's chunks of a step, for `multiply` to use more than once."""
        first_row, _, line, part = self._wave(member)
        depths = (self._depth(group, part, number) for number in range(self.slices))
        slices = (self._read(kernel, window, first_row + line, self.blocks_down, d) for d in depths)
        return [chunk for chunks in slices for chunk in chunks]

    def _operands(self, kernel: KernelBuilder, chunks: Sequence[Value]) -> list[list[Value]]:
        """For each block, a lane's words for each instruction of a slice."""
        row = self.row
        words = [word for chunk in chunks for word in unpack(chunk, 4)]
        shape = (
            -1,
            row.fragments,
            self._lane_depth // row.width,
            row.operand_type.bytes_of(row.width) // WORD_BYTES,
        )
        return [
            [kernel.bind(pack([words[n] for n in turn.ravel()])) for turn in block]
            for block in np.arange(len(words)).reshape(shape).swapaxes(1, 2)
        ]

    def multiply(
        self, sums: Registers, group: Index, member: Index, left: Staged, right: Staged
    ) -> None:
        kernel = sums.kernel
        first_row, first_column, line, part = self._wave(member)
        kernel.use(self.row)

        def operands(tile: Staged, first: Index, blocks: int, number: int) -> list[list[Value]]:
            if isinstance(tile, Lds):
                depth = self._depth(group, part, number)
                return self._operands(kernel, self._read(kernel, tile, first + line, blocks, depth))
            count = len(tile) // self.slices
            return self._operands(kernel, tile[number * count : (number + 1) * count])

        for number in range(self.slices):
            rows = operands(left, first_row, self.blocks_down, number)
            columns = operands(right, first_column, self.blocks_across, number)
            # Instruction by instruction, so that no block waits for its own last result.
            for turn, down, across in np.ndindex(len(rows[0]), len(rows), len(columns)):
                at = down * self.blocks_across + across
                arguments = columns[across][turn], rows[down][turn], sums[at]
                sums[at] = tirx.call_extern(sums[at].ty, "gfx_matrix", *arguments)


def matrix_tiles(arch: Architecture, dtype: str) -> list[Knobs]:
    tiles = product(
        blocks_down=(1, 2, 3, 4, 7),
        blocks_across=(1, 2, 3, 4),
        waves_down=(1, 2, 4),
        waves_across=(1, 2, 4, 8),
        groups=(1, 2, 4, 8),
        slices=(1, 2, 4),
    )
    spaces: list[Knobs] = []
    for row in instructions_of(arch, dtype):
        engine = MatrixEngine(arch, row.name, **tiles)
        sums_fit = engine.pieces * engine.piece_width <= MAX_SUMS
        spaces.append(keep(tiles, sums_fit) | {"instruction": row.name})
    return spaces
