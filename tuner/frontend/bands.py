"""Recognises a constant that is one value in a band of diagonals, and another everywhere else.

Causal masks and sliding windows are such constants. As a condition on position, one takes no
memory, and attention can tell which keys it removes.
"""

from collections.abc import Callable

import numpy as np

from strategies.tasks.dtypes import Array, kind_of
from strategies.tasks.expression import Const, apply, within
from strategies.tasks.index import Axis, Index, as_index, substitute
from strategies.tasks.node import Node

MIN_SIDE = 65
"""A smaller mask is a single block of keys, and costs next to nothing."""
_ELEMENTS_AT_ONCE = 1 << 22
Tabulate = Callable[[Node, tuple[Axis, ...]], Array]


def _depends_on_difference(node: Node, row: Axis, column: Axis) -> bool:
    """Whether it is plainly the same all along each diagonal."""
    if isinstance(node, Index):
        inner = (atom for atom in node.children if not isinstance(atom, Axis))
        is_balanced = node.step(row) == -node.step(column)
        return is_balanced and all(_depends_on_difference(atom, row, column) for atom in inner)
    return all(_depends_on_difference(child, row, column) for child in node.children)


def _has_diagonals(
    value: Node, row: Axis, column: Axis, diagonals: Array, tabulate: Tabulate
) -> bool:
    expected = np.lib.stride_tricks.sliding_window_view(diagonals, column.extent)[::-1]
    step = max(_ELEMENTS_AT_ONCE // column.extent, 1)
    for first in range(0, row.extent, step):
        some = Axis(row.name, min(step, row.extent - first))
        found = tabulate(substitute(value, {row: some.index + first}), (some, column))
        if found.tobytes() != expected[first : first + some.extent].tobytes():
            return False
    return True


def as_band(value: Node, axes: tuple[Axis, ...], tabulate: Tabulate) -> Node | None:
    """The constant expression as a condition on position, if it is a band."""
    sides = [axis for axis in axes if axis in value.find(Axis)]
    if len(sides) != 2 or min(axis.extent for axis in sides) < MIN_SIDE:
        return None
    row, column = sides
    first_column = tabulate(substitute(value, {column: as_index(0)}), (row,))
    first_row = tabulate(substitute(value, {row: as_index(0)}), (column,))
    diagonals = np.concatenate([first_column[:0:-1], first_row])
    changes = (np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1).tolist()
    if len(changes) == 2 and diagonals[0] == diagonals[-1]:
        first, end = changes
    elif len(changes) == 1:
        # Under a causal mask the last query sees the first key, so that side is the band.
        first, end = 0, changes[0]
    else:
        return None
    is_regular = _depends_on_difference(value, row, column)
    if not is_regular and not _has_diagonals(value, row, column, diagonals, tabulate):
        return None
    kind = kind_of(diagonals.dtype.name)
    inside, outside = (Const(x.item(), kind) for x in diagonals[[first, first - 1]].astype(kind))
    diagonal = column.index - row.index + (row.extent - 1)
    return apply("select", within(diagonal - first, end - first), inside, outside)
