"""CumSum. A short row sums all its prefixes apart; a long one is cut into blocks first."""

import numpy as np

from hwparams.occupancy import ceil_div
from tuner.frontend.site import Site, around

_BLOCK = 16
_FEW_TERMS = 2**18
"""So few are summed by one kernel sooner than blocks are by three."""


def _prefixes_apart(site: Site, x: str, is_exclusive: bool) -> str:
    before, length, after = site.shape(x)
    counts = np.tri(length, k=-1 if is_exclusive else 0, dtype=bool).reshape(length, length, 1)
    # A product with zero would let a later NaN or infinity through.
    zero = np.zeros((), site.dtype(x))
    terms = site.emit("Where", counts, site.reshape(x, [before, 1, length, after]), zero)
    return site.reduce("ReduceSum", terms, [2], keepdims=0)


def _running_sums(site: Site, x: str, is_exclusive: bool) -> str:
    """Along the middle one of three axes."""
    before, length, after = site.shape(x)
    if length <= _BLOCK or before * length**2 * after <= _FEW_TERMS:
        return _prefixes_apart(site, x, is_exclusive)
    count = ceil_div(length, _BLOCK)
    blocks = site.reshape(site.padded(x, 1, count * _BLOCK, 0), [before * count, _BLOCK, after])
    totals = site.reshape(site.reduce("ReduceSum", blocks, [1]), [before, count, after])
    carried = site.reshape(_running_sums(site, totals, True), [before * count, 1, after])
    sums = site.emit("Add", _prefixes_apart(site, blocks, is_exclusive), carried)
    return site.slice(site.reshape(sums, [before, count * _BLOCK, after]), 1, 0, length)


def cumulative_sum(site: Site) -> None:
    shape = site.shape(site.input(0))
    axis = site.axis(site.whole_number(1, "an axis"), len(shape))
    is_reversed = site.attributes.get("reverse")
    x = site.reshape(site.input(0), around(shape, axis))
    x = site.flipped(x, 1) if is_reversed else x
    sums = _running_sums(site, x, bool(site.attributes.get("exclusive")))
    site.finish(site.reshape(site.flipped(sums, 1) if is_reversed else sums, shape))
