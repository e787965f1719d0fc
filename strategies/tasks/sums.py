"""Rewrites of a loop nest's reductions that keep its result and make it cheaper to compute."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from strategies.tasks.expression import Const, Load, Op, Reduce, apply, find_in, free_axes
from strategies.tasks.index import Atom, Axis, Index, Quotient, Remainder, ravel, substitute, volume
from strategies.tasks.node import Node
from strategies.tasks.task import LoopNest


def outside_reductions(tree: Node) -> Iterator[Node]:
    """Its nodes, but for its reductions and all that is in them."""
    if not isinstance(tree, Reduce):
        for child in tree.children:
            yield from outside_reductions(child)
        yield tree


def divided_axis(
    trees: Iterable[Node], axes: Sequence[Axis]
) -> tuple[Axis, tuple[Axis, Axis]] | None:
    """One of `axes` that the trees divide by a factor of its extent, and the two axes, slower and
    faster, that can take its place with no division. A reshape leaves such an axis behind."""
    for node in find_in(trees, Atom):
        if not isinstance(node, Quotient | Remainder):
            continue
        for axis in axes:
            if node.operand == axis.index and axis.extent % node.constant == 0:
                slower = Axis(f"{axis.name}/", axis.extent // node.constant)
                return axis, (slower, Axis(f"{axis.name}%", node.constant))
    return None


def with_axis_replaced(axes: Sequence[Axis], old: Axis, new: Sequence[Axis]) -> tuple[Axis, ...]:
    place = axes.index(old)
    return *axes[:place], *new, *axes[place + 1 :]


def leading_load(term: Node, axes: Iterable[Axis]) -> Load | None:
    """The largest load of `term` that moves with `axes`: it decides how to walk them."""
    walked = set(axes)
    loads = (node for node in outside_reductions(term) if isinstance(node, Load))
    moving = [load for load in loads if walked.intersection(load.find(Axis))]
    return max(moving, key=lambda load: volume(load.index.find(Axis)), default=None)


def in_memory_order(axes: Iterable[Axis], access: Load | None) -> tuple[Axis, ...]:
    """Slowest first. An axis with no constant step counts as slower than all others."""
    index = access.index if access else Index()
    return tuple(sorted(axes, key=lambda axis: -(abs(index.step(axis)) or math.inf)))


def _walking_memory_in_order(reduction: Reduce) -> Reduce:
    axes, body = tuple(axis for axis in reduction.axes if axis.extent > 1), reduction.body
    while divided := divided_axis([body], axes):
        axis, factors = divided
        axes, body = (
            with_axis_replaced(axes, axis, factors),
            substitute(body, {axis: ravel(factors)}),
        )
    axes = in_memory_order(axes, leading_load(body, axes))
    # With these names equal reductions become one, and none shares an axis with one inside it.
    level = len(body.find(Reduce))
    names = {axis: Axis(f"sum{level}.{n}", axis.extent) for n, axis in enumerate(axes)}
    body = substitute(body, {old: new.index for old, new in names.items()})
    return Reduce(reduction.combine, tuple(names.values()), body)


def is_sum_of_exponentials(value: Node) -> bool:
    """Whether it is a softmax's denominator: the sum of exp(term - the largest term)."""
    match value:
        case Reduce("add", _, Op("exp", (Op("sub", (term, Reduce("max") as largest)),))):
            return has_term(largest, term, value.axes)
    return False


def is_extreme(term: Node, extreme: Node) -> Node:
    """Whether the term is the largest or the smallest of its row. A NaN is both."""
    is_equal = apply("eq", term, extreme)
    return apply("or", is_equal, apply("isnan", term)) if term.kind == "float32" else is_equal


def has_term(reduction: Reduce, term: Node, axes: Sequence[Axis]) -> bool:
    """Whether it combines the values that `term` takes over `axes`."""
    if [axis.extent for axis in axes] != [axis.extent for axis in reduction.axes]:
        return False
    renaming = {old: new.index for old, new in zip(axes, reduction.axes, strict=True)}
    return substitute(term, renaming) == reduction.body


def _has_a_safe_reciprocal(value: Node) -> bool:
    """That of a subnormal number overflows, but neither of these is ever subnormal."""
    return is_sum_of_exponentials(value) or (isinstance(value, Op) and value.name == "sqrt")


@lru_cache(256)
def streamlined(nest: LoopNest) -> LoopNest:
    """Its reductions walk memory in order, equal ones are made once, and a row is multiplied by
    the reciprocal of its deviation or its softmax's denominator: a division takes ten
    instructions."""
    rows = set(nest.rows)

    def rewrite(node: Node) -> Node:
        match node:
            case Reduce():
                return _walking_memory_in_order(node)
            case Op("div", (dividend, divisor)) if (
                _has_a_safe_reciprocal(divisor)
                and rows.issuperset(free_axes(divisor))
                and not rows.issuperset(free_axes(dividend))
            ):
                return apply("mul", dividend, apply("div", Const(1.0), divisor))
        return node

    if not nest.reductions:
        return nest
    return nest.with_stores([store.transform(rewrite) for store in nest.stores])
