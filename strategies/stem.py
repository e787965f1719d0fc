"""Convolution of an image with few channels, which has no vectors to load as it stands.

A first kernel copies the image, with its padding, so that a row of the window is one aligned
run of memory. The contraction then needs neither masks nor single loads.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from hwparams.gpu import Gpu
from hwparams.occupancy import ceil_div, round_up
from strategies.interface import Footprint, Knobs, PackedWeight, Program, Strategy
from strategies.kernels.nest import elementwise_schedule, nest_footprint, nest_kernel
from strategies.kernels.tiling import RECENT_TASKS, Tiling, any_tiles
from strategies.kernels.values import VECTOR_BYTES
from strategies.tasks.convolution import Convolution
from strategies.tasks.dtypes import count_in
from strategies.tasks.expression import Load, within
from strategies.tasks.index import Axis, dot, ravel, volume
from strategies.tasks.task import Buffer, LoopNest, Task

MAX_CHANNELS = 7


@dataclass(frozen=True)
class _Stem:
    copy: LoopNest
    image: Buffer
    tiling: Tiling

    @staticmethod
    @lru_cache(RECENT_TASKS)
    def of(task: Task, channels: int) -> "_Stem":
        """`channels` is what the image's are padded to."""
        convolution = Convolution.of(task)
        assert convolution is not None
        body, dtype = convolution.body, convolution.body.dtype
        (n, y, x), (tap_y, tap_x, _), (down, across) = body.rows, body.depth, convolution.strides
        vector = count_in(VECTOR_BYTES, dtype)
        run = Axis("run", round_up(tap_x.extent * channels, vector))
        width = round_up((x.extent - 1) * across + ceil_div(run.extent, channels), vector)
        axes = n, Axis("y", convolution.padded_size[0]), Axis("x", width), Axis("c", channels)
        image = Buffer("image", dtype, volume(axes))
        copy = LoopNest.filling(image, axes, convolution.pixel(*(axis.index for axis in axes)))
        corner = n.index, y.index * down + tap_y.index, x.index * across
        left = Load(
            image.name, dot(corner, [ravel(axes).step(a) for a in axes[:3]]) + run.index, dtype
        )
        weights = convolution.weight(tap_y.index, *divmod(run.index, channels))
        body = replace(body, depth=(tap_y, run), left=left, right=weights)
        # A run ends in pixels past the window. Their weights are zero, but 0 * NaN is not.
        in_window = within(run.index, tap_x.extent * channels)
        return _Stem(copy, image, Tiling(body, packs_right=True, left_counts=in_window))


def spaces(task: Task, gpu: Gpu) -> Iterator[Knobs]:
    convolution = Convolution.of(task)
    if convolution is None or (own := convolution.body.depth[2].extent) > MAX_CHANNELS:
        return
    # Unpadded channels save arithmetic but shorten the loads, which pays only in fp32.
    for channels in sorted({round_up(own, 4), *[own] * (convolution.body.dtype == "float32")}):
        for knobs in _Stem.of(task, channels).tiling.spaces(gpu, any_tiles, splits=(1,)):
            yield {**knobs, "channels": channels}


def footprints(task: Task, gpu: Gpu, knobs: Knobs) -> list[Footprint]:
    stem = _Stem.of(task, knobs["channels"])
    copy = nest_footprint(stem.copy, gpu.arch, elementwise_schedule(stem.copy, gpu))
    return [copy, *stem.tiling.tiled(gpu, knobs).footprints()]


def weights(task: Task, gpu: Gpu, knobs: Knobs) -> list[PackedWeight]:
    return _Stem.of(task, knobs["channels"]).tiling.weights(gpu, knobs)


def build(task: Task, gpu: Gpu, knobs: Knobs) -> Program:
    stem = _Stem.of(task, knobs["channels"])
    buffers = task.buffers | {stem.image.name: stem.image}
    schedule = elementwise_schedule(stem.copy, gpu)
    copy = nest_kernel("stem_copy", stem.copy, buffers, gpu.arch, schedule)
    return Program((copy, *stem.tiling.program("stem", gpu, knobs, buffers).kernels), (stem.image,))


STRATEGY = Strategy("stem", spaces, footprints, build, weights)
