"""Integer index arithmetic that knows its ranges.

An index is a sum of atoms with constant coefficients. Keeping it in that form answers what
the kernels ask: is this access contiguous, is it aligned, can it leave its tensor? Divisions
and edge masks that a shape does not need fall away by themselves.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast

from strategies.tasks.node import Node, Rewrite

Tree = TypeVar("Tree", bound=Node)


class Atom(Node):
    """An integer in [0, extent) that is not a sum."""

    @property
    def size(self) -> int:
        raise NotImplementedError

    @cached_property
    def label(self) -> str:
        return repr(self)

    @property
    def index(self) -> "Index":
        return Index(((self, 1),)) if self.size > 1 else Index()


@dataclass(frozen=True)
class Axis(Atom):
    name: str
    extent: int

    @property
    def size(self) -> int:
        return self.extent


@dataclass(frozen=True)
class _OfIndex(Atom):
    operand: "Index"
    constant: int

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.operand,)


class Quotient(_OfIndex):
    @property
    def size(self) -> int:
        return self.operand.high // self.constant + 1

    def map_children(self, rewrite: Rewrite) -> Node:
        return as_index(rewrite(self.operand)) // self.constant


class Remainder(_OfIndex):
    @property
    def size(self) -> int:
        return self.constant

    def map_children(self, rewrite: Rewrite) -> Node:
        return as_index(rewrite(self.operand)) % self.constant


class Clamp(_OfIndex):
    """The operand, or the last value below `constant` where it would reach that."""

    @property
    def size(self) -> int:
        return self.constant

    def map_children(self, rewrite: Rewrite) -> Node:
        return as_index(rewrite(self.operand)).clamp(self.constant)


@dataclass(frozen=True)
class Xor(Atom):
    first: "Index"
    second: "Index"

    @property
    def size(self) -> int:
        return 1 << max(self.first.high, self.second.high).bit_length()

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.first, self.second)

    def map_children(self, rewrite: Rewrite) -> Node:
        return as_index(rewrite(self.first)) ^ as_index(rewrite(self.second))


@dataclass(frozen=True)
class Index(Node):
    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @property
    def children(self) -> tuple[Node, ...]:
        return tuple(atom for atom, _ in self.terms)

    def map_children(self, rewrite: Rewrite) -> "Index":
        return total([self.offset, *(as_index(rewrite(a)) * step for a, step in self.terms)])

    @cached_property
    def low(self) -> int:
        return self.offset + sum(min(step, 0) * (atom.size - 1) for atom, step in self.terms)

    @cached_property
    def high(self) -> int:
        return self.offset + sum(max(step, 0) * (atom.size - 1) for atom, step in self.terms)

    def step(self, axis: Axis) -> int:
        """The coefficient of `axis`; occurrences inside a division do not count."""
        return dict(self.terms).get(axis, 0)

    def is_multiple_of(self, factor: int) -> bool:
        return all(value % factor == 0 for value in (self.offset, *dict(self.terms).values()))

    def runs_along(self, lane: Axis) -> bool:
        """Whether the values of `lane` address one aligned vector."""
        start = self - lane.index
        return start.is_multiple_of(lane.extent) and lane not in start.find(Axis)

    def __add__(self, other: "Index | int") -> "Index":
        return total((self, other))

    __radd__ = __add__

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        factor = int(factor)
        return _collect(((atom, step * factor) for atom, step in self.terms), self.offset * factor)

    def __xor__(self, other: "Index") -> "Index":
        if not self.terms and not other.terms:
            return as_index(self.offset ^ other.offset)
        return self + other if Index() in (self, other) else Xor(self, other).index

    def __floordiv__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        divisor = int(divisor)
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole, rest
        for factor in sorted({math.gcd(step, divisor) for _, step in rest.terms} - {1}):
            upper, lower = rest._split(factor)
            if lower.high < factor:
                quotient, remainder = divmod(upper, divisor // factor)
                return whole + quotient, remainder * factor + lower
        quotient, remainder = Quotient(rest, divisor).index, Remainder(rest, divisor).index
        match rest:
            case Index(((Quotient(operand, inner), 1),), 0):
                quotient = operand // (inner * divisor)
            case Index(((Remainder(operand, inner), 1),), 0) if inner % divisor == 0:
                remainder = operand % divisor
        return whole + quotient, remainder

    def _split(self, divisor: int) -> tuple["Index", "Index"]:
        """(whole, rest) with self = whole * divisor + rest, and rest never negative."""
        rest = Index(tuple(term for term in self.terms if term[1] % divisor), self.offset)
        carry = rest.low // divisor
        whole = Index(tuple((a, s // divisor) for a, s in self.terms if s % divisor == 0), carry)
        return whole, Index(rest.terms, rest.offset - carry * divisor)

    def clamp(self, extent: int) -> "Index":
        """A non-negative index held below `extent`."""
        return self if self.high < extent else Clamp(self, int(extent)).index


def as_index(value: Node | int) -> Index:
    if isinstance(value, Index):
        return value
    return value.index if isinstance(value, Atom) else Index((), int(cast(int, value)))


def _collect(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    steps: dict[Atom, int] = {}
    for atom, step in terms:
        steps[atom] = steps.get(atom, 0) + step
    kept = (term for term in steps.items() if term[1])
    return Index(tuple(sorted(kept, key=lambda term: (-term[1], term[0].label))), offset)


def total(parts: Iterable[Index | int]) -> Index:
    """The sum, with x // d * d + x % d put back together."""
    indices = [as_index(part) for part in parts]
    result = _collect((t for i in indices for t in i.terms), sum(i.offset for i in indices))
    steps = dict(result.terms)
    for atom, step in result.terms:
        if isinstance(atom, Remainder) and len(steps) > 1:
            quotient = atom.operand // atom.constant * (atom.constant * step)
            if all(steps.get(other) == other_step for other, other_step in quotient.terms):
                return total((result, atom.index * -step, quotient * -1, atom.operand * step))
        # The remainder may have been simplified past recognition, as x % 24 % 4 is to x % 4.
        if isinstance(atom, Quotient) and len(steps) > 1 and step % atom.constant == 0:
            unit = step // atom.constant
            rest = atom.operand % atom.constant * unit
            if all(steps.get(other) == other_step for other, other_step in rest.terms):
                return total((result, atom.index * -step, rest * -1, atom.operand * unit))
    return result


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[position + 1 :]) for position in range(len(shape)))


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def dot(coordinates: Iterable[Index], strides: Iterable[int]) -> Index:
    return total(index * stride for index, stride in zip(coordinates, strides, strict=True))


def ravel(axes: Sequence[Axis]) -> Index:
    """The row-major position of a point of `axes`."""
    return dot((axis.index for axis in axes), dense_strides([axis.extent for axis in axes]))


def digits(position: Index, shape: Sequence[int]) -> list[Index]:
    """The coordinates of a row-major position. The first runs on past its extent."""
    coordinates = []
    for extent in reversed(shape[1:]):
        position, coordinate = divmod(position, extent)
        coordinates.append(coordinate)
    return [position, *reversed(coordinates)] if shape else []


def unravel(position: Index, axes: Sequence[Axis]) -> dict[Axis, Index]:
    axes = [axis for axis in axes if axis.extent > 1]
    return dict(zip(axes, digits(position, [axis.extent for axis in axes]), strict=True))


def substitute(tree: Tree, values: Mapping[Axis, Index]) -> Tree:
    """`tree` with axes replaced, all at once."""

    def visit(node: Node) -> Node:
        return values.get(node, node) if isinstance(node, Axis) else node.map_children(visit)

    return cast(Tree, visit(tree))
