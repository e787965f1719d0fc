"""Pooling in the forms that TVM's importer gets wrong or lacks."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.frontend.limits import require_size
from tuner.frontend.site import Site


@dataclass(frozen=True)
class _Windows:
    """Along one spatial axis."""

    extent: int
    pads: tuple[int, int]
    places: Array
    """By output and tap: the position in the input."""

    def count(self, padded: bool) -> Array:
        before, after = self.pads if padded else (0, 0)
        return np.asarray(((self.places >= -before) & (self.places < self.extent + after)).sum(1))


def _windows(site: Site) -> list[_Windows]:
    given, extents = site.attributes, site.shape(site.input(0))[2:]
    rank, auto_pad, windows = len(extents), site.text("auto_pad", "NOTSET"), []
    strides, dilations = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    for n, extent in enumerate(extents):
        stride, taps = strides[n], np.arange(given["kernel_shape"][n]) * dilations[n]
        before, after = given.get("pads", [0] * 2 * rank)[n::rank]
        span, rounded = taps[-1] + 1, math.ceil if given.get("ceil_mode") else math.floor
        if auto_pad.startswith("SAME"):
            missing = max((extent - 1) // stride * stride + span - extent, 0)
            before = (missing + (auto_pad == "SAME_LOWER")) // 2
            after, rounded = missing - before, math.floor
        starts = np.arange(rounded((extent + before + after - span) / stride) + 1) * stride - before
        # A window that would begin past the input is dropped.
        starts = starts[starts < extent] if rounded is math.ceil else starts
        windows.append(_Windows(extent, (int(before), int(after)), starts[:, None] + taps))
    return windows


def _plain_pool(site: Site, windows: list[_Windows], out: str = "") -> str:
    """With no attribute that needs interpreting: the padding ends where the last window does."""
    afters = [max(int(w.places.max()) + 1 - w.extent, 0) for w in windows]
    geometry = {k: v for k, v in site.attributes.items() if k in ("strides", "dilations")}
    return site.emit(
        site.node.op_type,
        site.input(0),
        out=out,
        kernel_shape=site.attributes["kernel_shape"],
        pads=[w.pads[0] for w in windows] + afters,
        **geometry,
    )


def is_plain(site: Site) -> bool:
    explicit = site.text("auto_pad", "NOTSET") == "NOTSET" and not site.attributes.get("ceil_mode")
    return explicit and not any(site.node.output[1:])


def average_pool(site: Site) -> None:
    windows = _windows(site)
    overhangs = any(w.places.max() >= w.extent + w.pads[1] for w in windows)
    is_dilated = max(site.attributes.get("dilations", [1])) > 1
    if overhangs and is_dilated and site.attributes.get("count_include_pad"):
        raise site.refusal(
            "dilations, ceil_mode and count_include_pad, on which ONNX and ONNX Runtime disagree"
        )
    mean = _plain_pool(site, windows)
    shares = reduce(np.multiply.outer, [w.count(False) / w.count(True) for w in windows])
    if site.attributes.get("count_include_pad") and (shares != 1).any():
        mean = site.emit("Mul", mean, shares.astype(site.dtype(site.input(0))))
    site.finish(mean)


def _places_of_maxima(site: Site, windows: list[_Windows], maxima: str) -> None:
    """The first tap that equals the maximum, as a position in the whole input."""
    shape, extents = site.shape(site.input(0)), [w.extent for w in windows]
    planes, sides = math.prod(shape[:2]), [len(w.places) for w in windows]
    require_size(site.node.output[1], planes * math.prod(w.places.size for w in windows))
    flat, found = site.emit("Reshape", site.input(0), [*shape[:2], -1]), ""
    starts = np.arange(planes).reshape(*shape[:2], *[1] * len(sides)) * math.prod(extents)
    order: Literal["F", "C"] = "F" if site.attributes.get("storage_order") else "C"
    # A tap in the padding stands for the nearest one of its window that is not.
    inside = [np.ma.masked_outside(w.places, 0, w.extent - 1) for w in windows]
    valid = [m.data.clip(m.min(axis=1).data[:, None], m.max(axis=1).data[:, None]) for m in inside]
    for taps in reversed(list(np.ndindex(*site.attributes["kernel_shape"]))):
        grid = np.ix_(*(places[:, tap] for places, tap in zip(valid, taps, strict=True)))
        values = site.emit("Gather", flat, np.ravel_multi_index(grid, extents), axis=2)
        place = site.emit("Add", starts, np.ravel_multi_index(grid, extents, order=order))
        is_maximum = site.emit("Equal", values, maxima)
        found = site.emit("Where", is_maximum, place, found or place)
    site.emit("Identity", found, out=site.node.output[1])


def max_pool(site: Site) -> None:
    windows = _windows(site)
    maxima = _plain_pool(site, windows, out=site.node.output[0])
    if any(site.node.output[1:]):
        _places_of_maxima(site, windows, maxima)
