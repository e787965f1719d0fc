"""Decides which tensors reach memory; all others are computed inside their consumer's kernel."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from strategies.tasks.expression import Accumulator, Op, Reduce, free_axes
from strategies.tasks.index import Axis, Index, dot, ravel, substitute, volume
from strategies.tasks.node import Node
from strategies.tasks.sums import divided_axis, with_axis_replaced
from strategies.tasks.task import Contraction
from tuner.frontend.tensors import (
    Read,
    Tensor,
    is_looked_up,
    reads_of,
    selects_by_position,
)

MAX_FUSED_NODES = 600
"""Expressions are trees, so a value used twice doubles; this bounds the growth."""
MAX_EPILOGUE_OPERATORS = 32
CHEAP_OPS = 8
"""So few operations may be repeated for each window that an element falls in."""


@dataclass(eq=False)
class Fused:
    """One kernel's worth of the graph: output[coordinates] = value at each point of `axes`."""

    output: Tensor
    axes: tuple[Axis, ...]
    value: Node
    coordinates: tuple[Index, ...]
    product: Contraction | None = None
    """What `Accumulator` in the value stands for."""
    operators: list[Tensor] = field(default_factory=list)

    @property
    def reads(self) -> list[Read]:
        return reads_of(self.product) + reads_of(self.value)


def _small(value: Node) -> bool:
    """A reduction counts once, since a kernel makes it once however often an activation uses it."""
    reductions, pending = set[Node](), [value]
    for _ in range(MAX_FUSED_NODES):
        node = pending.pop()
        if not isinstance(node, Reduce):
            pending += node.children
        elif node not in reductions:
            reductions.add(node)
            pending.append(node.body)
        if not pending:
            return True
    return False


def reachable(outputs: Iterable[Tensor]) -> list[Tensor]:
    """What the outputs depend on, producers first."""
    seen, pending = set(outputs), list(outputs)
    while pending:
        for read in reads_of(pending.pop().value):
            if read.tensor not in seen:
                seen.add(read.tensor)
                pending.append(read.tensor)
    return sorted(seen, key=lambda tensor: tensor.serial)


def _follow(
    consumer: Tensor, members: dict[Tensor, tuple[tuple[Index, ...], Node]]
) -> tuple[tuple[Index, ...], Node] | None:
    """The consumer's coordinates and value at the element that the members are at, if each
    of its elements needs just that one of theirs."""
    value = consumer.value
    if not isinstance(value, Node) or value.find(Reduce):
        return None
    # An epilogue's loads start before the sums are there, so no address may depend on those.
    if any(is_looked_up(member, value) for member in members):
        return None
    first = next(read for read in value.find(Read) if read.tensor in members)
    position = dot(members[first.tensor][0], first.tensor.strides)
    steps = [first.position.step(axis) for axis in consumer.axes]
    pairs = list(zip(steps, consumer.shape, strict=True))
    if consumer.size != first.tensor.size or any(step <= 0 and n > 1 for step, n in pairs):
        return None
    coordinates = tuple(position // max(step, 1) % extent for step, extent in pairs)
    value = consumer.value_at(coordinates)
    own = {read for read in value.find(Read) if read.tensor in members}
    if any(read.position != dot(members[read.tensor][0], read.tensor.strides) for read in own):
        return None
    value = value.transform(
        lambda n: members[n.tensor][1] if isinstance(n, Read) and n in own else n
    )
    return (coordinates, value) if _small(value) else None


def _with_epilogue(head: Tensor, consumers: dict[Tensor, set[Tensor]], taken: set[Tensor]) -> Fused:
    """A contraction with as many element-wise consumers as leave one result."""
    members: dict[Tensor, tuple[tuple[Index, ...], Node]] = {
        head: (head.own_coordinates, Accumulator())
    }
    waiting, longest = set(consumers[head]), 1
    while (
        waiting
        and not list(members)[-1].must_reach_memory
        and len(members) < MAX_EPILOGUE_OPERATORS
    ):
        consumer = min(waiting, key=lambda tensor: tensor.serial)
        followed = None if consumer in taken else _follow(consumer, members)
        if followed is None:
            break
        members[consumer] = followed
        waiting.remove(consumer)
        if not waiting:
            longest = len(members)
        waiting |= consumers[consumer]
    operators = list(members)[:longest]
    output = operators[-1]
    coordinates, value = members[output]
    assert isinstance(head.value, Contraction)
    return Fused(output, head.axes, value, coordinates, head.value, operators)


def _inlined(producer: Tensor, into: Fused) -> Node | None:
    """The kernel's value with the producer computed in place, unless that repeats real work."""
    assert isinstance(producer.value, Node)
    if any(read.tensor is producer for read in reads_of(into.product)):
        return None
    reads = [read for read in into.value.find(Read) if read.tensor is producer]
    repeated = any(volume(read.find(Axis)) > producer.size for read in reads)
    reduces = bool(producer.value.find(Reduce))
    if (repeated and (reduces or len(producer.value.find(Op)) > CHEAP_OPS)) or (
        reduces and (into.product or is_looked_up(producer, into.value))
    ):
        return None
    value = into.value.transform(
        lambda n: (
            producer.value_at(n.coordinates) if isinstance(n, Read) and n.tensor is producer else n
        )
    )
    if not _small(value):
        return None
    rows = {frozenset(free_axes(reduction)) for reduction in value.find(Reduce)}
    if len(rows) > 1 or any(not axes <= set(into.axes) for axes in rows):
        return None
    # Under a condition on position, a reduction could no longer guard its own loads alike.
    conditional = any(selects_by_position(op) and op.find(Reduce) for op in value.find(Op))
    return None if reduces and conditional else value


def _sources(reads: Iterable[Read], size: int) -> set[Tensor]:
    """The tensors of that size that are read, and those that they come from with no product."""
    found, pending = set[Tensor](), list(reads)
    while pending:
        tensor = pending.pop().tensor
        if tensor.size == size and tensor not in found:
            found.add(tensor)
            pending += reads_of(tensor.value) if isinstance(tensor.value, Node) else []
    return found


def _normalises(producer: Tensor, kernel: Fused) -> bool:
    """Whether the producer sums up the very elements that the kernel works on."""
    points = volume(kernel.axes)
    return bool(_sources(reads_of(producer.value), points) & _sources(kernel.reads, points))


def _by_groups(kernel: Fused, producer: Tensor) -> Fused:
    """The kernel, with an axis for the producer's rows where those are groups of its points. In a
    group norm, the channels become the groups and the channels of a group."""
    if kernel.product or not isinstance(producer.value, Reduce):
        return kernel
    reads = [read for read in kernel.reads if read.tensor is producer]
    divided = divided_axis(reads, kernel.axes)
    if divided is None or not _normalises(producer, kernel):
        return kernel
    axis, factors = divided
    point = {axis: ravel(factors)}
    grouped = replace(
        kernel,
        axes=with_axis_replaced(kernel.axes, axis, factors),
        value=substitute(kernel.value, point),
        coordinates=tuple(substitute(each, point) for each in kernel.coordinates),
    )
    return _by_groups(grouped, producer)


def _absorb(kernel: Fused, producer: Tensor) -> bool:
    """Has the kernel compute the producer in place, and returns whether that could be done."""
    grouped = _by_groups(kernel, producer)
    if (value := _inlined(producer, grouped)) is None:
        return False
    kernel.axes, kernel.coordinates, kernel.value = grouped.axes, grouped.coordinates, value
    kernel.operators.append(producer)
    return True


def _alone(tensor: Tensor) -> Fused:
    assert isinstance(tensor.value, Node)
    order = sorted(zip(tensor.strides, tensor.axes, strict=True), key=lambda pair: -pair[0])
    axes = tuple(axis for _, axis in order)
    return Fused(tensor, axes, tensor.value, tensor.own_coordinates, None, [tensor])


def fuse(needed: Iterable[Tensor], assembled: Collection[Tensor] = ()) -> list[Fused]:
    """The kernels that compute the `needed` tensors, which come producers first, in an order in
    which they can run. Those in `assembled` are there once their parts are."""
    tensors = [t for t in needed if t.value is not None and t not in assembled]
    consumers: dict[Tensor, set[Tensor]] = defaultdict(set)
    for tensor in tensors:
        for read in reads_of(tensor.value):
            consumers[read.tensor].add(tensor)

    contractions, taken = {}, set[Tensor]()
    for head in tensors:
        if isinstance(head.value, Contraction):
            fused = _with_epilogue(head, consumers, taken)
            contractions[fused.output] = fused
            taken.update(fused.operators)

    kernels, users = [], defaultdict[Tensor, set[Fused]](set)
    for tensor in reversed(tensors):
        if tensor in contractions:
            kernel = contractions[tensor]
        elif tensor in taken:
            continue
        elif tensor.must_reach_memory or len(users[tensor]) != 1:
            kernel = _alone(tensor)
        else:
            (reader,) = users[tensor]
            kernel = reader if _absorb(reader, tensor) else _alone(tensor)
        if kernel.output is tensor:
            kernels.append(kernel)
        for read in kernel.reads:
            users[read.tensor].add(kernel)
    return kernels[::-1]
