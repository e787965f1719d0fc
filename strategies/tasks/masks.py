"""Which keys attention's mask removes, and which it leaves alone, told from the scores' expression.

A key's *offset* is its score if the product of query and key were zero. A key is *removed* for a
query if its offset lies so far below that query's highest that its weight is zero. It is *plain*
if the mask does nothing to its score.

A mask that depends on positions alone, such as a causal one, is a `Band`. For any other, a small
table of each query's keys has to be computed from the mask's values.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from strategies.tasks.expression import (
    FALSE,
    TRUE,
    Accumulator,
    Const,
    Load,
    Op,
    Reduce,
    Within,
    apply,
    both,
    cast,
    within,
)
from strategies.tasks.index import Axis, Index, as_index, ravel, substitute, volume
from strategies.tasks.node import Node
from strategies.tasks.reference import constant_value
from strategies.tasks.task import Buffer, Contraction, LoopNest

REMOVING_GAP = 60_000
"""Just under the lowest number of fp16, which is the mildest mask that counts. Scores that differ
by nearly as much could get through it, but 16 bits would not hold those."""
MIN_KEYS_TO_SKIP = 256
"""Among fewer keys, finding what a mask removes takes longer than walking it."""


class Bound(IntEnum):
    """The columns of the table. Keys before FIRST and from END on are removed, and those from FIRST
    up to PLAIN_END are plain."""

    FIRST = 0
    END = 1
    PLAIN_END = 2


def _replaced(tree: Node, old: Node, new: Node) -> Node:
    return tree.transform(lambda node: new if node == old else node)


def _without_zero_terms(node: Node) -> Node:
    match node:
        case Op("add", (Const(0), other) | (other, Const(0))):
            return other
    return node


def _level(offset: Node) -> float | None:
    """The offset's value, if it has one whatever the inputs."""
    is_sum = isinstance(offset, Op) and offset.name == "add"
    if is_sum and -math.inf in map(_level, offset.children):
        return -math.inf
    varies = any(isinstance(node, Load | Axis) for node in offset.walk())
    return None if varies else constant_value(offset)


def _is_moderate(factor: float) -> bool:
    return 1e-6 < factor < 1e6


def split_gain(score: Node) -> tuple[float, Node]:
    """A positive factor, and the score without it."""
    match score:
        case Op("mul", (rest, Const(factor)) | (Const(factor), rest)) if _is_moderate(factor):
            return factor, rest
        case Op("div", (rest, Const(divisor))) if _is_moderate(divisor):
            return 1 / divisor, rest
    return 1, score


@dataclass(frozen=True)
class Band:
    """Each query sees `width` keys in a row, some of which may not exist."""

    condition: Within
    first: Index
    """The first of them, in the axes of the batch and the rows."""

    @property
    def width(self) -> int:
        return self.condition.extent

    @staticmethod
    def of(condition: Within, key: Axis) -> "Band | None":
        step = condition.index.step(key)
        rest = condition.index - key.index * step
        if abs(step) != 1 or key in rest.find(Axis) or rest.find(Load):
            return None
        return Band(condition, rest * -1 if step == 1 else rest - (condition.extent - 1))


@dataclass(frozen=True)
class Mask:
    scores: Contraction

    @property
    def _key(self) -> Axis:
        return self.scores.column

    @property
    def score(self) -> Node:
        (value,) = self.scores.values
        return value

    @cached_property
    def offset(self) -> Node:
        return _replaced(self.score, Accumulator(), Const(0))

    def _removes_outside(self, band: Band) -> bool:
        inside, outside = (
            _level(_replaced(self.offset, band.condition, holds)) for holds in (TRUE, FALSE)
        )
        if outside == -math.inf:
            return True
        # Under a finite mask, a query that sees no key weighs them all.
        sees_a_key = band.first.high < self._key.extent and band.first.low + band.width > 0
        if not sees_a_key or inside is None or outside is None:
            return False
        return inside - outside >= REMOVING_GAP

    @cached_property
    def band(self) -> Band | None:
        """One outside of which all keys are removed."""
        bands = (Band.of(condition, self._key) for condition in self.score.find(Within))
        return next((band for band in bands if band and self._removes_outside(band)), None)

    @cached_property
    def score_in_band(self) -> Node:
        if not self.band:
            return self.score
        return _replaced(self.score, self.band.condition, TRUE).transform(_without_zero_terms)

    def offset_given(self, load: Load, value: int) -> float | None:
        """Within the band, if nothing but that load decides it."""
        offset = _replaced(self.score_in_band, Accumulator(), Const(0))
        return _level(_replaced(offset, load, Const(value, load.kind)))

    @property
    def has_table(self) -> bool:
        """Whether a table could tell more than the band does."""
        is_exact_in_fp32 = self._key.extent < 2**24
        return self._key in self.score_in_band.find(Axis) and is_exact_in_fp32

    def _is_masking(self, node: Node) -> bool:
        return not node.find(Accumulator) and self._key in node.find(Axis)

    def _stripped(self, score: Node) -> tuple[Node, Node]:
        """The score without what masks it, and the condition under which that is the same."""
        match score:
            case Op("add", (term, other)) if self._is_masking(term):
                keeps = apply("eq", term, Const(0))
            case Op("add", (other, term)) if self._is_masking(term):
                keeps = apply("eq", term, Const(0))
            case Op("select", (keeps, other, _)) if self._is_masking(keeps) and other.find(
                Accumulator
            ):
                pass
            case Op("select", (removes, _, other)) if self._is_masking(removes):
                keeps = apply("not", removes)
            case Op("mul" | "div" | "max" as name, (other, Const() as number)):
                inner, condition = self._stripped(other)
                return apply(name, inner, number), condition
            case _:
                return score, TRUE
        inner, condition = self._stripped(other)
        return inner, both(keeps, condition)

    @property
    def plain_score(self) -> Node:
        """Of a key that the table calls plain."""
        return self._stripped(self.score)[0]

    @cached_property
    def _table_rows(self) -> tuple[Axis, ...]:
        used = self.score.find(Axis)
        return tuple(axis for axis in (*self.scores.batch, *self.scores.rows) if axis in used)

    def table(self, is_constant: bool) -> tuple[Buffer, LoopNest]:
        """For each query that has a mask of its own, its bounds."""
        keys = Const(self._key.extent)

        def over_keys(combine: str, name: str, term: Node) -> Node:
            own = Axis(name, self._key.extent)
            return Reduce(combine, (own,), substitute(term, {self._key: own.index}))

        position = cast(self._key.index, "float32")
        highest = over_keys("max", "highest", self.offset)
        is_removed = apply("le", Const(REMOVING_GAP), apply("sub", highest, self.offset))
        first = over_keys("min", "first", apply("select", is_removed, keys, position))
        after = apply("add", position, Const(1))
        end = over_keys("max", "end", apply("select", is_removed, Const(0), after))
        goes_on = apply("or", apply("lt", position, first), self._stripped(self.score)[1])
        plain_end = over_keys("min", "plain", apply("select", goes_on, keys, position))

        column = Axis("bound", len(Bound))
        value = apply("select", within(column.index - Bound.END, 1), end, plain_end)
        value = apply("select", within(column.index - Bound.FIRST, 1), first, value)
        axes = (*self._table_rows, column)
        buffer = Buffer("bounds", "float32", volume(axes), is_constant)
        return buffer, LoopNest.filling(buffer, axes, value)

    def bound(self, which: Bound) -> Load:
        """A query's entry in the table."""
        return Load("bounds", ravel(self._table_rows) * len(Bound) + as_index(which), "float32")
