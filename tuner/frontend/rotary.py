"""Rotary position embeddings: ONNX's operator, and ONNX Runtime's."""

import numpy as np

from tuner.frontend.heads import merged_heads, split_heads
from tuner.frontend.site import Site


def rotated(site: Site, x: str, cosines: str, sines: str, is_interleaved: bool) -> str:
    """`x` is [batch, heads, length, size], and the others are [batch or 1, length, pairs]. What a
    head has beyond those pairs stays as it is."""
    *leading, size = site.shape(x)
    batch, length, pairs = site.shape(cosines)
    if 2 * pairs > size:
        raise site.fault(f"it turns {pairs} pairs of a head of {size}")
    axis = 4 if is_interleaved else 3

    def with_pair_axis(extent: int) -> list[int]:
        return [pairs, extent] if is_interleaved else [extent, pairs]

    turned = site.reshape(site.slice(x, 3, 0, 2 * pairs), leading + with_pair_axis(2))
    cosines, sines = (
        site.reshape(t, [batch, 1, length, *with_pair_axis(1)]) for t in (cosines, sines)
    )
    signs = np.array([-1, 1], np.float32).reshape([2] if is_interleaved else [2, 1])
    crossed = site.emit("Mul", site.flipped(turned, axis), site.emit("Mul", sines, signs))
    result = site.emit("Add", site.emit("Mul", turned, cosines), crossed)
    rest = [site.slice(x, 3, 2 * pairs, size)] if 2 * pairs < size else []
    return site.concat([site.reshape(result, [*leading, 2 * pairs]), *rest], 3)


def _finish_rotated(site: Site, heads: int, cosines: str, sines: str) -> None:
    x = split_heads(site, site.input(0), heads)
    turned = site.attributes.get("rotary_embedding_dim") or site.shape(x)[3]
    if 2 * (pairs := site.shape(cosines)[-1]) != turned:
        raise site.refusal(f"tables of {pairs} angles to turn {turned} values of a head")
    result = rotated(site, x, cosines, sines, bool(site.attributes.get("interleaved")))
    site.finish(result if site.rank(site.input(0)) == 4 else merged_heads(site, result))


def rotary_embedding(site: Site) -> None:
    tables = [site.input(1), site.input(2)]
    if positions := site.input(3):
        site.check_indices(3, 0, site.shape(tables[0])[0] - 1)
        tables = [site.emit("Gather", table, positions) for table in tables]
    _finish_rotated(site, site.attributes.get("num_heads", 0), *tables)


def runtime_rotary_embedding(site: Site) -> None:
    site.refuse_all_but(
        "interleaved", "num_heads", "rotary_embedding_dim", is_packed_batching=[0], scale=[1]
    )
    x, positions, *tables = site.node.input
    *_, length, hidden = site.shape(x)
    rows, pairs = site.shape(tables[0])
    is_offset = site.shape(positions) in ([], [1])
    site.check_indices(1, 0, rows - (length if is_offset else 1))
    if is_offset:
        positions = site.emit("Add", site.as_int64(positions), np.arange(length).reshape(1, length))
    heads = site.attributes.get("num_heads") or hidden // (2 * pairs)
    _finish_rotated(site, heads, *(site.emit("Gather", table, positions) for table in tables))
