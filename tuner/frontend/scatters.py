"""Scatters, turned round: each element of the result looks for the updates that name it.

So every element has one writer, and results repeat. Of several plain updates of one element the
last counts, as in ONNX Runtime.

Every scatter is brought to one form. `data` is [rows, slots, width] and `updates` is
[rows, count, width]. `places` is [rows, count], and holds each update's slot in its row.
"""

import math

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.frontend.lookups import flat_places, from_the_start, take
from tuner.frontend.site import Site, along, around
from tuner.frontend.sorting import MAX_PAIRS, first_in_order

_NONE = np.int64(-1)
"""For a slot that no update names."""
_FEW_UPDATES = 32
"""Each slot looks through so few sooner than they are sorted."""
_COMBINED_BY = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_REDUCED_BY = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


def _per_slice(site: Site, matrix: str) -> str:
    """To broadcast over the width."""
    return site.reshape(matrix, [*site.shape(matrix), 1])


def _last_known(places: Array, slots: int) -> Array:
    rows, count = places.shape
    last = np.full((rows, slots), _NONE)
    np.maximum.at(last, (np.arange(rows).reshape(rows, 1), places), np.arange(count))
    return last


def _names_slot(site: Site, places: str, slots: int) -> str:
    """[rows, slots, count]"""
    rows, count = site.shape(places)
    return site.emit("Equal", site.reshape(places, [rows, 1, count]), along(1, 3, np.arange(slots)))


def _last_of_all(site: Site, places: str, slots: int) -> str:
    numbers = np.arange(site.shape(places)[1])
    naming = site.emit("Where", _names_slot(site, places, slots), numbers, _NONE)
    return site.reduce("ReduceMax", naming, [2], keepdims=0)


def _last_of_sorted(site: Site, places: str, slots: int) -> str:
    """By a binary search for the last place that is not past the slot."""
    rows, count = site.shape(places)
    own = np.arange(slots)
    last = site.emit("Expand", np.int64(0), [rows, slots])
    for bit in reversed(range((count - 1).bit_length())):
        further = site.emit("Add", last, np.int64(2**bit))
        is_inside = site.emit("Less", further, np.int64(count))
        further = site.emit("Where", is_inside, further, np.int64(count - 1))
        is_past = site.emit("Greater", take(site, places, further), own)
        last = site.stored(site.emit("Where", is_past, last, further))
    return site.emit("Where", site.emit("Equal", take(site, places, last), own), last, _NONE)


def _combined_in_runs(site: Site, updates: str, places: str, reduction: str) -> str:
    """The places are sorted. Each update takes in all before it that have the same place."""
    count = site.shape(places)[1]
    for bit in range((count - 1).bit_length()):
        earlier = np.arange(count) - 2**bit
        earlier_places, earlier_updates = (
            site.emit("Gather", x, earlier.clip(0), axis=1) for x in (places, updates)
        )
        is_in_run = site.emit("And", site.emit("Equal", earlier_places, places), earlier >= 0)
        combined = site.emit(_COMBINED_BY[reduction], earlier_updates, updates)
        updates = site.stored(site.emit("Where", _per_slice(site, is_in_run), combined, updates))
    return updates


def _neutral(reduction: str, dtype: np.dtype) -> Array:
    if dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array({"add": 0, "mul": 1, "max": low, "min": high}[reduction], dtype)


def _reduced_over_all(site: Site, data: str, places: str, updates: str, reduction: str) -> str:
    rows, count, width = site.shape(updates)
    is_named = _per_slice(site, _names_slot(site, places, site.shape(data)[1]))
    spread = site.reshape(updates, [rows, 1, count, width])
    terms = site.emit("Where", is_named, spread, _neutral(reduction, site.dtype(data)))
    total = site.reduce(_REDUCED_BY[reduction], terms, [2], keepdims=0)
    return site.emit(_COMBINED_BY[reduction], data, total)


def _updated(site: Site, data: str, last: str, updates: str, reduction: str) -> str:
    """`last` holds the number of each slot's update."""
    is_named = site.emit("Greater", last, _NONE)
    new = take(site, updates, site.emit("Where", is_named, last, np.int64(0)))
    if reduction != "none":
        new = site.emit(_COMBINED_BY[reduction], data, new)
    return site.emit("Where", _per_slice(site, is_named), new, data)


def _scattered(site: Site, data: str, places: str, updates: str) -> str:
    reduction = site.text("reduction", "none")
    is_plain = reduction == "none"
    if not is_plain and (reduction not in _COMBINED_BY or site.is_one_of(data, "bool")):
        raise site.refusal(f"the reduction {reduction} of {site.dtype(data)}")
    (rows, slots, width), count = site.shape(data), site.shape(places)[1]
    if (known := site.graph.value(places)) is not None:
        table = _last_known(known, slots)
        if is_plain or np.count_nonzero(table != _NONE) == known.size:
            return _updated(site, data, site.literal(table), updates, reduction)
    pairs = rows * slots * count * (1 if is_plain else width)
    if count <= _FEW_UPDATES or pairs <= MAX_PAIRS:
        if is_plain:
            return _updated(site, data, _last_of_all(site, places, slots), updates, reduction)
        return _reduced_over_all(site, data, places, updates, reduction)
    order = first_in_order(site, site.emit("Neg", places), count)
    places, updates = take(site, places, order), take(site, updates, order)
    if not is_plain:
        updates = _combined_in_runs(site, updates, places, reduction)
    return _updated(site, data, _last_of_sorted(site, places, slots), updates, reduction)


def scatter_slices(site: Site) -> None:
    data, indices, updates = site.node.input
    shape, (*outer, depth) = site.shape(data), site.shape(indices)
    if not 0 < depth <= len(shape) or site.shape(updates) != outer + shape[depth:]:
        raise site.fault(f"its indices and updates do not fit data of shape {shape}")
    if site.is_empty(updates):
        site.finish(data)
        return
    extents, count, width = shape[:depth], math.prod(outer), math.prod(shape[depth:])
    site.check_indices(1, -np.array(extents), np.array(extents) - 1)
    places = flat_places(site, site.reshape(indices, [1, count, depth]), extents, np.int64(0))
    data = site.reshape(data, [1, math.prod(extents), width])
    result = _scattered(site, data, places, site.reshape(updates, [1, count, width]))
    site.finish(site.reshape(result, shape))


def _scattered_along(site: Site, data: str, indices: str, updates: str, axis: int) -> str:
    """Data that are longer than the updates on another axis keep their rest."""
    shape = site.shape(data)
    for other, extent in enumerate(site.shape(updates)):
        if other != axis and extent < shape[other]:
            reached, rest = site.split(data, other, [extent, shape[other] - extent])
            return site.concat(
                [_scattered_along(site, reached, indices, updates, axis), rest], other
            )
    places = site.as_rows(from_the_start(site, indices, shape[axis]), axis)
    data, updates = (_per_slice(site, site.as_rows(x, axis)) for x in (data, updates))
    return site.from_rows(_scattered(site, data, places, updates), axis, shape)


def scatter_elements(site: Site) -> None:
    data, indices, updates = site.node.input
    shape, given = site.shape(data), site.shape(indices)
    axis = site.axis(site.attributes.get("axis", 0), len(shape))
    fits = len(given) == len(shape) and all(
        n == axis or given[n] <= shape[n] for n in range(len(shape))
    )
    if not fits or site.shape(updates) != given:
        raise site.fault(f"its indices and updates do not fit data of shape {shape}")
    site.check_indices(1, -shape[axis], shape[axis] - 1)
    site.finish(data if 0 in given else _scattered_along(site, data, indices, updates, axis))


def written_from(
    site: Site, cache: str, update: str, axis: int, starts: str, wraps: bool = False
) -> str:
    """The cache with the update in it along `axis`, from the start of each batch entry on."""
    shape = site.shape(cache)
    batch, (before, capacity, width) = shape[0], around(shape, axis)
    length = site.shape(update)[axis]
    offsets = site.emit("Sub", np.arange(capacity), site.reshape(starts, [batch, 1, 1]))
    if wraps:
        offsets = site.emit("Mod", offsets, np.int64(capacity))
    has_begun = site.emit("Greater", offsets, np.int64(-1))
    is_new = site.emit("And", has_begun, site.emit("Less", offsets, np.int64(length)))
    places = site.emit("Where", is_new, offsets, np.int64(0))
    places = site.emit("Add", places, np.arange(before).reshape(batch, -1, 1) * length)
    new = site.emit("Gather", site.reshape(update, [before * length, width]), places)
    old = site.reshape(cache, site.shape(new))
    return site.reshape(site.emit("Where", _per_slice(site, is_new), new, old), shape)


def tensor_scatter(site: Site) -> None:
    cache, update = site.input(0), site.input(1)
    shape, mode = site.shape(cache), site.text("mode", "linear")
    axis = site.axis(site.attributes.get("axis", -2), len(shape))
    capacity, length = shape[axis], site.shape(update)[axis]
    fits = site.shape(update) == [*shape[:axis], length, *shape[axis + 1 :]] and length <= capacity
    if axis == 0 or not fits:
        raise site.fault(f"its update does not fit axis {axis} of a cache of shape {shape}")
    if mode not in ("linear", "circular"):
        raise site.refusal(f"the mode {mode}")
    if site.input(2):
        site.check_indices(2, 0, capacity - length if mode == "linear" else np.iinfo(np.int32).max)
    starts = site.input(2) or site.literal(np.zeros(shape[0], np.int64))
    wraps = mode == "circular"
    site.finish(written_from(site, cache, update, axis, starts, wraps) if length else cache)
