"""Resize and Upsample, an axis at a time, from tables of source positions and their weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.frontend.limits import require_size
from tuner.frontend.site import Site, along

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CROP = "tf_crop_and_resize"
_TIE = 1e-6
"""A source position this near a half or a whole pixel is there but for rounding."""


@dataclass(frozen=True)
class _Axis:
    number: int
    before: int
    after: int
    scale: float
    crop: tuple[float, float]

    @property
    def is_unchanged(self) -> bool:
        return self.before == self.after and self.scale == 1 and self.crop == (0, 1)


def _axes(site: Site) -> list[_Axis]:
    shape, is_modern = site.shape(site.input(0)), site.opset >= 11
    numbers = [axis % len(shape) for axis in site.attributes.get("axes", range(len(shape)))]
    before = np.array(shape)[numbers]
    scales = site.attributes.get("scales") or site.value(2 if is_modern else 1, "scales")
    if scales is not None:
        after = np.float32(scales) * before.astype("f")
    elif (after := site.value(3, "sizes")) is None:
        raise site.refusal("neither scales nor sizes")
    elif (policy := site.text("keep_aspect_ratio_policy", "stretch")) == "stretch":
        scales = after / before
    else:
        scales = np.full(len(numbers), (min if policy == "not_larger" else max)(after / before))
        after = scales * before + 0.5
    require_size(site.node.output[0], math.prod(map(int, after)))
    roi = site.value(1, "a region") if _transformation(site) == _CROP else None
    crops = [(0, 1)] * len(numbers) if roi is None else roi.reshape(2, -1).T.tolist()
    return [
        _Axis(number, int(old), int(new), float(scale), tuple(crop))
        for number, old, new, scale, crop in zip(numbers, before, after, scales, crops, strict=True)
    ]


def _transformation(site: Site) -> str:
    default = "half_pixel" if site.opset >= 11 else "asymmetric"
    return site.text("coordinate_transformation_mode", default)


def _sources(site: Site, axis: _Axis) -> Array:
    """Where in the input each output lies."""
    places, last = np.arange(axis.after), axis.before - 1
    centred, shares = (places + 0.5) / axis.scale - 0.5, places / max(axis.after - 1, 1)
    start, end = axis.crop
    by_name = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (axis.before - axis.after / axis.scale) / 2,
        "pytorch_half_pixel": centred * (axis.after > 1),
        "tf_half_pixel_for_nn": centred + 0.5,
        "align_corners": shares * last,
        "asymmetric": places / axis.scale,
        _CROP: (start + (end - start) * (shares if axis.after > 1 else shares + 0.5)) * last,
    }
    if (name := _transformation(site)) not in by_name:
        raise site.refusal(f"coordinate_transformation_mode {name}")
    halves = np.round(2 * by_name[name]) / 2
    return np.where(np.abs(by_name[name] - halves) < _TIE, halves, by_name[name])


def _nearest(site: Site, x: str, axis: _Axis, sources: Array) -> str:
    old_default = "floor" if axis.scale >= 1 else "ceil"
    rounding = site.text("nearest_mode", "round_prefer_floor" if site.opset >= 11 else old_default)
    if rounding not in _ROUNDINGS:
        raise site.refusal(f"nearest_mode {rounding}")
    picked = _ROUNDINGS[rounding](sources).clip(0, axis.before - 1).astype(np.int64)
    repeats = axis.after // axis.before
    if not np.array_equal(picked, np.arange(axis.before).repeat(repeats)):
        return site.emit("Gather", x, picked, axis=axis.number)
    # As a view, which costs no table and no kernel.
    shape = site.shape(x)
    outer, inner = shape[: axis.number], shape[axis.number + 1 :]
    single = site.emit("Reshape", x, [*outer, axis.before, 1, *inner])
    repeated = site.emit("Tile", single, [*[1] * (len(outer) + 1), repeats, *[1] * len(inner)])
    return site.emit("Reshape", repeated, [*outer, axis.after, *inner])


def _filter(site: Site, distances: Array) -> Array:
    if site.text("mode", "nearest") != "cubic":
        return (1 - distances).clip(0)
    a, d = site.attributes.get("cubic_coeff_a", -0.75), distances
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _interpolated(site: Site, x: str, axis: _Axis, sources: Array) -> str:
    stretch = min(axis.scale, 1) if site.attributes.get("antialias") else 1
    reach = math.ceil((2 if site.text("mode", "nearest") == "cubic" else 1) / stretch)
    taps = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    weights = _filter(site, np.abs(taps - sources) * stretch)
    if site.attributes.get("exclude_outside"):
        weights *= (taps >= 0) & (taps < axis.before)
    weights /= np.where(weights.sum(axis=0) == 0, 1, weights.sum(axis=0))
    total, rank = "", len(site.shape(x))
    for tap, weight in zip(taps.clip(0, axis.before - 1), weights.astype("f"), strict=True):
        if weight.any():
            pixels = site.emit("Gather", x, tap, axis=axis.number)
            term = site.emit("Mul", pixels, along(axis.number, rank, weight))
            total = site.emit("Add", total, term) if total else term
    return total


def resize(site: Site) -> None:
    x, mode = site.input(0), site.text("mode", "nearest")
    dtype, rank = site.dtype(x), len(site.shape(x))
    if mode not in ("nearest", "linear", "cubic") or (mode != "nearest" and dtype.kind in "iub"):
        raise site.refusal(f"mode {mode} on {dtype}")
    inside = np.array(True)
    for axis in _axes(site):
        if not axis.is_unchanged:
            sources = _sources(site, axis)
            x = (_nearest if mode == "nearest" else _interpolated)(site, x, axis, sources)
            if _transformation(site) == _CROP:
                is_inside = (sources >= 0) & (sources <= axis.before - 1)
                inside = inside & along(axis.number, rank, is_inside)
    if not inside.all():
        outside = np.array(site.attributes.get("extrapolation_value", 0)).astype(dtype)
        x = site.emit("Where", inside, x, outside)
    site.finish(x)
