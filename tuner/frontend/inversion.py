"""Turns a view round: from where an element is read to who reads it.

A view says, for each of its points, the position that it reads. A kernel that is to write straight
to the view's place needs the opposite: for each position that it computes, the point that reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from strategies.tasks.expression import TRUE, both, within
from strategies.tasks.index import Axis, Index, Quotient, Remainder, substitute
from strategies.tasks.node import Node


@dataclass(frozen=True)
class Inverse:
    position: Index
    """A plain sum over the digits of the view's axes."""
    axes: dict[Axis, Index]
    """Each axis of the view in those digits."""

    def at(self, position: Index) -> tuple[dict[Axis, Index], Node]:
        """The point of the view that reads this position, and whether there is one."""
        rest, digits = position - self.position.offset, {}
        is_read: Node = TRUE
        for digit, step in self.position.terms:
            assert isinstance(digit, Axis)
            digits[digit], rest = divmod(rest, step)
            is_read = both(is_read, within(digits[digit], digit.extent))
        point = {axis: substitute(index, digits) for axis, index in self.axes.items()}
        return point, both(is_read, within(rest, 1))


def _split(position: Index) -> dict[Axis, Index]:
    """An axis that the position divides, as its two digits."""
    for division in (*position.find(Quotient), *position.find(Remainder)):
        match division.operand:
            case Index(((Axis(name, extent) as axis, 1),), 0) if extent % division.constant == 0:
                high = Axis(f"{name}.high", extent // division.constant)
                low = Axis(f"{name}.low", division.constant)
                return {axis: high.index * low.extent + low.index}
    return {}


def inverse_of(position: Index, axes: Sequence[Axis]) -> Inverse | None:
    """None unless it can be told that no two points read the same position."""
    in_digits = {axis: axis.index for axis in axes}
    while split := _split(position):
        position = substitute(position, split)
        in_digits = {axis: substitute(index, split) for axis, index in in_digits.items()}
    digits = {digit for index in in_digits.values() for digit in index.children}
    if set(position.children) != digits:
        return None
    reach = 0
    for digit, step in reversed(position.terms):
        if step <= reach:
            return None
        reach += step * (digit.size - 1)
    return Inverse(position, in_digits)
