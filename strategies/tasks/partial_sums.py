"""Turns a loop nest with long reductions into several nests, in which a row has many parts.

A *round* reads the input once. Its first nest reduces each part of each row, and stores those
*partial results*. Its second merges them. Most nests need one round, since three kinds of reduction
can be made together with the one that they depend on:

- Squared deviations from the mean. A part takes them from its own mean, and the merge adds
  `count * (the part's mean - the row's)^2`. No large squares are subtracted, so no digits are lost.
- A softmax's denominator. A part subtracts its own maximum, and the merge scales its sum by
  `exp(the part's maximum - the row's)`.
- The place of the maximum or the minimum. A part finds that of its own, and the merge chooses
  among the parts whose own is the row's.

Any other reduction that depends on another waits for the next round. If the nest has columns, a
last nest computes them, again in parts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache
from itertools import takewhile

from hwparams.occupancy import ceil_div
from strategies.tasks.expression import (
    TRUE,
    Const,
    Load,
    Op,
    Reduce,
    apply,
    free_axes,
    within,
)
from strategies.tasks.index import Axis, Index, substitute, unravel, volume
from strategies.tasks.node import Node
from strategies.tasks.sums import (
    has_term,
    in_memory_order,
    is_extreme,
    is_sum_of_exponentials,
    leading_load,
)
from strategies.tasks.task import Buffer, LoopNest, Store

LONG_RUN = 64
"""So many elements side by side are enough for a team to read along its own row."""


@dataclass(frozen=True)
class NestWithRows(LoopNest):
    """Its rows are given, and need not be those that its reductions depend on."""

    given_rows: tuple[Axis, ...]

    @property
    def rows(self) -> tuple[Axis, ...]:
        return self.given_rows


@dataclass(frozen=True)
class Walk:
    """How the axes within a row lie in memory beside the rows."""

    rows: tuple[Axis, ...]
    cut: tuple[Axis, ...]
    """The axes that are cut into parts."""
    apart: tuple[Axis, ...]
    """Short axes that are faster than the rows, such as the channels of a group in NHWC. Each of
    their points has parts of its own, so that one vector can span several rows."""
    along: bool
    """Whether neighbours in memory are in one part. Otherwise they are in different ones."""

    @staticmethod
    def of(access: Load | None, rows: Sequence[Axis], within_row: Sequence[Axis]) -> "Walk":
        order = in_memory_order((*rows, *within_row), access)
        slow_to_fast = tuple(axis for axis in order if axis in within_row)
        fastest = tuple(takewhile(within_row.__contains__, reversed(order)))[::-1]
        along = fastest == slow_to_fast or volume(fastest) >= LONG_RUN
        apart = () if along else fastest
        cut = tuple(axis for axis in slow_to_fast if axis not in apart)
        return Walk(tuple(axis for axis in order if axis in rows), cut, apart, along)

    @staticmethod
    def over_sums(nest: LoopNest) -> "Walk":
        first = nest.reductions[0]
        return Walk.of(leading_load(first.body, first.axes), nest.rows, first.axes)

    @staticmethod
    def over_columns(nest: LoopNest) -> "Walk":
        return Walk.of(nest.stores[0].place, nest.rows, nest.columns)


@dataclass(frozen=True)
class _Parts:
    """A walk cut into parts of `length` points. The last part may hang over the end."""

    walk: Walk
    length: int

    @property
    def part(self) -> Axis:
        return Axis("part", ceil_div(volume(self.walk.cut), self.length))

    @property
    def rows(self) -> tuple[Axis, ...]:
        """Of a nest that takes each part for a row."""
        walk = self.walk
        return (*walk.rows, self.part) if walk.along else (self.part, *walk.rows, *walk.apart)

    @property
    def count(self) -> Node:
        """Of the points in a part."""
        whole, rest = divmod(volume(self.walk.cut), self.length)
        is_whole = within(self.part.index, whole)
        return apply("select", is_whole, Const(float(self.length)), Const(float(rest)))

    def _position(self, step: Axis) -> Index:
        return self.part.index * self.length + step.index

    def is_inside(self, step: Axis) -> Node:
        return within(self._position(step), volume(self.walk.cut))

    def point(self, step: Axis) -> dict[Axis, Index]:
        return unravel(self._position(step), self.walk.cut)

    def value_at(self, value: Node, step: Axis) -> Node:
        """Past the end it touches no memory, and means nothing."""
        inside, cut = self.is_inside(step), set(self.walk.cut)

        def visit(node: Node) -> Node:
            if isinstance(node, Reduce):
                return node
            node = node.map_children(visit)
            if isinstance(node, Load) and cut.intersection(node.find(Axis)):
                return node.only_if(inside)
            return node

        return substitute(value if inside == TRUE else visit(value), self.point(step))

    def reduced(self, combine: str, term: Node) -> Reduce:
        """Over one part. `term` may use a result of this method."""
        step = Axis(f"step{len(term.find(Reduce))}", self.length)
        padding = Reduce(combine, (), term).neutral
        padded = apply("select", self.is_inside(step), self.value_at(term, step), padding)
        return Reduce(combine, (step,), padded)

    def merged(self, combine: str, partial: Node) -> Reduce:
        """Over the parts of a row. `partial` may use a result of this method."""
        level = len(partial.find(Reduce))
        own = self.part, *self.walk.apart
        axes = {axis: Axis(f"merged{level}.{n}", axis.extent) for n, axis in enumerate(own)}
        body = substitute(partial, {old: new.index for old, new in axes.items()})
        return Reduce(combine, tuple(axes.values()), body)


def _replaced(tree: Node, replacement: Callable[[Node], Node | None]) -> Node:
    """From the root down, so that the largest subtrees that have a replacement get it. No index
    has a reduction in it, so loads are left as they are."""
    if not isinstance(tree, Op | Reduce):
        return tree
    return replacement(tree) or tree.map_children(lambda child: _replaced(child, replacement))


def _mean_of_deviations(reduction: Reduce) -> Node | None:
    """The mean of the terms, if the reduction adds up (term - mean)^2."""
    match reduction:
        case Reduce("add", _, Op("mul", (deviation, again), "float32")) if deviation == again:
            pass
        case Reduce("add", _, Op("pow", (deviation, Const(2)), "float32")):
            pass
        case _:
            return None
    match deviation:
        case Op("sub", (term, Op("div" | "mul", (Reduce("add") as total, Const())) as mean)):
            return mean if has_term(total, term, reduction.axes) else None
    return None


def _place_of_extreme(reduction: Reduce) -> tuple[Node, Const] | None:
    """(place, what stands for none), if it picks among the places of the extreme terms."""
    match reduction:
        case Reduce("min" | "max", axes, Op("select", (condition, place, Const() as otherwise))):
            pass
        case _:
            return None
    for test in condition.find(Op):
        match test:
            case Op("eq", (term, Reduce("min" | "max") as extreme)) if (
                condition == is_extreme(term, extreme)
                and has_term(extreme, term, axes)
                and not place.find(Reduce)
            ):
                return place, otherwise
    return None


def _squared(value: Node) -> Node:
    return apply("mul", value, value)


class Stage(Enum):
    PARTS = "parts"
    MERGE = "merge"
    COLUMNS = "columns"


@dataclass
class Split:
    """Nests that, run in order, compute what one did."""

    nests: list[tuple[Stage, LoopNest]] = field(default_factory=list)
    workspaces: list[Buffer] = field(default_factory=list)


class _Splitter:
    def __init__(self, nest: LoopNest, length: int) -> None:
        self.nest, self.stores, self.split = nest, nest.stores, Split()
        self.summed = nest.reductions[0].axes
        self.parts = _Parts(Walk.over_sums(nest), length)
        self.merged: set[Reduce] = set()
        """The reductions over partial results."""

    def _stored(self, values: dict[Node, Store], axes: Sequence[Axis], value: Node) -> Load:
        """Adds a store of the value to `values`, in a new workspace. Gives the way to read it."""
        if value not in values:
            buffer = Buffer(f"sums{len(self.split.workspaces)}", value.kind, volume(axes))
            self.split.workspaces.append(buffer)
            values[value] = Store.dense(buffer, axes, value)
        return values[value].place

    def _renamed(self, value: Node, reduction: Reduce) -> Node:
        """From the reduction's own axes to those that the parts are cut from."""
        pairs = zip(reduction.axes, self.summed, strict=True)
        return substitute(value, {old: new.index for old, new in pairs})

    def _merged(
        self, reduction: Reduce, done: Mapping[Node, Node], partials: dict[Node, Store]
    ) -> Reduce | None:
        """The same value from partial results, or None if it must wait for the next round.
        `done` has the merged forms of this round's earlier reductions."""
        parts, inner = self.parts, reduction.body.find(Reduce)

        def stored(value: Node) -> Load:
            return self._stored(partials, parts.rows, value)

        if not inner:
            partial = parts.reduced(reduction.combine, self._renamed(reduction.body, reduction))
            return parts.merged(reduction.combine, stored(partial))
        if len(inner) > 1:
            return None
        (first,) = inner
        term = self._renamed(first.body, first)
        of_part, of_row = parts.reduced(first.combine, term), done[first]
        if is_sum_of_exponentials(reduction):
            # A part that is masked throughout must add nothing, but -inf - -inf is NaN.
            shift = apply("select", apply("eq", of_part, Const(-math.inf)), Const(0.0), of_part)
            total = parts.reduced("add", apply("exp", apply("sub", term, shift)))
            scale = apply("exp", apply("sub", stored(of_part), of_row))
            return parts.merged("add", apply("mul", stored(total), scale))
        if mean := _mean_of_deviations(reduction):
            deviation = apply("sub", term, apply("div", of_part, parts.count))
            squares = parts.reduced("add", _squared(deviation))
            own_mean = apply("div", stored(of_part), parts.count)
            offset = apply("sub", own_mean, _replaced(mean, done.get))
            between = apply("mul", _squared(offset), parts.count)
            return parts.merged("add", apply("add", stored(squares), between))
        if choices := _place_of_extreme(reduction):
            place, nowhere = (self._renamed(choice, reduction) for choice in choices)
            chosen = apply("select", is_extreme(term, of_part), place, nowhere)
            own_place = stored(parts.reduced(reduction.combine, chosen))
            holds_it = is_extreme(stored(of_part), of_row)
            return parts.merged(reduction.combine, apply("select", holds_it, own_place, nowhere))
        return None

    def _replace(self, replacement: Callable[[Node], Node | None]) -> None:
        self.stores = tuple(replace(s, value=_replaced(s.value, replacement)) for s in self.stores)

    @property
    def waiting(self) -> list[Reduce]:
        reductions = self.nest.with_stores(self.stores).reductions
        return [reduction for reduction in reductions if reduction not in self.merged]

    def add_round(self) -> None:
        done: dict[Node, Node] = {}
        partials: dict[Node, Store] = {}
        for reduction in self.waiting:
            if merged := self._merged(reduction, done, partials):
                done[reduction] = merged
                self.merged.add(merged)
        rows = self.parts.rows
        self.split.nests.append((Stage.PARTS, NestWithRows(rows, tuple(partials.values()), rows)))
        self._replace(done.get)

    def add_merge(self) -> None:
        """Of all that is known by now and is the same throughout a row."""
        rows, values = self.parts.walk.rows, dict[Node, Store]()

        @cache
        def from_workspace(node: Node) -> Node | None:
            reductions = node.find(Reduce)
            is_known = reductions and self.merged.issuperset(reductions)
            if is_known and set(rows).issuperset(free_axes(node)):
                return self._stored(values, rows, node)
            return None

        self._replace(from_workspace)
        self.split.nests.append((Stage.MERGE, NestWithRows(rows, tuple(values.values()), rows)))

    def add_columns(self, length: int) -> None:
        parts, step = _Parts(Walk.over_columns(self.nest), length), Axis("column", length)
        stores = []
        for store in self.stores:
            placed = store.at(parts.point(step)).only_if(parts.is_inside(step))
            stores.append(replace(placed, value=parts.value_at(store.value, step)))
        nest = NestWithRows((*parts.rows, step), tuple(stores), parts.rows)
        self.split.nests.append((Stage.COLUMNS, nest))


def can_split(nest: LoopNest) -> bool:
    """Whether all of its reductions are of numbers, and have one shape."""
    shapes = {tuple(axis.extent for axis in reduction.axes) for reduction in nest.reductions}
    return len(shapes) == 1 and all(reduction.kind != "bool" for reduction in nest.reductions)


def split(nest: LoopNest, length: int, column_length: int, merges_apart: bool) -> Split:
    """With parts of `length` points for the reductions, and of `column_length` for the columns.
    Unless `merges_apart`, each part of the columns merges its row's partial results itself."""
    splitter = _Splitter(nest, length)
    splitter.add_round()
    while splitter.waiting:
        splitter.add_merge()
        splitter.add_round()
    if not nest.columns:
        splitter.split.nests.append((Stage.MERGE, nest.with_stores(splitter.stores)))
        return splitter.split
    if merges_apart:
        splitter.add_merge()
    splitter.add_columns(column_length)
    return splitter.split
