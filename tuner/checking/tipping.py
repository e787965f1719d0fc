"""Results that a rounding error can tip.

A floor, a comparison or a cast turns the smallest error in its argument into a whole step. Where
the argument lies that near the edge, either outcome is right. So the expression is evaluated over
intervals: each such argument is widened by the tolerance, and what follows takes the extremes.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from gfxtune_runtime.comparison import scale_of
from strategies.tasks.dtypes import Array
from strategies.tasks.expression import Accumulator, Op, Reduce
from strategies.tasks.node import Node
from strategies.tasks.reference import Grid
from tuner.checking.uses import COMPARISONS, DIVISIONS_WITH_STEPS, ROUNDINGS

_STEPS = {*ROUNDINGS, *COMPARISONS, *DIVISIONS_WITH_STEPS, "cast"}
_CHOICES = {"select", "max", "min", "abs"}


def _is_inexact(node: Node) -> bool:
    """Whether a kernel's value may differ from the reference's by rounding alone."""
    if node.kind != "float32":
        return False
    match node:
        case Accumulator() | Reduce("add" | "mul"):
            return True
        case Op(name) if name not in _CHOICES:
            return name not in (*ROUNDINGS, "cast")
        case Op() | Reduce():
            return any(map(_is_inexact, node.children))
    return False


def _is_step(node: Node) -> bool:
    return isinstance(node, Op) and node.name in _STEPS and any(map(_is_inexact, node.args))


def has_steps(tree: Node) -> bool:
    """Whether it would turn an error in one of its floats into a whole step."""
    steps = (op for op in tree.find(Op) if op.name in _STEPS and op.args[0].kind == "float32")
    return any(op.name != "cast" or op.kind != "float32" for op in steps)


def can_tip(tree: Node) -> bool:
    return any(map(_is_step, tree.walk()))


def _extreme(pick: Callable[[Array, Array], Array], values: Sequence[Array]) -> Array:
    """The first is the reference's own value, which alone decides whether there is a NaN."""
    return np.where(values[0] != values[0], values[0], reduce(pick, values))


class Intervals:
    def __init__(self, grid: Grid, tolerance: float) -> None:
        self._grid, self._tolerance = grid, tolerance
        self._known: dict[Node, tuple[Any, ...]] = {}

    def _ends(self, node: Node, parent: Node) -> tuple[Any, ...]:
        """The values of a child that its parent must be tried with: one, if there is no doubt."""
        ends = self[node] if can_tip(node) else (self._grid[node],)
        if not (_is_step(parent) and _is_inexact(node)):
            return ends
        centre = self._grid[node]
        size = np.where(np.isfinite(centre), np.abs(centre), 0)
        slack = self._tolerance * (size + scale_of(centre))
        return ends[0] - slack, ends[-1] + slack

    def __getitem__(self, node: Node) -> tuple[Any, ...]:
        """The lowest and the highest value at each point."""
        if node not in self._known:
            children = list(dict.fromkeys(node.children))
            values = [self._grid[node]]
            for corner in product(*(self._ends(child, node) for child in children)):
                values.append(self._grid.given(dict(zip(children, corner, strict=True)))[node])
            self._known[node] = _extreme(np.fmin, values), _extreme(np.fmax, values)
        return self._known[node]
