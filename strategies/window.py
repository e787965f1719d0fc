"""Depthwise and narrow grouped convolution, and pooling: small windows, with nothing to tile.

A thread takes a vector of channels for a small patch of outputs. The windows of a patch overlap,
and what they share is loaded once.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hwparams.gpu import Gpu
from hwparams.occupancy import Count, ceil_div
from strategies.interface import Footprint, Knobs, Program, Strategy, keep, powers_of_two, product
from strategies.kernels.builder import KernelBuilder, build_kernel
from strategies.kernels.nest import accumulate, widest_run
from strategies.kernels.values import VECTOR_BYTES, Vectors, lane_axis
from strategies.tasks.dtypes import bytes_of
from strategies.tasks.expression import TRUE, Load, Op, Reduce, find_in, within
from strategies.tasks.index import Axis, as_index, substitute, unravel, volume
from strategies.tasks.task import Attention, LoopNest, Task, loaded_bytes, stored_bytes

MAX_WINDOW = 81
MAX_MULTIPLY_ADDS = 1200
MAX_PATCH_SIDE = 7


@dataclass(frozen=True)
class _Window:
    nest: LoopNest
    reduction: Reduce
    sides: tuple[Axis, Axis]
    """The two fastest axes that move the window."""

    @staticmethod
    def of(task: Task) -> "_Window | None":
        if isinstance(task.body, Attention):
            return None
        nest = task.body.as_loop_nest()
        nest = replace(nest, axes=tuple(axis for axis in nest.axes if axis.extent > 1))
        reductions = nest.reductions
        if len(reductions) != 1 or nest.columns or reductions[0].kind != "float32":
            return None
        (reduction,) = reductions
        if not reduction.find(Load) or volume(reduction.axes) > MAX_WINDOW:
            return None
        weights = [load for load in reduction.find(Load) if task.buffers[load.buffer].constant]
        moving = [a for a in nest.axes[:-1] if not any(a in load.find(Axis) for load in weights)]
        if not moving:
            return None
        first, second = [Axis("none", 1), *moving][-2:]
        return _Window(nest, reduction, (first, second))

    @property
    def channels(self) -> tuple[Axis, ...]:
        return self.nest.axes[self.nest.axes.index(self.sides[1]) + 1 :]

    def _loads(self, load: Load, knobs: Knobs) -> Count:
        """How many distinct ones a patch makes."""
        used = load.find(Axis)
        count = volume(axis for axis in self.reduction.axes if axis in used)
        for side, length in zip(
            self.sides, (knobs["patch_rows"], knobs["patch_columns"]), strict=True
        ):
            step = load.index.step(side)
            shared = (
                t
                for t in self.reduction.axes
                if 0 < load.index.step(t) <= step and step % load.index.step(t) == 0
            )
            tap = max(shared, key=load.index.step, default=None)
            growth = min(step // load.index.step(tap) / tap.extent, 1) if tap else 1
            count = count * (1 + (length - 1) * growth * (side in used))
        return count

    def footprint(self, knobs: Knobs) -> Footprint:
        patch, width = knobs["patch_rows"] * knobs["patch_columns"], knobs["width"]
        stores, instructions, held = self.nest.stores, 30, 0
        moved = sum(bytes_of(patch * width, store.dtype) for store in stores)
        for load in self.reduction.find(Load):
            varies = bool(set(self.channels) & set(load.find(Axis)))
            elements, count = width if varies else 1, self._loads(load, knobs)
            run = widest_run(load, self.channels)
            per_load = ceil_div(elements, run) * 4 + elements * (
                load.guard != TRUE or load.dtype != "float32"
            )
            instructions, held = instructions + count * per_load, held + count * elements
            moved = moved + count * bytes_of(elements, load.dtype) / 3
        epilogue = len(find_in(self.nest.values, Op)) - len(self.reduction.find(Op))
        return Footprint(
            workgroups=ceil_div(volume(self.nest.axes), patch * width * knobs["threads"]),
            threads=knobs["threads"],
            lds_bytes=0,
            registers=20 + patch * width + np.minimum(held, 100),
            vector_bytes=np.minimum(bytes_of(width, stores[0].dtype), VECTOR_BYTES),
            multiply_adds=patch * width * volume(self.reduction.axes),
            other_instructions=instructions + patch * (6 * len(stores) + width * epilogue),
            lds_traffic_bytes=0,
            cache_traffic_bytes=moved * knobs["threads"],
            round_trips=ceil_div(held, 100),
            barriers=0,
            memory_bytes=loaded_bytes(*self.nest.values) + stored_bytes(stores),
        )

    def emit(self, kernel: KernelBuilder, knobs: Knobs) -> None:
        vectors, reduction = Vectors(kernel, lane_axis(knobs["width"])), self.reduction
        patch = dict(zip(self.sides, (knobs["patch_rows"], knobs["patch_columns"]), strict=True))
        coarse = {a: Axis(a.name, a.extent // patch.get(a, 1)) for a in self.nest.axes}
        slot, slots = (
            kernel.workgroup * kernel.threads + kernel.thread,
            volume(coarse.values()) // knobs["width"],
        )
        corner = unravel(
            slot.clamp(slots) * knobs["width"] + vectors.lane.index, list(coarse.values())
        )
        results = []
        for offsets in np.ndindex(*patch.values()):
            shift = dict(zip(patch, offsets, strict=True))
            point = {
                axis: corner.get(small, as_index(0)) * patch.get(axis, 1) + shift.get(axis, 0)
                for axis, small in coarse.items()
            }
            sums = vectors(reduction.neutral)
            for tap in range(volume(reduction.axes)):
                term = substitute(reduction.body, point | unravel(as_index(tap), reduction.axes))
                sums = accumulate(vectors, reduction.combine, term, sums)
            vectors.define(substitute(reduction, point), sums)
            for store in (store.at(point) for store in self.nest.stores):
                vectors(store.value)  # Ahead of the branch, where loads need not wait for it.
                results.append(store)
        with kernel.when(vectors.condition(within(slot, slots))):
            for store in results:
                vectors.store(store)


def _window(task: Task) -> _Window:
    window = _Window.of(task)
    assert window is not None
    return window


def spaces(task: Task, gpu: Gpu) -> Iterator[Knobs]:
    if (window := _Window.of(task)) is None:
        return
    rows, columns = (
        [n for n in range(1, MAX_PATCH_SIDE + 1) if side.extent % n == 0] for side in window.sides
    )
    knobs = product(
        threads=powers_of_two(gpu.arch.wave_size, 512),
        width=[width for width in (1, 2, 4, 8) if volume(window.channels) % width == 0],
        patch_rows=rows,
        patch_columns=columns,
    )
    yield keep(knobs, window.footprint(knobs).multiply_adds <= MAX_MULTIPLY_ADDS)


def footprints(task: Task, gpu: Gpu, knobs: Knobs) -> list[Footprint]:
    return [_window(task).footprint(knobs)]


def build(task: Task, gpu: Gpu, knobs: Knobs) -> Program:
    def emit(kernel: KernelBuilder) -> None:
        _window(task).emit(kernel, knobs)

    return Program((build_kernel("window", task.buffers, emit, *footprints(task, gpu, knobs)),))


STRATEGY = Strategy("window", spaces, footprints, build)
