"""What a loop nest's kernel does, whatever its schedule, for the footprint to count.

It makes one *pass* along its row for each reduction, and a last one over the columns.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array
from strategies.tasks.expression import Load, Lookup, Op, free_axes
from strategies.tasks.index import Axis, Index, substitute, unravel, volume
from strategies.tasks.node import Node
from strategies.tasks.reference import Grid
from strategies.tasks.sums import outside_reductions
from strategies.tasks.task import LoopNest

SECTOR_BYTES = 64
"""Caches move no less than this for an access."""
MAX_NEIGHBOURS = 64


@dataclass(frozen=True)
class Access:
    place: Load
    is_load: bool
    moves: bool
    """Whether it changes along the pass. Otherwise the compiler makes it once."""
    repeats: bool
    """Whether an earlier pass loaded the same. If that was unrolled, registers still hold it."""


@dataclass(frozen=True)
class Pass:
    axes: tuple[Axis, ...]
    accesses: tuple[Access, ...]
    operations: int
    """At each point."""
    row_operations: int
    """Those that are the same all along the pass."""


def _in_sequence(tree: Load, axes: Sequence[Axis]) -> Load:
    """In a form that does not depend on the names and the shape of the axes."""
    return substitute(tree, unravel(Axis("point", volume(axes)).index, axes))


@lru_cache(1024)
def passes_of(nest: LoopNest) -> tuple[Pass, ...]:
    loaded = set[Load]()

    def one(axes: tuple[Axis, ...], values: Iterable[Node], stored: Iterable[Load]) -> Pass:
        def moves(node: Node) -> bool:
            return not set(axes).isdisjoint(free_axes(node))

        nodes = dict.fromkeys(node for value in values for node in outside_reductions(value))
        loads = {node: _in_sequence(node, axes) for node in nodes if isinstance(node, Load)}
        accesses = [Access(load, True, moves(load), loads[load] in loaded) for load in loads]
        accesses += [Access(place, False, moves(place), False) for place in stored]
        loaded.update(loads.values())
        moving = [moves(node) for node in nodes if isinstance(node, Op)]
        return Pass(axes, tuple(accesses), sum(moving), len(moving) - sum(moving))

    passes = [one(reduction.axes, [reduction.body], []) for reduction in nest.reductions]
    return *passes, one(nest.columns, nest.values, [store.place for store in nest.stores])


def _without_lookups(tree: Node) -> Node:
    return Index() if isinstance(tree, Lookup) else tree.map_children(_without_lookups)


@lru_cache(4096)
def bytes_an_element(access: Load, axes: tuple[Axis, ...]) -> Array:
    """What the caches move for each element when n + 1 consecutive points of `axes` are accessed
    together, by n. A lone element drags a whole sector in."""
    point = Axis("point", min(volume(axes), MAX_NEIGHBOURS))
    index = access.index.map_children(_without_lookups)
    origin = dict.fromkeys(index.find(Axis), Index())
    index = substitute(index, origin | unravel(point.index, axes))
    places = np.broadcast_to(Grid([point], {}, np.float32)[index - index.low], point.extent)
    sectors = places * DTYPES[access.dtype].bits // (8 * SECTOR_BYTES)
    _, firsts = np.unique(sectors, return_index=True)
    counts = np.arange(1, point.extent + 1)
    return np.searchsorted(np.sort(firsts), counts) * SECTOR_BYTES / counts
