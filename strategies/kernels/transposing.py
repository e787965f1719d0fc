"""Stages a tile whose vectors in memory run across the depth, while LDS has them along it."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from hwparams.occupancy import Count, ceil_div
from strategies.kernels.builder import Lds, Registers, pack, vector_type
from strategies.kernels.engine import Staged
from strategies.kernels.layouts import CHUNK_BYTES, WORD_BYTES, Layout
from strategies.kernels.staging import Source, Staging
from strategies.kernels.values import at_lane, lane_axis
from strategies.tasks.dtypes import count_in
from strategies.tasks.index import Index, digits

_SECTOR_BYTES = 32
"""Neighbouring threads load at least so much side by side."""
_HALF_OF_THE_BANKS_BYTES = 64


@dataclass(frozen=True)
class TransposingStaging(Staging):
    """A thread loads the same vector at a few neighbouring depths, a *stack*, and turns it over in
    its registers. So it writes whole words or more to LDS, and no lone halves."""

    @property
    def _height(self) -> Count:
        """Of a stack: as high as leaves one for each thread."""
        fitting = np.maximum(self.vectors // self.threads, 1)
        least, most = (count_in(size, self.layout.dtype) for size in (WORD_BYTES, CHUNK_BYTES))
        return np.clip(1 << np.log2(fitting).astype(int), least, most)

    @property
    def _stacks(self) -> Count:
        return self.vectors // self._height

    @property
    def turns(self) -> Count:
        return ceil_div(self._stacks, self.threads) * self._height

    @property
    def _stored_together(self) -> Count:
        return self._height

    @property
    def instructions(self) -> Count:
        return super().instructions + self.registers

    def _place(self, thread: Index, turn: int, repeat_last: bool = False) -> tuple[Index, Index]:
        """The threads that write in one cycle fill half of the banks from each of two lines."""
        width, height = self.source.width, int(self._height)
        lap, level = divmod(turn, height)
        stack = thread + lap * int(self.threads)
        stack = stack.clamp(self._stacks) if repeat_last else stack
        across, down = self.layout.outer // width, self.layout.depth // height
        near_across = np.gcd(across, _SECTOR_BYTES // self.source.vector_bytes)
        near_down = np.gcd(down, count_in(_HALF_OF_THE_BANKS_BYTES, self.layout.dtype) // height)
        far_depth, far_vector, depth, vector = digits(
            stack, (0, across // near_across, near_down, near_across)
        )
        outer = (far_vector * near_across + vector) * width + lane_axis(width).index
        return outer, (far_depth * near_down + depth) * height + level

    def commit(
        self, held: Registers, window: Lds, outer_start: Index, depth_start: Index
    ) -> Staged:
        kernel, source, height = held.kernel, self.source, int(self._height)
        lane, stored = lane_axis(source.width), vector_type(source.dtype, source.width)
        loads = len(source.loads)
        for first in range(0, self.turns, height):
            slot = kernel.thread + first // height * kernel.threads
            with kernel.when(kernel.below(slot, self._stacks)):
                stack = []
                for turn in range(first, first + height):
                    registers = range(turn * loads, (turn + 1) * loads)
                    loaded = [tirx.reinterpret(stored, held[register]) for register in registers]
                    where = self._point(kernel.thread, turn, outer_start, depth_start)
                    stack.append(self._computed(kernel, loaded, *where))
                outer, depth = self._place(kernel.thread, first)
                for position, line in enumerate(zip(*stack, strict=True)):
                    index = self.layout.index(at_lane(outer, lane, position), depth)
                    kernel.store_lds(window, index, pack(line), height)
        return window


def staging_for(source: Source, layout: Layout, threads: Count) -> Staging:
    """For a layout whose lines run along the depth."""
    return (Staging if source.along_depth else TransposingStaging)(source, layout, threads)
