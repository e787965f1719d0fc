"""Winograd's F(2x2, 3x3) and F(4x4, 3x3), which need 2.25 and 4 times fewer multiplications.

The image is cut into overlapping tiles and transformed; the weights were at export. One
contraction for each position in a tile follows, and a last kernel transforms back and applies
the epilogue. For F(2x2) the first transform can also happen as the contraction loads its tiles.

The transforms mix a tile's pixels, so one NaN or infinity would spoil outputs whose windows do not
hold it. The last kernel computes such a tile again, as a plain convolution.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import product as pairs

from tvm import tirx

from hwparams.gpu import Gpu
from hwparams.occupancy import ceil_div
from strategies.interface import Footprint, Kernel, Knobs, PackedWeight, Program, Strategy
from strategies.kernels.builder import KernelBuilder, Value, build_kernel, multiply_add
from strategies.kernels.epilogue import Epilogue
from strategies.kernels.functions import fabs, number, select
from strategies.kernels.nest import accumulate
from strategies.kernels.staging import Source
from strategies.kernels.tiling import RECENT_TASKS, Tiling, any_tiles
from strategies.kernels.values import VECTOR_BYTES, Vectors, lane_axis
from strategies.tasks.convolution import Convolution
from strategies.tasks.dtypes import bytes_of, count_in
from strategies.tasks.expression import Accumulator, Const, Load, added, apply, both, within
from strategies.tasks.index import Axis, Index, as_index, ravel, substitute, unravel, volume
from strategies.tasks.node import Node
from strategies.tasks.task import Buffer, Contraction, Store, Task, loaded_bytes, stored_bytes

Matrix = Sequence[Sequence[float]]
Tile = list[list[list[Value]]]
"""By row, column and lane."""
MIN_CHANNELS = 8

# For each tile size: the transforms of the input, the weights and the output.
# F(2x2) has the usual third rows negated, so that every input row is d[i] + or - d[j] with i < j.
TRANSFORMS: dict[int, tuple[Matrix, Matrix, Matrix]] = {
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, 1, -1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [-1 / 2, 1 / 2, -1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}
# Each of the three taps is a multiple of the first, second or last transformed weight, plus a
# multiple of the third. These are the two factors for each tap.
RECOVERY = {2: ([1, 1, 1], [0, 1, 0]), 4: ([4, -3, 1], [0, 3, 0])}


def _entry(values: Sequence[float], at: Axis) -> Node:
    result: Node = Const(values[0])
    for position, value in enumerate(values[1:], 1):
        result = apply("select", within(at.index - position, 1), Const(value), result)
    return result


def _transformed(kernel: KernelBuilder, matrix: Matrix, tile: Tile) -> Tile:
    """matrix @ tile @ matrix.T, for each lane of the tile's vectors."""

    def combine(factors: Sequence[float], values: Sequence[Value]) -> Value:
        terms = sorted(
            ((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda t: t[0] != 1
        )
        total = terms[0][1] * float(terms[0][0])
        for factor, value in terms[1:]:
            total = multiply_add(value, number(factor), total)
        return kernel.bind(total)

    for _ in range(2):
        tile = [
            [[combine(row, lane) for lane in zip(*line, strict=True)] for line in tile]
            for row in matrix
        ]
    return tile


@dataclass(frozen=True)
class _Winograd:
    task: Task
    convolution: Convolution
    size: int
    fused: bool

    @staticmethod
    def of(task: Task, knobs: Knobs) -> "_Winograd":
        return _variant(task, knobs["tile"], bool(knobs["fused"]))

    @cached_property
    def spots(self) -> tuple[Axis, Axis]:
        return Axis("spot_y", self.size + 2), Axis("spot_x", self.size + 2)

    @cached_property
    def tiles(self) -> tuple[Axis, Axis, Axis]:
        image, *sides = self.convolution.body.rows
        down, across = (
            Axis(f"{side.name}_tile", ceil_div(side.extent, self.size)) for side in sides
        )
        return image, down, across

    def _workspace(self, name: str, dtype: str, channel: Axis) -> tuple[Buffer, Load]:
        axes = (*self.spots, *self.tiles, channel)
        return Buffer(name, dtype, volume(axes)), Load(name, ravel(axes), dtype)

    @cached_property
    def inputs(self) -> tuple[Buffer, Load]:
        body = self.convolution.body
        return self._workspace("tiles", body.dtype, body.depth[2])

    @cached_property
    def sums(self) -> tuple[Buffer, Load]:
        return self._workspace("sums", "float32", self.convolution.body.column)

    def _pixel(self, y: Index, x: Index) -> Node:
        (image, down, across), channel = self.tiles, self.convolution.body.depth[2]
        at = down.index * self.size + y, across.index * self.size + x
        return self.convolution.pixel(image.index, *at, channel.index)

    def _fused_input(self) -> Node:
        ys, xs = (
            [(spot.index.clamp(2), Const(1)), (spot.index // 3 + 2, _entry([-1, 1, -1, -1], spot))]
            for spot in self.spots
        )
        return added(
            apply("mul", self._pixel(y, x), apply("mul", sign_y, sign_x))
            for (y, sign_y), (x, sign_x) in pairs(ys, xs)
        )

    def _weights(self) -> Node:
        columns, channel = (
            list(zip(*TRANSFORMS[self.size][1], strict=True)),
            self.convolution.body.depth[2],
        )

        def line(y: int) -> Node:
            taps = (
                self.convolution.weight(as_index(y), as_index(x), channel.index) for x in range(3)
            )
            return added(
                apply("mul", tap, _entry(columns[x], self.spots[1])) for x, tap in enumerate(taps)
            )

        return added(apply("mul", line(y), _entry(columns[y], self.spots[0])) for y in range(3))

    @cached_property
    def tiling(self) -> Tiling:
        direct, (_, transformed), (_, sums) = self.convolution.body, self.inputs, self.sums
        body = Contraction(
            batch=self.spots,
            rows=self.tiles,
            column=direct.column,
            depth=direct.depth[2:],
            left=self._fused_input() if self.fused else transformed,
            right=self._weights(),
            dtype=direct.dtype,
            stores=(Store(sums.buffer, sums.index, sums.dtype, Accumulator()),),
        )
        return Tiling(body, packs_right=True)

    def _each_tile(
        self, kernel: KernelBuilder, channel: Axis
    ) -> tuple[Vectors, dict[Axis, Index], Node]:
        """A thread takes a vector of channels of one tile."""
        vectors, axes = Vectors(kernel, lane_axis(self._width(channel))), (*self.tiles, channel)
        slot, slots = (
            kernel.workgroup * kernel.threads + kernel.thread,
            volume(axes) // vectors.lane.extent,
        )
        position = slot.clamp(slots) * vectors.lane.extent + vectors.lane.index
        return vectors, unravel(position, axes), within(slot, slots)

    def _width(self, channel: Axis) -> int:
        return math.gcd(channel.extent, count_in(VECTOR_BYTES, self.inputs[0].dtype))

    def _spot(self, y: int, x: int) -> dict[Axis, Index]:
        return dict(zip(self.spots, (as_index(y), as_index(x)), strict=True))

    def _emit_input(self, kernel: KernelBuilder) -> None:
        vectors, point, inside = self._each_tile(kernel, self.convolution.body.depth[2])
        side, (buffer, stored) = range(self.size + 2), self.inputs
        tile = [
            [vectors(substitute(self._pixel(as_index(y), as_index(x)), point)) for x in side]
            for y in side
        ]
        tile = _transformed(kernel, TRANSFORMS[self.size][0], tile)
        with kernel.when(vectors.condition(inside)):
            for y, x in pairs(side, side):
                store = Store(buffer.name, stored.index, buffer.dtype, vectors.holding(tile[y][x]))
                vectors.store(store.at(point | self._spot(y, x)))

    def _direct_term(self, packed: Source, y: Index, x: Index) -> Node:
        """A pixel times a weight, which is worked back from the transformed ones: a copy of the
        plain weights would make the bundle larger."""
        body = self.convolution.body
        tap_y, tap_x, channel = body.depth
        place = unravel(channel.index, packed.depth) | {packed.outer[0]: body.column.index}
        own, third = RECOVERY[self.size]
        ys, xs = (
            [
                (tap.index + tap.index // 2 * (self.size - 1), _entry(own, tap)),
                (as_index(2), _entry(third, tap)),
            ]
            for tap in (tap_y, tap_x)
        )
        parts = []
        for (spot_y, factor_y), (spot_x, factor_x) in pairs(ys, xs):
            spot = dict(zip(self.spots, (spot_y, spot_x), strict=True))
            factor = apply("mul", factor_y, factor_x)
            parts.append(apply("mul", substitute(packed.value, place | spot), factor))
        return apply("mul", self._pixel(y + tap_y.index, x + tap_x.index), added(parts))

    def _direct_sums(self, vectors: Vectors, term: Node) -> list[Value]:
        kernel, lanes, depth = (
            vectors.kernel,
            range(vectors.lane.extent),
            self.convolution.body.depth,
        )
        sums = kernel.zeroed("direct", len(lanes), 1)
        with kernel.loop("term", volume(depth)) as position:
            term = substitute(term, unravel(position, depth))
            for lane, total in enumerate(
                accumulate(vectors, "add", term, [sums[n] for n in lanes])
            ):
                sums[lane] = total
        return [sums[lane] for lane in lanes]

    def _mended(
        self, vectors: Vectors, point: dict[Axis, Index], packed: Source, tile: Tile
    ) -> Tile:
        """The tile's outputs; computed directly unless all are finite."""
        kernel, width, side = vectors.kernel, vectors.lane.extent, range(self.size)
        values = [value for line in tile for vector in line for value in vector]
        results = kernel.registers("results", len(values), "float32")
        for slot, value in enumerate(values):
            results[slot] = value
        # Each transformed sum has a part in one of the corners.
        corners = [value for y, x in pairs((0, -1), repeat=2) for value in tile[y][x]]
        is_finite = fabs(sum(corners[1:], corners[0])) < number(math.inf)
        with kernel.when(tirx.Not(is_finite)), kernel.loop("output", self.size**2) as output:
            term = substitute(self._direct_term(packed, *divmod(output, self.size)), point)
            sums = self._direct_sums(vectors, term)
            # Registers cannot be indexed by a loop's counter.
            for slot in range(len(values)):
                is_its_turn = kernel.below(output - slot // width, 1)
                results[slot] = select(is_its_turn, sums[slot % width], results[slot])
        mended = (kernel.bind(results[slot]) for slot in range(len(values)))
        return [[[next(mended) for _ in range(width)] for _ in side] for _ in side]

    def _emit_output(self, kernel: KernelBuilder, packed: Source) -> None:
        body, side = self.convolution.body, range(self.size + 2)
        vectors, point, inside = self._each_tile(kernel, body.column)
        tile = [
            [vectors(substitute(self.sums[1], point | self._spot(y, x))) for x in side]
            for y in side
        ]
        image, down, across = (point.get(axis, Index()) for axis in self.tiles)
        epilogue, outputs = Epilogue(vectors, body, Index()), {}
        _, height, width = (axis.extent for axis in body.rows)
        column = substitute(point.get(body.column, Index()), {vectors.lane: Index()})
        for y, x in pairs(range(self.size), repeat=2):
            at_y, at_x = down * self.size + y, across * self.size + x
            row = (image * height + at_y.clamp(height)) * width + at_x.clamp(width)
            outputs[y, x] = row, both(inside, both(within(at_y, height), within(at_x, width)))
            epilogue.fetch(row, column)
        tile = _transformed(kernel, TRANSFORMS[self.size][2], tile)
        tile = self._mended(vectors, point, packed, tile)
        for (y, x), (row, wanted) in outputs.items():
            epilogue.store(row, column, tile[y][x], wanted)

    def _transform_footprint(
        self, gpu: Gpu, channel: Axis, stored: Buffer, other_bytes: int
    ) -> Footprint:
        width, spots, threads = self._width(channel), volume(self.spots), gpu.arch.wave_size
        workgroups = ceil_div(volume((*self.tiles, channel)) // width, threads)
        return Footprint(
            workgroups=workgroups,
            threads=threads,
            lds_bytes=0,
            registers=30 + spots * width,
            vector_bytes=min(bytes_of(width, stored.dtype), VECTOR_BYTES),
            multiply_adds=spots * width * (self.size + 1),
            other_instructions=40 + spots * (10 + width),
            lds_traffic_bytes=0,
            cache_traffic_bytes=(stored.bytes + other_bytes) / workgroups,
            round_trips=1,
            barriers=0,
            memory_bytes=other_bytes + stored.bytes * (2 * stored.bytes > gpu.cache_bytes),
        )

    def transforms(self, gpu: Gpu) -> tuple[Footprint, Footprint]:
        body, written = self.convolution.body, stored_bytes(self.task.body.stores)
        return (
            self._transform_footprint(gpu, body.depth[2], self.inputs[0], loaded_bytes(body.left)),
            self._transform_footprint(
                gpu, body.column, self.sums[0], loaded_bytes(*body.values) + written
            ),
        )

    def program(self, gpu: Gpu, knobs: Knobs) -> Program:
        workspaces = (self.inputs[0], self.sums[0])[self.fused :]
        (weight,) = self.tiling.weights(gpu, knobs)
        _, packed = self.tiling.tiled(gpu, knobs).sources
        buffers = self.task.buffers | {b.name: b for b in (*workspaces, weight.buffer)}
        emitters: list[Callable[[KernelBuilder], None]] = [
            self._emit_input,
            partial(self._emit_output, packed=packed),
        ]
        stages = zip(("input", "output"), emitters, self.transforms(gpu), strict=True)
        transforms: list[Kernel] = [
            build_kernel(f"winograd_{name}", buffers, emit, need)
            for name, emit, need in list(stages)[self.fused :]
        ]
        middle = self.tiling.program("winograd", gpu, knobs, buffers).kernels
        return Program((*transforms[:-1], *middle, transforms[-1]), workspaces)


@lru_cache(RECENT_TASKS)
def _variant(task: Task, size: int, fused: bool) -> _Winograd:
    convolution = Convolution.of(task)
    assert convolution is not None
    return _Winograd(task, convolution, size, fused)


def _variants(task: Task) -> list[Knobs]:
    convolution = Convolution.of(task)
    if convolution is None or convolution.strides != (1, 1):
        return []
    *taps, channels = (axis.extent for axis in convolution.body.depth)
    if taps != [3, 3] or channels < MIN_CHANNELS:
        return []
    # In 16 bits, F(4x4) is far outside the tolerance.
    larger = [{"tile": 4, "fused": 0}] if convolution.body.dtype == "float32" else []
    # Fused, an operand that is more than a load would be computed four times for each position.
    fused = [{"tile": 2, "fused": 1}] if isinstance(convolution.body.left, Load) else []
    return [{"tile": 2, "fused": 0}, *fused, *larger]


def spaces(task: Task, gpu: Gpu) -> Iterator[Knobs]:
    for variant in _variants(task):
        for knobs in _Winograd.of(task, variant).tiling.spaces(gpu, any_tiles, splits=(1,)):
            yield {**knobs, **variant}


def saving(task: Task) -> float:
    tiles = (variant["tile"] for variant in _variants(task))
    return float(max(((3 * tile / (tile + 2)) ** 2 for tile in tiles), default=1))


def footprints(task: Task, gpu: Gpu, knobs: Knobs) -> list[Footprint]:
    winograd = _Winograd.of(task, knobs)
    first, last = winograd.transforms(gpu)
    return [first, winograd.tiling.tiled(gpu, knobs).footprints()[0], last][winograd.fused :]


def weights(task: Task, gpu: Gpu, knobs: Knobs) -> list[PackedWeight]:
    return _Winograd.of(task, knobs).tiling.weights(gpu, knobs)


def build(task: Task, gpu: Gpu, knobs: Knobs) -> Program:
    return _Winograd.of(task, knobs).program(gpu, knobs)


STRATEGY = Strategy("winograd", spaces, footprints, build, weights, saving)
