"""The value of one output element, as a tree over loads and index arithmetic."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce

from strategies.tasks.dtypes import kind_of
from strategies.tasks.index import Atom, Axis, Index, as_index, volume
from strategies.tasks.node import Kind, Node, Rewrite


@dataclass(frozen=True)
class Const(Node):
    """Equal to another if either can stand for the other: NaN for NaN, but not -0.0 for 0.0."""

    value: float
    dtype: str = "float32"

    @property
    def kind(self) -> str:
        return self.dtype

    @property
    def _identity(self) -> tuple[str, str | float]:
        return self.dtype, float(self.value).hex() if self.dtype == "float32" else self.value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


TRUE, FALSE = Const(True, "bool"), Const(False, "bool")


@dataclass(frozen=True)
class Within(Node):
    """0 <= index < extent. Made by `within`."""

    index: Index
    extent: int

    @property
    def kind(self) -> str:
        return "bool"

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.index,)

    def map_children(self, rewrite: Rewrite) -> Node:
        return within(as_index(rewrite(self.index)), self.extent)


@dataclass(frozen=True)
class Op(Node):
    """An element-wise function. Made by `apply`, or by `cast` for "cast"."""

    name: str
    args: tuple[Node, ...]
    dtype: str

    @property
    def kind(self) -> str:
        return kind_of(self.dtype)

    @property
    def children(self) -> tuple[Node, ...]:
        return self.args

    def map_children(self, rewrite: Rewrite) -> Node:
        args = tuple(rewrite(arg) for arg in self.args)
        return replace(self, args=args) if self.name == "cast" else apply(self.name, *args)


@dataclass(frozen=True)
class Load(Node):
    """An element of a flat buffer. Where `guard` fails it is zero, and memory is not touched."""

    buffer: str
    index: Index
    dtype: str
    guard: Node = TRUE

    @property
    def kind(self) -> str:
        return kind_of(self.dtype)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.index, self.guard)

    def map_children(self, rewrite: Rewrite) -> "Load":
        return replace(self, index=as_index(rewrite(self.index)), guard=rewrite(self.guard))

    def only_if(self, condition: Node) -> "Load":
        return replace(self, guard=both(self.guard, condition))

    def runs_along(self, lane: Axis) -> bool:
        """Whether one vector load serves all values of `lane`."""
        return self.index.runs_along(lane) and lane not in self.guard.find(Axis)


@dataclass(frozen=True)
class Lookup(Atom):
    """A computed value used as a coordinate. It is clamped, so no input can leave a tensor."""

    value: Node
    extent: int

    @property
    def size(self) -> int:
        return self.extent

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.value,)

    def map_children(self, rewrite: Rewrite) -> Node:
        return replace(self, value=rewrite(self.value))


@dataclass(frozen=True)
class Reduce(Node):
    """`body` combined over `axes` by add, mul, max or min."""

    combine: str
    axes: tuple[Axis, ...]
    body: Node

    @property
    def kind(self) -> str:
        return self.body.kind

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)

    def map_children(self, rewrite: Rewrite) -> Node:
        return replace(self, body=rewrite(self.body))

    @property
    def neutral(self) -> Const:
        low, high = (-math.inf, math.inf) if self.kind == "float32" else (-(2**63), 2**63 - 1)
        return Const({"add": 0, "mul": 1, "max": low, "min": high}[self.combine], self.kind)


@dataclass(frozen=True)
class Accumulator(Node):
    """In an epilogue: the contraction's sum for this element."""

    @property
    def kind(self) -> str:
        return "float32"


_PREDICATES = {"lt", "le", "eq", "ne", "and", "or", "not", "isnan"}


def apply(name: str, *args: Node) -> Node:
    """The function `name` of `args`, with constant conditions folded."""
    if name == "and" and (TRUE in args or FALSE in args):
        return FALSE if FALSE in args else args[args[0] == TRUE]
    if name == "not" and args[0] in (TRUE, FALSE):
        return Const(args[0] == FALSE, "bool")
    if name == "select" and args[0] in (TRUE, FALSE):
        return args[1] if args[0] == TRUE else args[2]
    match name, args:
        # As in Softplus and Mish. In fp32 the sum would lose a small x.
        case "log", (Op("add", (Const(1), x) | (x, Const(1))),):
            return apply("log1p", x)
    return Op(name, args, "bool" if name in _PREDICATES else args[-1].kind)


def added(terms: Iterable[Node]) -> Node:
    return reduce(partial(apply, "add"), terms)


def cast(value: Node, dtype: str) -> Node:
    """`value` as `dtype` would hold it."""
    return value if value.kind == dtype else Op("cast", (value,), dtype)


def both(first: Node, second: Node) -> Node:
    return first if first == second else apply("and", first, second)


def is_zero_with_its_loads(value: Node) -> bool:
    """Whether it is zero wherever its loads are."""
    match value:
        case Load():
            return True
        case Op("add" | "sub" | "cast", args):
            return all(map(is_zero_with_its_loads, args))
        case Op("mul", (first, second)):
            return is_zero_with_its_loads(first) and not second.find(Load)
    return False


def only_where(condition: Node, value: Node) -> Node:
    """`value`, but zero where the condition fails. No memory is touched there."""
    guarded = value.transform(lambda n: n.only_if(condition) if isinstance(n, Load) else n)
    if is_zero_with_its_loads(value):
        return guarded
    return apply("select", condition, guarded, Const(0, value.kind))


def within(index: Index, extent: int) -> Node:
    if index.low >= 0 and index.high < extent:
        return TRUE
    if index.high < 0 or index.low >= extent:
        return FALSE
    # Dividing out a common factor frees the test of a vector's lane where all lanes agree.
    for _, step in index.terms:
        if step > 1 and extent % step == 0:
            quotient = index // step
            if set(quotient.children) <= set(index.children):
                return Within(quotient, int(extent) // step)
    return Within(index, int(extent))


def find_in(trees: Iterable[Node], wanted: type[Kind]) -> list[Kind]:
    """The distinct nodes of one class in several trees."""
    return list(dict.fromkeys(node for tree in trees for node in tree.find(wanted)))


def largest_load(operand: Node) -> Load:
    """The one that decides how an operand is best read."""
    loads = [operand] if isinstance(operand, Load) else operand.find(Load)
    return max(loads, key=lambda load: volume(load.index.find(Axis)))


def free_axes(tree: Node) -> list[Axis]:
    """The axes that a value depends on."""
    bound = {axis for reduction in tree.find(Reduce) for axis in reduction.axes}
    return [axis for axis in tree.find(Axis) if axis not in bound]
