"""Puts attention in the form that its kernels want: queries that share keys are rows together."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from strategies.tasks.expression import Within, find_in
from strategies.tasks.index import Axis, Index, ravel, substitute, unravel
from strategies.tasks.task import Attention, Contraction


def _at(body: Contraction, point: Mapping[Axis, Index]) -> Contraction:
    return replace(
        body,
        left=substitute(body.left, point),
        right=substitute(body.right, point),
        stores=tuple(store.at(point) for store in body.stores),
    )


def _on_common_axes(body: Attention) -> Attention:
    """The two products number their batch and their rows alike, but may have other axes for it."""
    batch = tuple(Axis(f"head{n}", axis.extent) for n, axis in enumerate(body.scores.batch))
    rows = tuple(Axis(f"query{n}", axis.extent) for n, axis in enumerate(body.scores.rows))

    def moved(part: Contraction) -> Contraction:
        point = unravel(ravel(batch), part.batch) | unravel(ravel(rows), part.rows)
        return replace(_at(part, point), batch=batch, rows=rows)

    return replace(body, scores=moved(body.scores), mix=moved(body.mix))


def _with_sharing_heads_as_rows(body: Attention, heads: Axis) -> Attention:
    """The largest groups of neighbours along `heads` that read the same keys and values."""
    for size in range(heads.extent, 1, -1):
        if heads.extent % size:
            continue
        group, member = Axis(heads.name, heads.extent // size), Axis(f"{heads.name}.member", size)
        point = {heads: ravel((group, member))}
        shared = (substitute(part.right, point) for part in (body.scores, body.mix))
        if member not in find_in(shared, Axis):
            batch = tuple(group if axis == heads else axis for axis in body.scores.batch)
            scores, mix = (
                replace(_at(part, point), batch=batch, rows=(*part.rows, member))
                for part in (body.scores, body.mix)
            )
            return replace(body, scores=scores, mix=mix)
    return body


@lru_cache(256)
def regrouped(body: Attention) -> Attention:
    """The same attention, with both products on the same batch and rows. Query heads of one key
    head are rows, so that they share its loads. An axis that decides which keys a query sees
    comes first among the rows, so that neighbouring rows see nearly the same."""
    body = _on_common_axes(body)
    for heads in body.scores.batch:
        body = _with_sharing_heads_as_rows(body, heads)
    positions = find_in(find_in(body.scores.values, Within), Axis)
    rows = tuple(sorted(body.scores.rows, key=lambda axis: axis not in positions))
    return replace(body, scores=replace(body.scores, rows=rows), mix=replace(body.mix, rows=rows))
