"""Moves an operand's tiles from global memory to the engine: through registers, LDS or both."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx

from hwparams.architectures import Architecture
from hwparams.occupancy import Count, ceil_div, round_up
from strategies.kernels.builder import (
    KernelBuilder,
    Lds,
    Registers,
    Value,
    pack,
    unpack,
    vector_type,
)
from strategies.kernels.engine import Staged
from strategies.kernels.layouts import MAX_PERMUTED_LINES, Layout, SwizzledLines
from strategies.kernels.matrix_engine import MatrixEngine
from strategies.kernels.nest import widest_run
from strategies.kernels.transfers import held_as, load_to_lds, load_vector
from strategies.kernels.values import (
    VECTOR_BYTES,
    Vectors,
    at_lane,
    lane_axis,
    narrow,
    nearest_inside,
    widen,
)
from strategies.tasks.dtypes import bytes_of
from strategies.tasks.expression import (
    TRUE,
    Load,
    Op,
    Within,
    is_zero_with_its_loads,
    largest_load,
    only_where,
    within,
)
from strategies.tasks.index import Axis, Index, substitute, unravel, volume
from strategies.tasks.node import Node


@dataclass(frozen=True)
class Source:
    """One operand of a contraction: a load, or any expression over loads."""

    value: Node
    outer: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    counts: Node = TRUE
    """A condition on the depth, the same for all of a 32-bit word. Where it fails, an element is
    loaded and then cleared. Unlike a load's guard, it may change within a vector."""
    max_vector_bytes: int = VECTOR_BYTES

    @cached_property
    def loads(self) -> list[Load]:
        """Those that run ahead of the arithmetic: the largest, and any that are like it. The
        others, such as a scale for each channel, stay in the cache and are loaded when needed."""
        if isinstance(self.value, Load):
            return [self.value]
        largest = largest_load(self.value)
        alike = (
            load
            for load in self.value.find(Load)
            if (load.dtype, self._runs_of(load)) == (largest.dtype, self._runs_of(largest))
            and not any(load in other.index.find(Load) for other in self.value.find(Load))
        )
        return list(dict.fromkeys([*alike, largest]))

    @cached_property
    def extra_instructions(self) -> int:
        """For each element, beyond loading it ahead, converting it and adding it to another."""
        if is_zero_with_its_loads(self.value):
            return 0
        return len(self.value.find(Op)) + len(self.value.find(Load)) - len(self.loads) + 1

    def _runs_of(self, load: Load) -> tuple[int, int]:
        limit = self.max_vector_bytes
        return widest_run(load, self.depth, limit), widest_run(load, self.outer, limit)

    @cached_property
    def _runs(self) -> tuple[int, int]:
        return self._runs_of(self.loads[0])

    @cached_property
    def along_depth(self) -> bool:
        """Whether neighbouring threads, and the lanes of a vector, differ in depth."""
        by_depth, by_outer = self._runs
        if by_depth != by_outer:
            return by_depth > by_outer
        depth_step, outer_step = (
            min((abs(self.loads[0].index.step(axis)) or 2**31 for axis in axes), default=2**31)
            for axes in (self.depth, self.outer)
        )
        return depth_step <= outer_step

    @property
    def width(self) -> int:
        return max(self._runs)

    @property
    def dtype(self) -> str:
        return self.loads[0].dtype

    @property
    def vector_bytes(self) -> int:
        return int(bytes_of(self.width, self.dtype))

    def at(self, point: Mapping[Axis, Index]) -> "Source":
        return replace(self, value=substitute(self.value, point))


@dataclass(frozen=True)
class Staging:
    """The tile that a workgroup takes from a source each step, and shares in LDS."""

    source: Source
    layout: Layout
    threads: Count

    @property
    def line(self) -> Count:
        """Elements of the tile in the direction of the vectors."""
        return self.layout.depth if self.source.along_depth else self.layout.outer

    @property
    def fits(self) -> Count:
        return self.line % self.source.width == 0

    @property
    def is_plain_copy(self) -> bool:
        """Whether LDS holds the elements just as memory does."""
        return isinstance(self.source.value, Load) and self.source.dtype == self.layout.dtype

    @property
    def vectors(self) -> Count:
        return self.layout.outer * self.layout.depth // self.source.width

    @property
    def turns(self) -> Count:
        """Vectors a thread."""
        return ceil_div(self.vectors, self.threads)

    @property
    def loads(self) -> Count:
        return self.turns * len(self.source.loads)

    @property
    def loaded_bytes(self) -> Count:
        """Of the workgroup. A lone element costs the cache as much as several."""
        return self.vectors * len(self.source.loads) * max(self.source.vector_bytes, 8)

    @property
    def _stored_together(self) -> int:
        return min(self.source.width, self.layout.run(self.source.along_depth))

    @property
    def instructions(self) -> Count:
        """Per thread and step."""
        source = self.source
        guards = len(source.loads[0].guard.find(Within))
        per_load = 3 + 5 * (guards > 0) + 2 * guards
        converts = source.dtype != self.layout.dtype or len(source.loads) > 1
        per_load += 3 * source.width * converts // 2
        per_load += (source.counts != TRUE) * source.vector_bytes // 8
        per_vector = (
            source.width // self._stored_together + source.width * source.extra_instructions
        )
        return self.loads * per_load + self.turns * per_vector

    @property
    def lds_traffic_bytes(self) -> Count:
        return self.vectors * self.source.width // self._stored_together * 16

    @property
    def registers(self) -> Count:
        return self.loads * ceil_div(self.source.vector_bytes, 4)

    @property
    def lds_bytes(self) -> Count:
        return self.layout.bytes

    @property
    def _room(self) -> Count:
        """Vectors that may be written to LDS."""
        return self.vectors

    def _place(self, thread: Index, turn: int, repeat_last: bool = False) -> tuple[Index, Index]:
        width = self.source.width
        line, vector = divmod(thread + turn * int(self.threads), self.line // width)
        line = line.clamp(self.vectors * width // self.line) if repeat_last else line
        start = vector * width + lane_axis(width).index
        return (self.layout.filled(line), start) if self.source.along_depth else (start, line)

    def _point(
        self, thread: Index, turn: int, outer_start: Index, depth_start: Index
    ) -> tuple[dict[Axis, Index], Node]:
        """Where in the operand a thread's vector lies, and whether that is within the sum."""
        source = self.source
        # Threads with no vector left in the last turn load one again, which needs no branch.
        outer, depth = self._place(thread, turn, repeat_last=True)
        outer = nearest_inside(outer + outer_start, lane_axis(source.width), volume(source.outer))
        depth += depth_start
        point = unravel(outer, source.outer) | unravel(depth, source.depth)
        return point, within(depth, volume(source.depth))

    def _loads(
        self, thread: Index, turn: int, outer_start: Index, depth_start: Index
    ) -> list[Load]:
        point, in_depth = self._point(thread, turn, outer_start, depth_start)
        return [substitute(load, point).only_if(in_depth) for load in self.source.loads]

    def allocate(self, kernel: KernelBuilder) -> Registers:
        held_type = vector_type(*held_as(self.source.vector_bytes))
        return kernel.registers("staged", self.loads, held_type)

    def fetch(
        self, held: Registers, outer_start: Index, depth_start: Index, wanted: Node = TRUE
    ) -> None:
        """Starts the loads, with no branch. Padding and the end of the sum read as zero, and so
        does all of a tile that is not `wanted`."""
        for turn in range(self.turns):
            self.fetch_turn(held, outer_start, depth_start, wanted, turn)
        held.kernel.keep_loads_ahead()

    def fetch_turn(
        self, held: Registers, outer_start: Index, depth_start: Index, wanted: Node, turn: int
    ) -> None:
        """The part of `fetch` that is for one of a thread's vectors."""
        vectors = Vectors(held.kernel, lane_axis(self.source.width))
        loads = self._loads(held.kernel.thread, turn, outer_start, depth_start)
        for register, load in enumerate(loads, turn * len(loads)):
            held[register] = load_vector(vectors, load.only_if(wanted))

    def _clear_surplus(self, held: Registers, depth_start: Index, turn: int) -> None:
        """Zeroes what `fetch` loaded but does not count."""
        kernel, source = held.kernel, self.source
        if source.counts == TRUE:
            return
        vectors = Vectors(kernel, lane_axis(source.width))
        dtype, count = held_as(source.vector_bytes)
        _, depth = self._place(kernel.thread, turn, repeat_last=True)
        counts = vectors(substitute(source.counts, unravel(depth + depth_start, source.depth)))
        words = zip(
            counts[:: source.width // count], unpack(kernel.bind(held[turn]), count), strict=True
        )
        held[turn] = pack([tirx.Select(*word, tirx.const(0, dtype)) for word in words])

    def _computed(
        self, kernel: KernelBuilder, loaded: list[Value], point: dict[Axis, Index], in_depth: Node
    ) -> list[Value]:
        """The operand's elements in the type that LDS holds, from the vectors of `source.loads`."""
        source, dtype = self.source, self.layout.dtype
        elements = [unpack(kernel.bind(vector), source.width) for vector in loaded]
        if self.is_plain_copy:
            return elements[0]
        with kernel.scope():
            vectors, held = Vectors(kernel, lane_axis(source.width)), dict[Node, Node]()
            for load, stored in zip(source.loads, elements, strict=True):
                widened = [kernel.bind(widen(value, source.dtype)) for value in stored]
                held[load] = vectors.holding(widened, load.kind)

            def with_held(node: Node) -> Node:
                return held[node] if node in held else node.map_children(with_held)

            value = substitute(with_held(source.value), point)
            if source.extra_instructions or value.find(Load):
                value = only_where(in_depth, value)
            return [narrow(element, dtype) for element in vectors(value)]

    def commit(
        self, held: Registers, window: Lds, outer_start: Index, depth_start: Index
    ) -> Staged:
        """Writes the tile to LDS, from what `fetch` loaded for the same starts."""
        for turn in range(self.turns):
            self.commit_turn(held, window, outer_start, depth_start, turn)
        return window

    def commit_turn(
        self, held: Registers, window: Lds, outer_start: Index, depth_start: Index, turn: int
    ) -> None:
        """The part of `commit` that is for one of a thread's vectors."""
        kernel, source, step = held.kernel, self.source, self._stored_together
        lane, stored = lane_axis(source.width), vector_type(source.dtype, source.width)
        as_loaded = self.is_plain_copy and source.width == step
        self._clear_surplus(held, depth_start, turn)
        slot = kernel.thread + turn * kernel.threads
        outer, depth = self._place(kernel.thread, turn)
        registers = range(turn * len(source.loads), (turn + 1) * len(source.loads))
        with kernel.when(kernel.below(slot, self._room)):
            loaded = [tirx.reinterpret(stored, held[register]) for register in registers]
            where = self._point(kernel.thread, turn, outer_start, depth_start)
            values = [] if as_loaded else self._computed(kernel, loaded, *where)
            for first in range(0, source.width, step):
                index = self.layout.index(at_lane(outer, lane, first), at_lane(depth, lane, first))
                vector = loaded[0] if as_loaded else pack(values[first : first + step])
                kernel.store_lds(window, index, vector, step)


@dataclass(frozen=True)
class DirectStaging(Staging):
    """Packed weights, of which each lane loads just what it feeds to the matrix instructions.

    It spares LDS a write and a read, at the price of a load for each wave that needs a chunk.
    """

    engine: MatrixEngine

    @property
    def vectors(self) -> Count:
        return self.engine.right_chunks * self.threads

    @property
    def lds_traffic_bytes(self) -> Count:
        return 0

    @property
    def lds_bytes(self) -> Count:
        return 0

    def _place(self, thread: Index, turn: int, repeat_last: bool = False) -> tuple[Index, Index]:
        column, depth = self.engine.right_chunk(thread, turn)
        return column, depth + lane_axis(self.source.width).index

    def commit(
        self, held: Registers, window: Lds, outer_start: Index, depth_start: Index
    ) -> Staged:
        return [held.kernel.bind(held[turn]) for turn in range(self.turns)]


@dataclass(frozen=True)
class BranchFreeStaging(Staging):
    """Threads that have no vector left in the last turn write to spare lines after the tile.

    Given a branch there, LLVM would gather the matrix instructions on one side of it.
    """

    layout: SwizzledLines

    @cached_property
    def _lines(self) -> Count:
        if not self.source.along_depth:
            return self.layout.outer
        written = ceil_div(self.turns * self.threads * self.source.width, self.layout.depth)
        padded = round_up(written, MAX_PERMUTED_LINES)
        spare = padded - self.layout.outer
        return self.layout.outer + spare * (self.vectors % self.threads != 0)

    @property
    def lds_bytes(self) -> Count:
        return replace(self.layout, outer=self._lines).bytes

    @property
    def _room(self) -> Count:
        return self._lines * self.layout.depth // self.source.width


@dataclass(frozen=True)
class StraightStaging(BranchFreeStaging):
    """Loads that go to LDS with no stop in registers.

    The lanes' vectors land one after the other, so each lane loads whatever belongs at its place.
    """

    load_bytes: int

    @staticmethod
    def of(
        source: Source, layout: SwizzledLines, threads: Count, arch: Architecture
    ) -> "StraightStaging":
        size = arch.load_to_lds_bytes
        return StraightStaging(replace(source, max_vector_bytes=size), layout, threads, size)

    @property
    def fits(self) -> Count:
        source = self.source
        is_whole = source.vector_bytes == self.load_bytes and source.counts == TRUE
        return super().fits & (self.is_plain_copy and source.along_depth and is_whole)

    @property
    def instructions(self) -> Count:
        """None writes LDS."""
        return super().instructions - self.turns

    @property
    def lds_traffic_bytes(self) -> Count:
        return self.lds_bytes

    @property
    def registers(self) -> Count:
        return 0

    def _place(self, thread: Index, turn: int, repeat_last: bool = False) -> tuple[Index, Index]:
        width = self.source.width
        outer, depth = self.layout.element_at((thread + turn * int(self.threads)) * width)
        return outer.clamp(self.layout.outer), depth + lane_axis(width).index

    def send_turn(
        self,
        kernel: KernelBuilder,
        window: Lds,
        outer_start: Index,
        depth_start: Index,
        wanted: Node,
        turn: int,
    ) -> None:
        """Starts the load of one of a thread's vectors. It does the work of `fetch_turn` and of
        `commit_turn`."""
        assert self.fits, "only whole vectors that need no work can go straight to LDS"
        (load,) = self._loads(kernel.thread, turn, outer_start, depth_start)
        start = window.byte_offset + turn * kernel.threads * self.load_bytes
        vectors = Vectors(kernel, lane_axis(self.source.width))
        load_to_lds(vectors, load.only_if(wanted), replace(window, byte_offset=start))
