"""Puts the places of each row in the order of their keys, with no two threads writing one element.

The larger key goes first, and of equal keys the earlier place. No key may be a NaN.
"""

from collections.abc import Iterator

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.frontend.lookups import take
from tuner.frontend.site import Site

MAX_PAIRS = 2**24
"""Up to so many, comparing everything with everything in one kernel beats a kernel a round."""
_SHORT_ROW = 64
"""However many such rows there are, they have no more pairs than their rounds have comparisons."""


def _goes_before(site: Site, key: str, place: str, other_key: str, other_place: str) -> str:
    is_earlier = site.emit("Less", place, other_place)
    wins_the_tie = site.emit("And", site.emit("Equal", key, other_key), is_earlier)
    return site.emit("Or", site.emit("Greater", key, other_key), wins_the_tie)


def _by_counting(site: Site, keys: str, places: str, count: int) -> str:
    """A place's rank is the number of places that go before it."""
    rows, length = site.shape(keys)
    across = [site.reshape(x, [site.shape(x)[0], 1, length]) for x in (keys, places)]
    down = [site.reshape(x, [site.shape(x)[0], length, 1]) for x in (keys, places)]
    is_ahead = site.cast(_goes_before(site, *across, *down), np.int64)
    ranks = site.reshape(site.reduce("ReduceSum", is_ahead, [2], keepdims=0), [rows, 1, length])
    has_rank = site.emit("Equal", ranks, np.arange(count).reshape(count, 1))
    found = site.emit("Where", has_rank, across[1], np.int64(0))
    return site.reduce("ReduceMax", found, [2], keepdims=0)


def _partners(length: int) -> Iterator[Array]:
    """For each round of a bitonic network, which position each is compared with. The winner always
    goes to the lower of the two, so a position whose partner is past the end just stays."""
    own = np.arange(length, dtype=np.int32)
    for bits in range(1, (length - 1).bit_length() + 1):
        for flipped in (2**bits - 1, *(2**bit for bit in reversed(range(bits - 1)))):
            yield np.where(own ^ flipped < length, own ^ flipped, own)


def _by_a_network(site: Site, keys: str, places: str) -> str:
    """The rounds differ only in their constants, so they are tuned as one task."""
    rows, length = site.shape(keys)[0], site.shape(places)[1]
    places = site.emit("Expand", places, [rows, length])
    for partners in _partners(length):
        others = site.emit("Gather", places, partners, axis=1)
        own_keys, other_keys = take(site, keys, places), take(site, keys, others)
        is_ahead = _goes_before(site, own_keys, places, other_keys, others)
        moves = site.emit("Xor", is_ahead, np.arange(length) < partners)
        places = site.stored(site.emit("Where", moves, others, places))
    return places


def first_in_order(site: Site, keys: str, count: int, among: str = "") -> str:
    """The first `count` places of each row of the matrix `keys`, or of those that `among` lists."""
    rows, length = site.shape(among or keys)
    places = among or site.literal(np.arange(length).reshape(1, length))
    if length > _SHORT_ROW and rows * length**2 > MAX_PAIRS:
        return site.slice(_by_a_network(site, keys, places), 1, 0, count)
    return _by_counting(site, take(site, keys, among) if among else keys, places, count)
