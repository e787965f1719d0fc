"""GridSample: each point is a weighted sum of the pixels round it, which are called its taps."""

import math
from dataclasses import dataclass

import numpy as np

from tuner.frontend.lookups import take
from tuner.frontend.site import Site

_TAPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}
"""Along one axis, from the pixel at or before the point."""
_PADDINGS = "zeros", "border", "reflection"
_CUBIC_SLOPE = -0.75
_FAR_OUTSIDE = 2**30


@dataclass(frozen=True)
class _Taps:
    """Each is [batch, points, taps]."""

    places: str
    weights: str
    are_inside: str


def _in_pixels(site: Site, coordinate: str, extent: int) -> str:
    shifted = site.emit("Add", coordinate, np.float32(1))
    if site.attributes.get("align_corners"):
        return site.emit("Mul", shifted, np.float32((extent - 1) / 2))
    return site.emit("Sub", site.emit("Mul", shifted, np.float32(extent / 2)), np.float32(0.5))


def _weights(site: Site, fraction: str, mode: str) -> str:
    """Each tap's is a polynomial of the fraction. The rows go from the highest power down."""
    a = _CUBIC_SLOPE
    by_power = {
        "nearest": [[1]],
        "linear": [[-1, 1], [1, 0]],
        "cubic": [
            [a, a + 2, -a - 2, -a],
            [-2 * a, -a - 3, 2 * a + 3, a],
            [a, 0, -a, 0],
            [0, 1, 0, 0],
        ],
    }
    highest, *lower = np.array(by_power[mode], np.float32)
    weights = site.emit("Expand", highest, [*site.shape(fraction)[:2], len(highest)])
    for factors in lower:
        weights = site.emit("Add", site.emit("Mul", weights, fraction), factors)
    return weights


def _reflected(site: Site, places: str, extent: int) -> str:
    """The mirror stands in the middle of the outermost pixel, or else at its edge."""
    if site.attributes.get("align_corners"):
        turn = 2 * extent - 2
        period = max(turn, 1)
    else:
        turn = 2 * extent - 1
        period = 2 * extent
    places = site.emit("Mod", places, np.int64(period))
    mirrored = site.emit("Sub", np.int64(turn), places)
    return site.emit("Where", site.emit("Less", places, np.int64(extent)), places, mirrored)


def _taps_along(site: Site, coordinate: str, extent: int, mode: str, padding: str) -> _Taps:
    position = site.clamped(_in_pixels(site, coordinate, extent), -_FAR_OUTSIDE, _FAR_OUTSIDE)
    # The pixel and the fraction must come from the very same number.
    position = site.stored(position)
    pixel = site.emit("Round" if mode == "nearest" else "Floor", position)
    places = site.emit("Add", site.cast(pixel, np.int64), np.array(_TAPS[mode]))
    if padding == "reflection":
        places = site.stored(_reflected(site, places, extent))
    held = site.clamped(places, 0, extent - 1)
    weights = _weights(site, site.emit("Sub", position, pixel), mode)
    return _Taps(held, weights, site.emit("Equal", held, places))


def _crossed(site: Site, outer: _Taps, inner: _Taps, inner_extent: int) -> _Taps:
    """Every tap of some axes with every tap of the next."""
    batch, points, count = site.shape(outer.places)

    def crossed(operator: str, first: str, second: str) -> str:
        first = site.reshape(first, [batch, points, count, 1])
        second = site.reshape(second, [batch, points, 1, site.shape(second)[2]])
        both = site.emit(operator, first, second)
        return site.reshape(both, [batch, points, math.prod(site.shape(both)[2:])])

    return _Taps(
        crossed("Add", site.emit("Mul", outer.places, np.int64(inner_extent)), inner.places),
        crossed("Mul", outer.weights, inner.weights),
        crossed("And", outer.are_inside, inner.are_inside),
    )


def grid_sample(site: Site) -> None:
    image, grid = site.node.input
    # Opset 16 calls them bilinear and bicubic.
    mode = site.text("mode", "linear").removeprefix("bi")
    padding = site.text("padding_mode", "zeros")
    if mode not in _TAPS or padding not in _PADDINGS or not site.is_one_of(image, "float32"):
        raise site.refusal(f"the mode {mode} and {padding} padding on {site.dtype(image)}")
    batch, channels, *extents = site.shape(image)
    sides = site.shape(grid)[1:-1]
    if site.shape(grid) != [batch, *sides, len(extents)] or 0 in extents:
        raise site.fault(f"its grid does not fit an image of shape {site.shape(image)}")
    points = math.prod(sides)
    # The grid gives the coordinate of the last axis first.
    coordinates = site.split(
        site.reshape(grid, [batch, points, len(extents)]), 2, [1] * len(extents)
    )
    taps = _taps_along(site, coordinates.pop(), extents[0], mode, padding)
    for extent in extents[1:]:
        taps = _crossed(
            site, taps, _taps_along(site, coordinates.pop(), extent, mode, padding), extent
        )
    shape = site.shape(taps.places)
    pixels = site.transpose(site.reshape(image, [batch, channels, math.prod(extents)]), 0, 2, 1)
    # The compiler takes very long over so many conditions within an address.
    places = site.stored(taps.places)
    values = take(site, pixels, site.reshape(places, [batch, points * shape[2]]))
    values = site.reshape(values, [*shape, channels])
    if padding == "zeros":
        values = site.emit(
            "Where", site.reshape(taps.are_inside, [*shape, 1]), values, np.float32(0)
        )
    terms = site.emit("Mul", values, site.reshape(taps.weights, [*shape, 1]))
    sums = site.transpose(site.reduce("ReduceSum", terms, [2], keepdims=0), 0, 2, 1)
    site.finish(site.reshape(sums, [batch, channels, *sides]))
