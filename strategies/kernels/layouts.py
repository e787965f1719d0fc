"""How a tile of `outer` rows or columns, `depth` deep, lies in LDS."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from hwparams.occupancy import Count
from strategies.tasks.dtypes import bytes_of, count_in
from strategies.tasks.index import Index, digits

CHUNK_BYTES = 16
WORD_BYTES = 4
MAX_PERMUTED_LINES = 32
"""`SwizzledLines.line_of` moves no line out of its aligned group of so many."""


class Layout(Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def outer(self) -> Count: ...
    @property
    def depth(self) -> Count: ...
    @property
    def bytes(self) -> Count: ...

    def run(self, along_depth: bool) -> int:
        """How many neighbouring elements in that direction one access can take."""

    def index(self, outer: Index, depth: Index) -> Index: ...

    def filled(self, position: Index) -> Index:
        """The row or column at that position in the order in which threads should write them."""


@dataclass(frozen=True)
class _Tile:
    dtype: str
    outer: Count
    depth: Count

    @property
    def chunk(self) -> int:
        return int(count_in(CHUNK_BYTES, self.dtype))

    @property
    def bytes(self) -> Count:
        return bytes_of(self.outer * self.depth, self.dtype)

    def run(self, along_depth: bool) -> int:
        return self.chunk if along_depth else 1

    def filled(self, position: Index) -> Index:
        return position


class PaddedLines(_Tile):
    """Line by line. An odd number of chunks a line puts neighbouring lines in other banks."""

    @property
    def pitch(self) -> Count:
        return (self.depth // self.chunk | 1) * self.chunk

    @property
    def bytes(self) -> Count:
        return bytes_of(self.outer * self.pitch, self.dtype)

    def index(self, outer: Index, depth: Index) -> Index:
        return outer * int(self.pitch) + depth


class WordsAcross(_Tile):
    """Depth by depth, a 32-bit word of each line: one float, or a pair of halves."""

    @property
    def word(self) -> int:
        return int(count_in(WORD_BYTES, self.dtype))

    def run(self, along_depth: bool) -> int:
        return self.word if along_depth else (self.chunk if self.word == 1 else 1)

    def index(self, outer: Index, depth: Index) -> Index:
        level, within_word = divmod(depth, self.word)
        return (level * int(self.outer) + outer) * self.word + within_word


@dataclass(frozen=True)
class SwizzledLines(_Tile):
    """Line by line with no padding. Each line has its chunks in another order, such that the
    lanes which LDS serves in one cycle never meet in a bank."""

    bank_chunks: int
    """Chunks that span all the banks once."""
    read_together: int
    """Neighbouring chunks of a line that the lanes of one cycle read."""
    line_of: Callable[[Index], Index] = lambda outer: outer
    outer_of: Callable[[Index], Index] = lambda line: line
    """The inverse of `line_of`."""
    fill_by_line: bool = False

    def filled(self, position: Index) -> Index:
        return self.outer_of(position) if self.fill_by_line else position

    def _swizzle(self, line: Index) -> Index:
        """What the numbers of a line's chunks are XORed with."""
        span = min(int(self.depth) // self.chunk, self.bank_chunks)
        turn = line // (self.bank_chunks // span) % max(span // self.read_together, 1)
        return turn * self.read_together

    def index(self, outer: Index, depth: Index) -> Index:
        line, chunks = self.line_of(outer), int(self.depth) // self.chunk
        chunk, within_chunk = divmod(depth, self.chunk)
        # Only what is constant stays outside the XOR: LLVM would recompute a sum at each use.
        start = (line - line.offset) * chunks + self._swizzle(line)
        return ((start ^ chunk) + line.offset * chunks) * self.chunk + within_chunk

    def element_at(self, index: Index) -> tuple[Index, Index]:
        """The inverse of `index`."""
        line, stored, within_chunk = digits(index, (0, self.depth // self.chunk, self.chunk))
        return self.outer_of(line), (stored ^ self._swizzle(line)) * self.chunk + within_chunk
