"""TopK. It moves its axis last, and then looks for the largest keys."""

import math

import numpy as np

from hwparams.occupancy import ceil_div
from tuner.frontend.lookups import take
from tuner.frontend.site import Site
from tuner.frontend.sorting import first_in_order

_FEW_PAIRS = 2**20
"""So few are compared sooner than their row could be narrowed down."""
_MAX_CANDIDATES = 512
"""That one narrowing leaves, unless more than half as many are wanted."""


def _keys(site: Site, rows: str, largest_wins: bool) -> str:
    """They are compared for equality, so floats are computed only once."""
    if site.dtype(rows).kind != "f":
        wide = site.as_int64(rows)
        # Unlike a negation, this cannot overflow.
        return wide if largest_wins else site.emit("Sub", np.int64(-1), wide)
    keys = site.emit("Where", site.emit("IsNaN", rows), np.float32(np.inf), rows)
    return site.stored(keys if largest_wins else site.emit("Neg", keys))


def _places_of_largest(site: Site, keys: str, count: int) -> str:
    """A long row is cut into groups. The largest keys all lie in the groups with the largest
    maxima, so only those groups are put in order."""
    rows, length = site.shape(keys)
    if count == 1:
        return site.emit("ArgMax", keys, axis=1)
    if rows * length**2 <= _FEW_PAIRS or length < 4 * count:
        return first_in_order(site, keys, count)
    group = max(2, min(math.isqrt(length // count), _MAX_CANDIDATES // count))
    groups = ceil_div(length, group)
    lowest = -np.inf if site.dtype(keys).kind == "f" else np.iinfo(np.int64).min
    keys = site.padded(keys, 1, groups * group, lowest)
    maxima = site.reduce("ReduceMax", site.reshape(keys, [rows, groups, group]), [2], keepdims=0)
    chosen = site.reshape(_places_of_largest(site, maxima, count), [rows, count, 1])
    members = site.emit("Add", site.emit("Mul", chosen, np.int64(group)), np.arange(group))
    return first_in_order(site, keys, count, among=site.reshape(members, [rows, count * group]))


def top_k(site: Site) -> None:
    """Always sorted. A NaN counts as +inf."""
    shape = site.shape(site.input(0))
    axis = site.axis(site.attributes.get("axis", -1), len(shape))
    count = site.attributes["k"] if "k" in site.attributes else site.whole_number(1, "a k")
    if not 0 <= count <= shape[axis]:
        raise site.fault(f"it takes {count} of {shape[axis]} elements")
    shape[axis] = count
    if not count:
        site.finish_all(
            *(site.literal(np.empty(shape, t)) for t in (site.dtype(site.input(0)), np.int64))
        )
        return
    largest_wins = bool(site.attributes.get("largest", 1))
    rows = site.as_rows(site.input(0), axis)
    keys = _keys(site, rows, largest_wins)
    places = _places_of_largest(site, keys, count)
    site.finish_all(
        site.from_rows(take(site, rows, places), axis, shape), site.from_rows(places, axis, shape)
    )
