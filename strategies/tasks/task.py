"""A task: what one fused group of operators computes, whatever the schedule."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from strategies.tasks.dtypes import bytes_of
from strategies.tasks.expression import Accumulator, Load, Op, Reduce, apply, free_axes
from strategies.tasks.index import Axis, Index, volume
from strategies.tasks.node import Node

OUTPUT = "out"
LoadRewrite = Callable[[Load], Load]


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: str
    size: int
    constant: bool = False

    @property
    def bytes(self) -> int:
        return int(bytes_of(self.size, self.dtype))


def _with_loads(tree: Node, rewrite: LoadRewrite) -> Node:
    return tree.transform(lambda node: rewrite(node) if isinstance(node, Load) else node)


def loaded_bytes(*trees: Node) -> int:
    """About how many distinct bytes the loads in `trees` touch."""
    by_buffer: dict[str, int] = {}
    for load in (load for tree in trees for load in tree.find(Load)):
        elements = min(volume(load.index.find(Axis)), load.index.high - max(load.index.low, 0) + 1)
        by_buffer[load.buffer] = max(by_buffer.get(load.buffer, 0), bytes_of(elements, load.dtype))
    return sum(by_buffer.values())


@dataclass(frozen=True)
class LoopNest:
    """output[store] = value, at each point of `axes`.

    All reductions in `value` depend on the same axes, the nest's rows.
    """

    axes: tuple[Axis, ...]
    value: Node
    store: Index

    @property
    def rows(self) -> tuple[Axis, ...]:
        reductions = self.value.find(Reduce)
        used = {axis for reduction in reductions for axis in free_axes(reduction)}
        return tuple(axis for axis in self.axes if axis in used or not reductions)

    @property
    def columns(self) -> tuple[Axis, ...]:
        rows = self.rows
        return tuple(axis for axis in self.axes if axis not in rows and axis.extent > 1)

    def as_loop_nest(self) -> "LoopNest":
        return self

    def with_loads(self, rewrite: LoadRewrite) -> "LoopNest":
        return replace(self, value=_with_loads(self.value, rewrite))

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value,)

    @property
    def flops(self) -> int:
        summed = sum(volume(reduction.axes) for reduction in self.value.find(Reduce))
        return volume(self.rows) * summed + volume(self.axes) * len(self.value.find(Op))


@dataclass(frozen=True)
class Contraction:
    """output[store] = epilogue(sum over depth of left * right): a convolution or a matmul.

    `left` depends on batch, rows and depth; `right` on batch, depth and the column.
    """

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    column: Axis
    depth: tuple[Axis, ...]
    left: Load
    right: Load
    epilogue: Node
    store: Index

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """(batch, rows, columns, depth)"""
        return volume(self.batch), volume(self.rows), self.column.extent, volume(self.depth)

    @property
    def flops(self) -> int:
        return 2 * volume((*self.batch, *self.rows, self.column, *self.depth))

    def finished_from(self, total: Node) -> LoopNest:
        """The epilogue alone, given the sum."""
        value = self.epilogue.transform(lambda node: total if node == Accumulator() else node)
        axes = sorted((*self.batch, *self.rows, self.column), key=lambda a: -self.store.step(a))
        return LoopNest(tuple(axes), value, self.store)

    def as_loop_nest(self) -> LoopNest:
        return self.finished_from(Reduce("add", self.depth, apply("mul", self.left, self.right)))

    def with_loads(self, rewrite: LoadRewrite) -> "Contraction":
        epilogue = _with_loads(self.epilogue, rewrite)
        return replace(self, left=rewrite(self.left), right=rewrite(self.right), epilogue=epilogue)

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.left, self.right, self.epilogue


@dataclass(frozen=True)
class Attention:
    """`mix`, whose left operand is no buffer but the softmax over the columns of `scores`."""

    scores: Contraction
    mix: Contraction

    @property
    def flops(self) -> int:
        return self.scores.flops + self.mix.flops

    def with_loads(self, rewrite: LoadRewrite) -> "Attention":
        return type(self)(self.scores.with_loads(rewrite), self.mix.with_loads(rewrite))

    @property
    def operands(self) -> tuple[Node, ...]:
        return *self.scores.operands, *self.mix.operands[1:]


class SafeAttention(Attention):
    """With zeros for weights that would be NaN, as when all keys are masked."""


Body = LoopNest | Contraction | Attention


@dataclass(frozen=True)
class Task:
    """Equal tasks compute the same thing, so they are tuned once."""

    body: Body
    inputs: tuple[Buffer, ...]
    output: Buffer
    name: str = field(compare=False)

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(repr((self.body, self.inputs, self.output)).encode()).hexdigest()[:24]

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in (*self.inputs, self.output)}

    @property
    def flops(self) -> int:
        return self.body.flops

    @property
    def touched_bytes(self) -> int:
        return loaded_bytes(*self.body.operands) + self.output.bytes

    @property
    def precision(self) -> str:
        """The type that it multiplies in: a kernel may round all its operands to this."""
        return self.contractions[-1].right.dtype if self.contractions else "float32"

    @property
    def operands(self) -> list[str]:
        """The buffers that it multiplies."""
        loads = (load for body in self.contractions for load in (body.left, body.right))
        return list(dict.fromkeys(x.buffer for x in loads if x.buffer in self.buffers))

    @property
    def contractions(self) -> tuple[Contraction, ...]:
        if isinstance(self.body, Attention):
            return self.body.scores, self.body.mix
        return (self.body,) if isinstance(self.body, Contraction) else ()
