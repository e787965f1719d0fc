"""Multiplies on the vector ALU: each thread holds a small tile of sums."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from hwparams.architectures import Architecture
from hwparams.occupancy import Count
from strategies.interface import Knobs, keep, product
from strategies.kernels.builder import (
    KernelBuilder,
    Lds,
    Registers,
    Value,
    multiply_add,
    pack,
    unpack,
)
from strategies.kernels.engine import Staged, StepCost
from strategies.kernels.layouts import CHUNK_BYTES, PaddedLines, WordsAcross
from strategies.tasks.dtypes import count_in
from strategies.tasks.index import Index

WORDS = 4
"""In one 16-byte read: of depth in the left tile, of columns in the right."""
MAX_UNROLLED_INSTRUCTIONS = 1024


@dataclass(frozen=True)
class VectorEngine:
    thread_rows: Count
    thread_columns: Count
    threads_down: Count
    threads_across: Count
    groups: Count
    slices: Count
    """Reads of each left row that a group makes in a step."""
    dot2: int = 0
    """1 to keep fp16 in LDS and multiply it in pairs. Otherwise LDS holds fp32."""
    dual_issue: bool = False
    """Whether the chip issues two multiply-adds at once, if they share no bank of registers."""

    piece_width = WORDS

    @property
    def _dtype(self) -> str:
        return "float16" if self.dot2 else "float32"

    @property
    def slice_depth(self) -> int:
        return int(count_in(CHUNK_BYTES, self._dtype))

    @property
    def left(self) -> PaddedLines:
        depth = self.groups * self.slices * self.slice_depth
        return PaddedLines(self._dtype, self.thread_rows * self.threads_down, depth)

    @property
    def right(self) -> WordsAcross:
        return WordsAcross(self._dtype, self.thread_columns * self.threads_across, self.left.depth)

    @property
    def group_threads(self) -> Count:
        return self.threads_down * self.threads_across

    @property
    def pieces(self) -> Count:
        return self.thread_rows * self.thread_columns // WORDS

    @property
    def cost(self) -> StepCost:
        reads = self.slices * (self.thread_rows + self.thread_columns)
        products = self.slices * WORDS * self.pieces * WORDS
        return StepCost(
            registers=(self.pieces + self.thread_rows) * WORDS + 2 * self.thread_columns,
            multiply_adds=0 if self.dot2 else products,
            other_instructions=reads + products if self.dot2 else reads,
            lds_traffic_bytes=reads * self.groups * self.group_threads * 8,
        )

    def place(self, member: Index, piece: Index) -> tuple[Index, Index]:
        # Pairs of threads share a column and pairs of pairs a row, so LDS can broadcast both.
        pair, odd = divmod(member, 2)
        down, across = divmod(pair, self.threads_across)
        row, column = divmod(piece, self.thread_columns // WORDS)
        return (
            row * self.threads_down + down * 2 + odd,
            (column * self.threads_across + across) * WORDS,
        )

    def zeroed_sums(self, kernel: KernelBuilder) -> Registers:
        return kernel.zeroed("sums", self.pieces, WORDS)

    def slots(self, piece: int) -> list[tuple[int, int]]:
        return [(piece, lane) for lane in range(WORDS)]

    def _add_products(self, lefts: Value, rights: Value, sums: Value) -> Value:
        """On vectors, which LLVM turns into packed fp32 where a chip has it."""
        if not self.dot2:
            return multiply_add(lefts, rights, sums)
        lanes = zip(*(unpack(vector, WORDS) for vector in (lefts, rights, sums)), strict=True)
        return pack([tirx.call_pure_extern("float32", "gfx_dot2", *lane) for lane in lanes])

    def _add_words(
        self, sums: Registers, rows: Registers, columns: dict[int, Value], piece_across: Index
    ) -> None:
        """Adds the products of each row with four columns, given for one or two words of depth.

        Of two, odd columns take the second word first. Neighbouring multiply-adds then read
        neighbouring registers of the row, which lie in different banks, as dual issue needs.
        """
        words = list(columns)
        for turn in range(len(words)):
            taken = [words[(turn + lane) % len(words)] for lane in range(WORDS)]
            # A shuffle numbers the lanes of its vectors one after the other.
            lanes = [words.index(word) * WORDS + lane for lane, word in enumerate(taken)]
            rights = sums.kernel.bind(tirx.Shuffle(list(columns.values()), lanes))
            with sums.kernel.loop("row", self.thread_rows, unrolled=True) as row:
                lefts = sums.kernel.bind(tirx.Shuffle([rows[row]], taken))
                piece = row * (self.thread_columns // WORDS) + piece_across
                sums[piece] = self._add_products(lefts, rights, sums[piece])

    def multiply(
        self, sums: Registers, group: Index, member: Index, left: Staged, right: Staged
    ) -> None:
        assert isinstance(left, Lds) and isinstance(right, Lds)
        kernel = sums.kernel
        across = self.thread_columns // WORDS
        chunk = self.slice_depth
        fitting = max(MAX_UNROLLED_INSTRUCTIONS // (self.pieces * WORDS * WORDS), 1)
        # LLVM would lift all the reads of a very deep step to its top, and spill them.
        fitting = fitting if self.slices <= 8 else min(fitting, 2)
        unroll = int(np.gcd(self.slices, 1 << int(fitting).bit_length() - 1))

        def read(window: Lds, index: Index) -> Value:
            return kernel.bind(tirx.reinterpret("float32x4", kernel.load_lds(window, index, chunk)))

        with (
            kernel.loop("slices", self.slices // unroll) as outer,
            kernel.loop("slice", unroll, unrolled=True) as inner,
        ):
            depth = (group * self.slices + outer * unroll + inner) * chunk
            rows = kernel.registers("rows", self.thread_rows, "float32x4")
            with kernel.loop("row", self.thread_rows, unrolled=True) as i:
                rows[i] = read(left, self.left.index(self.place(member, i * across)[0], depth))
            together = 2 if self.dual_issue else 1
            for first in range(0, WORDS, together):
                with kernel.loop("column", across, unrolled=True) as j:
                    column = self.place(member, j)[1]
                    columns = {
                        word: read(right, self.right.index(column, depth + word * chunk // WORDS))
                        for word in range(first, first + together)
                    }
                    self._add_words(sums, rows, columns, j)


def vector_tiles(arch: Architecture, dtype: str) -> list[Knobs]:
    tiles = product(
        thread_rows=(1, 2, 4, 7, 8),
        thread_columns=(4, 8),
        threads_down=(2, 4, 8, 16, 32),
        threads_across=(2, 4, 8, 16, 32),
        groups=(1, 2, 4, 8, 16),
        slices=(1, 2, 4, 8),
    )
    tiles = keep(tiles, VectorEngine(**tiles).group_threads >= 16)
    return [tiles | {"dot2": int(arch.has_dot2 and dtype == "float16")}]
