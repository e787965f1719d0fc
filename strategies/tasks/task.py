"""A task: what one fused group of operators computes, whatever the schedule.

Its body is a loop nest, a contraction or attention. Each ends in stores, and each store says
which element of which buffer gets which value.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from strategies.tasks.dtypes import bytes_of, kind_of
from strategies.tasks.expression import (
    TRUE,
    Accumulator,
    Load,
    Op,
    Reduce,
    apply,
    both,
    find_in,
    free_axes,
)
from strategies.tasks.index import Axis, Index, ravel, substitute, volume
from strategies.tasks.node import Node, Rewrite

OUTPUT = "out"
"""The name of a task's first output."""


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: str
    size: int
    constant: bool = False

    @property
    def bytes(self) -> int:
        return int(bytes_of(self.size, self.dtype))


@dataclass(frozen=True)
class Store:
    """buffer[index] = value, at each point where `guard` holds.

    No two points share an element. A store need not fill its buffer: the parts of a concatenation
    each write their share of the whole.
    """

    buffer: str
    index: Index
    dtype: str
    value: Node
    guard: Node = TRUE

    @staticmethod
    def dense(buffer: Buffer, axes: Sequence[Axis], value: Node) -> "Store":
        """Row-major over `axes`."""
        return Store(buffer.name, ravel(axes), buffer.dtype, value)

    @property
    def place(self) -> Load:
        """The access to memory that it makes."""
        return Load(self.buffer, self.index, self.dtype, self.guard)

    def at(self, point: Mapping[Axis, Index]) -> "Store":
        index, value, guard = (substitute(x, point) for x in (self.index, self.value, self.guard))
        assert isinstance(index, Index)
        return replace(self, index=index, value=value, guard=guard)

    def only_if(self, condition: Node) -> "Store":
        return replace(self, guard=both(self.guard, condition))

    def transform(self, rewrite: Rewrite) -> "Store":
        """With `rewrite` applied to each node of its value."""
        return replace(self, value=self.value.transform(rewrite))


def loaded_bytes(*trees: Node) -> int:
    """About how many distinct bytes the loads in `trees` touch."""
    by_buffer: dict[str, int] = {}
    for load in find_in(trees, Load):
        elements = min(volume(load.index.find(Axis)), load.index.high - max(load.index.low, 0) + 1)
        by_buffer[load.buffer] = max(by_buffer.get(load.buffer, 0), bytes_of(elements, load.dtype))
    return sum(by_buffer.values())


def stored_bytes(stores: Sequence[Store]) -> int:
    return loaded_bytes(*(store.place for store in stores))


def _retyping(dtypes: Mapping[str, str]) -> Rewrite:
    def retyped(node: Node) -> Node:
        if isinstance(node, Load):
            return replace(node, dtype=dtypes.get(node.buffer, node.dtype))
        return node

    return retyped


def _retyped(stores: Sequence[Store], dtypes: Mapping[str, str]) -> tuple[Store, ...]:
    return tuple(
        replace(store.transform(_retyping(dtypes)), dtype=dtypes.get(store.buffer, store.dtype))
        for store in stores
    )


@dataclass(frozen=True)
class LoopNest:
    """The stores, at each point of `axes`.

    All reductions in their values depend on the same axes, the nest's rows.
    """

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @staticmethod
    def filling(buffer: Buffer, axes: Sequence[Axis], value: Node) -> "LoopNest":
        return LoopNest(tuple(axes), (Store.dense(buffer, axes, value),))

    @property
    def values(self) -> tuple[Node, ...]:
        return tuple(store.value for store in self.stores)

    @property
    def expressions(self) -> tuple[Node, ...]:
        """All that it computes."""
        return self.values

    @cached_property
    def reductions(self) -> list[Reduce]:
        """Each after those that it depends on."""
        return find_in(self.values, Reduce)

    @property
    def rows(self) -> tuple[Axis, ...]:
        used = {axis for reduction in self.reductions for axis in free_axes(reduction)}
        return tuple(axis for axis in self.axes if axis in used or not self.reductions)

    @property
    def columns(self) -> tuple[Axis, ...]:
        rows = self.rows
        return tuple(axis for axis in self.axes if axis not in rows and axis.extent > 1)

    @property
    def flops(self) -> int:
        summed = sum(volume(reduction.axes) for reduction in self.reductions)
        return volume(self.rows) * summed + volume(self.axes) * len(find_in(self.values, Op))

    def as_loop_nest(self) -> "LoopNest":
        return self

    def with_stores(self, stores: Sequence[Store]) -> "LoopNest":
        return replace(self, stores=tuple(stores))

    def retyped(self, dtypes: Mapping[str, str]) -> "LoopNest":
        """With these buffers in these types."""
        return self.with_stores(_retyped(self.stores, dtypes))


@dataclass(frozen=True)
class Contraction:
    """The sum over `depth` of left * right: a convolution or a matmul.

    The operands are any expressions with no reduction in them. `left` depends on batch, rows and
    depth; `right` on batch, depth and the column. A kernel may round both to `dtype`.

    The values of the stores are its epilogue, in which `Accumulator` stands for the sum. While a
    graph is being built, a contraction has no stores yet.
    """

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    column: Axis
    depth: tuple[Axis, ...]
    left: Node
    right: Node
    dtype: str = "float32"
    stores: tuple[Store, ...] = ()

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """(batch, rows, columns, depth)"""
        return volume(self.batch), volume(self.rows), self.column.extent, volume(self.depth)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Of its result."""
        return *self.batch, *self.rows, self.column

    @property
    def values(self) -> tuple[Node, ...]:
        return tuple(store.value for store in self.stores)

    @property
    def expressions(self) -> tuple[Node, ...]:
        return self.left, self.right, *self.values

    @property
    def flops(self) -> int:
        return 2 * volume((*self.axes, *self.depth))

    def finished_from(self, total: Node) -> LoopNest:
        """The epilogue alone, given the sum."""
        stores = (s.transform(lambda n: total if n == Accumulator() else n) for s in self.stores)
        axes = sorted(self.axes, key=lambda axis: -self.stores[0].index.step(axis))
        return LoopNest(tuple(axes), tuple(stores))

    def as_loop_nest(self) -> LoopNest:
        return self.finished_from(Reduce("add", self.depth, apply("mul", self.left, self.right)))

    def with_stores(self, stores: Sequence[Store]) -> "Contraction":
        return replace(self, stores=tuple(stores))

    def transform(self, rewrite: Rewrite) -> "Contraction":
        """With `rewrite` applied to each node of its operands and its epilogue."""
        left, right = self.left.transform(rewrite), self.right.transform(rewrite)
        stores = tuple(store.transform(rewrite) for store in self.stores)
        return replace(self, left=left, right=right, stores=stores)

    def retyped(self, dtypes: Mapping[str, str]) -> "Contraction":
        return self.transform(_retyping(dtypes)).with_stores(_retyped(self.stores, dtypes))


@dataclass(frozen=True)
class Attention:
    """`mix`, whose left operand is no buffer but the softmax over the columns of `scores`.

    Of the one store of `scores` only the value counts: it never reaches memory.
    """

    scores: Contraction
    mix: Contraction

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.mix.axes

    @property
    def stores(self) -> tuple[Store, ...]:
        return self.mix.stores

    @property
    def expressions(self) -> tuple[Node, ...]:
        return *self.scores.expressions, self.mix.right, *self.mix.values

    @property
    def flops(self) -> int:
        return self.scores.flops + self.mix.flops

    def with_stores(self, stores: Sequence[Store]) -> "Attention":
        return replace(self, mix=self.mix.with_stores(stores))

    def retyped(self, dtypes: Mapping[str, str]) -> "Attention":
        return replace(self, scores=self.scores.retyped(dtypes), mix=self.mix.retyped(dtypes))


class SafeAttention(Attention):
    """Where the softmax would be NaN it is zero, as in PyTorch."""


Body = LoopNest | Contraction | Attention


def _key_text(body: Body) -> str:
    """What a key is the hash of. Logs and schedules store keys, so for a task that could be
    written before, this text must not change."""
    if isinstance(body, Attention):
        # The scores are multiplied in the type of the mix.
        scores = _key_text(replace(body.scores, dtype=_own_type(body.scores.right)))
        return f"{type(body).__name__}(scores={scores}, mix={_key_text(body.mix)})"
    first, *others = body.stores
    if isinstance(body, LoopNest):
        text = f"LoopNest(axes={body.axes}, value={first.value}, store={first.index})"
    else:
        axes = f"batch={body.batch}, rows={body.rows}, column={body.column}, depth={body.depth}"
        values = f"left={body.left}, right={body.right}, epilogue={first.value}"
        text = f"Contraction({axes}, {values}, store={first.index})"
        if body.dtype != _own_type(body.right):
            text += body.dtype
    return f"{text}{first.guard}{others}" if others or first.guard != TRUE else text


def _own_type(operand: Node) -> str:
    return operand.dtype if isinstance(operand, Load) else ""


@dataclass(frozen=True)
class Task:
    """Equal tasks compute the same thing, so they are tuned once."""

    body: Body
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    """One for each store of the body."""
    name: str = field(compare=False)

    @cached_property
    def key(self) -> str:
        outputs = ", ".join(map(repr, self.outputs))
        text = f"({_key_text(self.body)}, {self.inputs}, {outputs})"
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in (*self.inputs, *self.outputs)}

    @property
    def flops(self) -> int:
        return self.body.flops

    @property
    def touched_bytes(self) -> int:
        return loaded_bytes(*self.body.expressions) + stored_bytes(self.body.stores)

    @property
    def contractions(self) -> tuple[Contraction, ...]:
        if isinstance(self.body, Attention):
            return self.body.scores, self.body.mix
        return (self.body,) if isinstance(self.body, Contraction) else ()

    @property
    def precision(self) -> str:
        """The type that it multiplies in."""
        return self.contractions[-1].dtype if self.contractions else "float32"

    @property
    def operands(self) -> list[str]:
        """The float buffers that its contractions' operands load."""
        sides = (side for body in self.contractions for side in (body.left, body.right))
        names = dict.fromkeys(load.buffer for load in find_in(sides, Load))
        return [b.name for b in self.inputs if b.name in names and kind_of(b.dtype) == "float32"]

    def is_constant(self, value: Node) -> bool:
        """Whether it can be computed once, at export."""
        return all(self.buffers[load.buffer].constant for load in value.find(Load))

    def retyped(self, dtypes: Mapping[str, str], precision: str | None = None) -> "Task":
        """With these buffers in these types, and multiplying in `precision`."""
        inputs, outputs = (
            tuple(replace(buffer, dtype=dtypes.get(buffer.name, buffer.dtype)) for buffer in group)
            for group in (self.inputs, self.outputs)
        )
        body = self.body.retyped(dtypes)
        if precision and isinstance(body, Contraction):
            body = replace(body, dtype=precision)
        elif precision and isinstance(body, Attention):
            scores, mix = (replace(part, dtype=precision) for part in (body.scores, body.mix))
            body = replace(body, scores=scores, mix=mix)
        return Task(body, inputs, outputs, self.name)
