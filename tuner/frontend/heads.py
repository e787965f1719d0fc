"""What the attention operators share. They are written out in the form that `attention` fuses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.frontend.site import Site


@dataclass(frozen=True)
class Attended:
    """The result, and the scores on their way to it."""

    scaled: str
    capped: str
    biased: str
    weights: str
    result: str


def split_heads(site: Site, x: str, heads: int) -> str:
    """From [batch, length, hidden] to [batch, heads, length, size], unless it is that already."""
    if len(site.shape(x)) == 4:
        return x
    batch, length, hidden = site.shape(x)
    if heads <= 0 or hidden % heads:
        raise site.fault(f"{hidden} values cannot be split among {heads} heads")
    return site.transpose(site.reshape(x, [batch, length, heads, hidden // heads]), 0, 2, 1, 3)


def merged_heads(site: Site, x: str) -> str:
    batch, heads, length, size = site.shape(x)
    return site.reshape(site.transpose(x, 0, 2, 1, 3), [batch, length, heads * size])


def after_past(site: Site, past: str, new: str) -> str:
    return site.emit("Concat", past, new, axis=2) if past else new


def _for_each_query_head(site: Site, x: str, heads: int) -> str:
    batch, own, length, size = site.shape(x)
    if own == heads:
        return x
    if heads % own:
        raise site.fault(f"{heads} heads of queries cannot share {own} of keys")
    apart = site.reshape(x, [batch, own, 1, length, size])
    repeated = site.emit("Expand", apart, [batch, own, heads // own, length, size])
    return site.reshape(repeated, [batch, heads, length, size])


def bias_of(site: Site, is_visible: Any, hidden: float = -np.inf) -> str:
    return site.emit("Where", is_visible, np.float32(0), np.float32(hidden))


def band_bias(site: Site, query: str, key: str, first: Any, before: int, after: int) -> str:
    """Lets each query see so many keys before and after its own position; -1 means all. `first` is
    the position of the first query: a number, or a tensor with one for each batch entry."""
    (batch, _, queries, _), keys = site.shape(query), site.shape(key)[2]
    own: Any = np.arange(queries).reshape(queries, 1)
    first = site.reshape(first, [batch, 1, 1, 1]) if isinstance(first, str) else np.int64(first)
    own = site.emit("Add", own, first)
    sides = []
    if before >= 0:
        sides.append(
            site.emit("Less", site.emit("Sub", own, np.int64(before + 1)), np.arange(keys))
        )
    if after >= 0:
        sides.append(site.emit("Less", np.arange(keys), site.emit("Add", own, np.int64(after + 1))))
    return bias_of(site, site.emit("And", *sides) if len(sides) > 1 else sides[0])


def are_first_keys(site: Site, key: str, counts: str) -> str:
    """Marks so many keys of each batch entry."""
    batch, _, keys, _ = site.shape(key)
    return site.emit("Less", np.arange(keys), site.reshape(site.as_int64(counts), [batch, 1, 1, 1]))


def attend(
    site: Site,
    query: str,
    key: str,
    value: str,
    biases: Sequence[str],
    may_see_nothing: bool = False,
) -> Attended:
    """All are [batch, heads, length, size]. A query that sees no key gives zeros."""
    _, heads, _, size = site.shape(query)
    key, value = (_for_each_query_head(site, x, heads) for x in (key, value))
    product = site.emit("MatMul", query, site.transpose(key, 0, 1, 3, 2))
    scale = site.attributes.get("scale") or 1 / math.sqrt(size)
    capped = scaled = site.emit("Mul", product, np.float32(scale))
    if (cap := np.float32(site.attributes.get("softcap", 0))) > 0:
        capped = site.emit("Mul", site.emit("Tanh", site.emit("Div", scaled, cap)), cap)
    biased = capped
    for bias in biases:
        biased = site.emit("Add", biased, bias)
    if site.shape(biased) != site.shape(product):
        raise site.fault(f"its mask does not fit scores of shape {site.shape(product)}")
    weights = site.emit("Softmax", biased, axis=3)
    if may_see_nothing:
        weights = site.emit("Where", site.emit("IsNaN", weights), np.float32(0), weights)
    return Attended(scaled, capped, biased, weights, site.emit("MatMul", weights, value))
