"""What a task uses its buffers for, told from its expressions alone.

A model gives a mask only zeros and ones, an index only places in its table, and a square root
nothing negative. The uses say which test data a buffer can really hold. They also say which
tensors cannot bear 16 bits.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from gfxtune_runtime.comparison import MASKED_BELOW
from strategies.tasks.expression import Accumulator, Const, Load, Lookup, Op, Reduce
from strategies.tasks.index import Index, volume
from strategies.tasks.node import Node
from strategies.tasks.task import Attention, Body, Contraction

MAX_OUTER_DEPTH = 4
"""So short a product is as good as element-wise: positions times their rates, for instance."""
_HUGE = 1e9


class Role(Enum):
    VALUE = auto()
    """Nothing in particular."""
    INDEX = auto()
    """A place in a table, in low..high."""
    COMPARED = auto()
    """Compared with a number, so that low..high gives both outcomes."""
    MASK = auto()
    """A switch, which is multiplied by a huge number."""
    EXPONENT = auto()
    """The argument of an exponential, such as a softmax's score or what is added to it."""
    ANGLE = auto()
    ROUNDED = auto()
    """About to become a whole number."""
    POSITIVE = auto()
    """Under a root or a logarithm, or a divisor."""
    FRACTION = auto()
    """Between 0 and 1."""


@dataclass(frozen=True)
class Use:
    role: Role
    low: int = 0
    high: int = 0


VALUE = Use(Role.VALUE)
_OF_ARGUMENT = {
    name: Use(role)
    for role, names in {
        Role.EXPONENT: "exp sinh cosh",
        Role.ANGLE: "sin cos tan",
        Role.POSITIVE: "sqrt rsqrt log log1p acosh",
        Role.FRACTION: "asin acos atanh",
    }.items()
    for name in names.split()
}
ROUNDINGS = "floor", "ceil", "round", "trunc"
COMPARISONS = "lt", "le", "eq", "ne"
DIVISIONS_WITH_STEPS = "mod", "floordiv", "floormod"


def number_in(node: Node) -> float | None:
    """The value of a constant."""
    match node:
        case Const(value) | Index((), value):
            return value
        case Op("cast", (operand,)):
            return number_in(operand)
    return None


def _rounded(use: Use) -> Use:
    return use if use.role in (Role.INDEX, Role.COMPARED, Role.MASK) else Use(Role.ROUNDED)


def _compared_with(other: Node) -> Use:
    if isinstance(other, Index) and other.terms:
        return Use(Role.COMPARED, other.low, other.high + 1)
    number = number_in(other)
    if number is None or not abs(number) < _HUGE:
        return Use(Role.COMPARED, 0, 2)
    if 0 <= number <= 1:
        return Use(Role.COMPARED, 0, 1)
    return Use(Role.COMPARED, math.floor(number) - 1, math.floor(number) + 1)


def _times(use: Use, factor: float | None) -> Use:
    """The use of what is multiplied by `factor`, if the product has that use."""
    if factor is None:
        return use
    if use.role is Role.INDEX and factor > 0:
        return Use(Role.INDEX, math.ceil(use.low / factor), math.floor(use.high / factor))
    is_large = abs(factor) >= (-MASKED_BELOW if use.role is Role.EXPONENT else _HUGE)
    return Use(Role.MASK) if is_large or factor <= MASKED_BELOW else use


def _without_casts(node: Node) -> Node:
    while isinstance(node, Op) and node.name == "cast":
        (node,) = node.args
    return node


def _wrapping(node: Node) -> Node | None:
    """The n of `i + n if i < 0 else i`, by which a negative index counts from the end."""
    match node:
        case Op("select", (_, wrapped, index), "int64"):
            match _without_casts(wrapped):
                case Op("add", (operand, extent)) if operand == index:
                    return extent
    return None


def _reach(term: Node) -> int:
    """How much of a table's length a term of an index is known to take up."""
    term = _without_casts(term)
    if extent := _wrapping(term):
        return int(number_in(extent) or 1) - 1
    match term:
        case Op("mul", (first, second)):
            return _reach(first) * int(number_in(second) or 0)
        case Op("add", terms):
            return sum(map(_reach, terms))
    return 0


def _plus(use: Use, term: Node) -> Use:
    """The use of what `term` is added to, if the sum has that use."""
    shift = number_in(term) or 0
    if use.role is not Role.INDEX or not abs(shift) < _HUGE:
        return use
    return Use(Role.INDEX, use.low - int(shift), use.high - int(shift) - _reach(term))


def _argument_uses(op: Op, use: Use) -> Iterable[tuple[Node, Use]]:
    first, last = op.args[0], op.args[-1]
    match op.name:
        case "select" if use.role is Role.INDEX and (extent := _wrapping(op)):
            length = int(number_in(extent) or use.high + 1)
            index = Use(Role.INDEX, -length, length - 1)
            return [(last, index), (extent, Use(Role.INDEX, length, length))]
        case "select":
            return zip(op.args, (VALUE, use, use), strict=True)
        case "cast" if op.kind == "bool":
            return [(first, Use(Role.COMPARED, 0, 1))]
        case "cast" if (first.kind, op.kind) == ("float32", "int64"):
            return [(first, _rounded(use))]
        case name if name in ROUNDINGS:
            return [(first, _rounded(use))]
        case name if name in COMPARISONS:
            return [(first, _compared_with(last)), (last, _compared_with(first))]
        case name if name in DIVISIONS_WITH_STEPS:
            return [(first, Use(Role.ROUNDED)), (last, Use(Role.POSITIVE))]
        case "div":
            return [(first, use), (last, Use(Role.POSITIVE))]
        case "pow":
            is_whole = (number_in(last) or 0.5) % 1 == 0
            return [(first, VALUE if is_whole else Use(Role.POSITIVE)), (last, VALUE)]
        case "mul" if first == last:
            return [(first, VALUE)]
        case "mul":
            return [(first, _times(use, number_in(last))), (last, _times(use, number_in(first)))]
        case "add":
            return [(first, _plus(use, last)), (last, _plus(use, first))]
        case "sub" if use.role is Role.POSITIVE:
            return [(first, use), (last, Use(Role.FRACTION))]
        case "max" if use.role is Role.POSITIVE:
            return [(first, VALUE), (last, VALUE)]
        case "sub" | "max" | "min" | "cast":
            return [(argument, use) for argument in op.args]
    return [(argument, _OF_ARGUMENT.get(op.name, VALUE)) for argument in op.args]


class Uses:
    """Of a task's inputs, given what its outputs are used for."""

    def __init__(self, body: Body, of_outputs: Mapping[str, Collection[Use]] | None = None) -> None:
        self.of_buffers: dict[str, set[Use]] = defaultdict(set)
        self.of_product: set[Use] = set()
        """Those that reach through a short product to its operands."""
        of_sum: set[Use] = set()
        for store in body.stores:
            for use in (of_outputs or {}).get(store.buffer) or [VALUE]:
                of_sum |= self._visit(store.value, use)
        if isinstance(body, Attention):
            (scores,) = body.scores.values
            self._visit_operands(body.scores, self._visit(scores, Use(Role.EXPONENT)))
            self._visit_operands(body.mix, of_sum)
        elif isinstance(body, Contraction):
            self._visit_operands(body, of_sum)

    def _visit_operands(self, body: Contraction, of_sum: set[Use]) -> None:
        if volume(body.depth) > MAX_OUTER_DEPTH:
            of_sum = set()
        self.of_product |= of_sum
        for operand in (body.left, body.right):
            for each in of_sum or [VALUE]:
                self._visit(operand, each)

    def _visit(self, node: Node, use: Use) -> set[Use]:
        """Returns the uses of the accumulator in it."""
        parts: Iterable[tuple[Node, Use]] = [(child, VALUE) for child in node.children]
        match node:
            case Accumulator():
                return {use}
            case Load(buffer):
                self.of_buffers[buffer].add(use)
            case Lookup(value, extent):
                parts = [(value, Use(Role.INDEX, 0, extent - 1))]
            case Reduce(combine, _, body):
                keeps_use = combine in ("max", "min") or use.role is Role.POSITIVE
                parts = [(body, use if keeps_use else VALUE)]
            case Op():
                parts = _argument_uses(node, use)
        return set().union(*(self._visit(*part) for part in parts))
