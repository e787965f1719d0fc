"""Turns a task's expressions into TIR, a vector of neighbouring elements at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from tvm import tirx

from strategies.kernels.activations import cheaper
from strategies.kernels.builder import KernelBuilder, Value, pack, unpack, vector_type
from strategies.kernels.functions import FUNCTIONS, KERNEL_FUNCTIONS, constant, to_integer
from strategies.tasks.dtypes import count_in, kind_of
from strategies.tasks.expression import FALSE, TRUE, Const, Load, Lookup, Op, Within
from strategies.tasks.index import Atom, Axis, Index, as_index, substitute
from strategies.tasks.node import Node
from strategies.tasks.task import Store

VECTOR_BYTES = 16


def lane_axis(width: int) -> Axis:
    """The axis that runs along a vector."""
    return Axis("lane", int(width))


def widen(stored: Value, dtype: str) -> Value:
    """An element as stored, in the type that it is computed in."""
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", tirx.Cast("uint32", stored) << 16)
    return stored if dtype == kind_of(dtype) != "bool" else tirx.Cast(kind_of(dtype), stored)


def narrow(value: Value, dtype: str) -> Value:
    """A computed value as stored, rounded to nearest even."""
    if dtype == "bfloat16":
        bits = tirx.reinterpret("uint32", value)
        rounded = tirx.Cast("uint16", (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16)
        return tirx.Select(tirx.EQ(value, value), rounded, tirx.const(0x7FC0, "uint16"))
    return value if dtype == kind_of(dtype) != "bool" else tirx.Cast(vector_type(dtype, 1), value)


def nearest_inside(index: Index, lane: Axis, extent: int) -> Index:
    """`index`, with vectors that hang over the edge moved back in, so that loads need no mask."""
    if extent % lane.extent == 0 and index.runs_along(lane):
        return (index // lane.extent).clamp(extent // lane.extent) * lane.extent + lane.index
    return index.clamp(extent)


def at_lane(tree: Index, lane: Axis, position: int) -> Index:
    return substitute(tree, {lane: as_index(position)})


@dataclass(frozen=True)
class _Held(Node):
    """Stands in an expression for values that a thread has in its registers."""

    dtype: str
    serial: int = field(default_factory=count().__next__)

    @property
    def kind(self) -> str:
        return self.dtype


@dataclass(frozen=True)
class Vectors:
    """Evaluates expressions for each value of `lane`. No load is behind a branch."""

    kernel: KernelBuilder
    lane: Axis

    def __call__(self, node: Node) -> list[Value]:
        values = self._values(node)
        return values * (self.lane.extent // len(values))

    def _values(self, node: Node) -> list[Value]:
        """One value where all lanes agree, else one a lane."""
        return self.kernel.once(("values", node), lambda: self._emit(node))

    def define(self, node: Node, values: list[Value]) -> None:
        """Gives a node that the caller computes, such as a reduction, its values."""
        self.kernel.once(("values", node), lambda: values)

    def holding(self, values: list[Value], kind: str = "float32") -> Node:
        """A new node that has these values."""
        self.define(node := _Held(kind), values)
        return node

    def fetch(self, tree: Node) -> None:
        """Issues the loads of `tree` now, so that they are under way before they are needed."""
        for load in tree.find(Load):
            self._values(load)

    def condition(self, node: Node) -> Value | None:
        """A condition that all lanes share, for `KernelBuilder.when`."""
        return None if node == TRUE else self._values(node)[0]

    def _each_lane(self, node: Node) -> list[Value]:
        lanes = ({self.lane: as_index(position)} for position in range(self.lane.extent))
        return [self._values(substitute(node, lane))[0] for lane in lanes]

    def _emit(self, node: Node) -> list[Value]:
        if isinstance(node, Const):
            return [constant(node.value, node.dtype)]
        if isinstance(node, Op):
            node = cheaper(node)
            args = [self._values(arg) for arg in node.args]
            width = max(len(arg) for arg in args)
            lanes = zip(*(arg * (width // len(arg)) for arg in args), strict=True)
            return [self.kernel.bind(self._apply(node, lane)) for lane in lanes]
        varies = self.lane in node.find(Axis)
        if isinstance(node, Load) and (not varies or node.runs_along(self.lane)):
            return self._load(node, self.lane.extent if varies else 1)
        if varies:
            return self._each_lane(node)
        if isinstance(node, Within):
            return [self.kernel.below(self._looked_up(node.index), node.extent)]
        assert isinstance(node, Index | Atom), f"{node} has no value here"
        return [tirx.Cast("int64", self.address(as_index(node)))]

    def _apply(self, op: Op, args: Sequence[Value]) -> Value:
        if op.name != "cast":
            return KERNEL_FUNCTIONS[op.name](*args)
        (value,), source = args, op.args[0].kind
        if op.kind == "bool":
            value = FUNCTIONS["ne"](value, tirx.const(0, source))
        elif (source, op.kind) == ("float32", "int64"):
            value = to_integer(value)
        elif source != op.kind:
            value = tirx.Cast(op.kind, value)
        return widen(narrow(self.kernel.bind(value), op.dtype), op.dtype)

    def _looked_up(self, index: Index) -> Index:
        for lookup in index.find(Lookup):
            self.kernel.once(lookup, partial(self._look_up, lookup))
        return index

    def _look_up(self, lookup: Lookup) -> Value:
        low, high = (tirx.const(end, "int64") for end in (0, lookup.extent - 1))
        position = tirx.Min(tirx.Max(self._values(lookup.value)[0], low), high)
        return self.kernel.bind_opaque(tirx.Cast("int32", position))

    def address(self, index: Index) -> Value:
        """An index that all lanes share, which may depend on loaded values."""
        return self.kernel.integer(self._looked_up(index))

    def _load(self, load: Load, width: int) -> list[Value]:
        zero = tirx.const(0, load.kind)
        if load.guard == FALSE:
            return [zero]
        kernel, guard = self.kernel, self.condition(load.guard)
        start = self.address(at_lane(load.index, self.lane, 0))
        if guard is not None:
            start = tirx.Select(guard, start, tirx.const(0, "int32"))
        step = min(width, count_in(VECTOR_BYTES, load.dtype))
        parts = [
            kernel.bind(kernel.load(load.buffer, start + at, step)) for at in range(0, width, step)
        ]
        values = [widen(stored, load.dtype) for part in parts for stored in unpack(part, step)]
        return [kernel.bind(v if guard is None else tirx.Select(guard, v, zero)) for v in values]

    def store(self, store: Store) -> None:
        """Stores the lanes for which its guard holds, as vectors if they lie together."""
        kernel = self.kernel
        stored = [narrow(value, store.dtype) for value in self(store.value)]
        together = store.place.runs_along(self.lane)
        step = min(len(stored), count_in(VECTOR_BYTES, store.dtype)) if together else 1
        for first in range(0, len(stored), step):
            condition = substitute(store.guard, {self.lane: as_index(first)})
            if condition != FALSE:
                with kernel.when(self.condition(condition)):
                    start = kernel.integer(at_lane(store.index, self.lane, first))
                    kernel.store(store.buffer, start, pack(stored[first : first + step]), step)
