"""The graph while it is being built: tensors defined by expressions over other tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import count, pairwise

from strategies.tasks.dtypes import Array, kind_of
from strategies.tasks.expression import Accumulator, Const, Lookup, Op, Reduce, cast
from strategies.tasks.index import Axis, Index, as_index, dense_strides, dot, substitute
from strategies.tasks.node import Node, Rewrite
from strategies.tasks.task import Contraction
from tuner.frontend.graph import Origin

_serial = count()


def fresh_axes(shape: Sequence[int]) -> tuple[Axis, ...]:
    """Axes whose names no other axis has, and which sort in the order they were made."""
    return tuple(Axis(f"i{next(_serial):09}", int(extent)) for extent in shape)


class Storage(Enum):
    """Where a tensor that is defined by an expression gets computed."""

    AS_FUSION_DECIDES = auto()
    """In a reader's kernel or in memory. A view is never computed: reads go through it."""
    OWN_COPY = auto()
    """The same, even if it is a view. That is how a layout is changed."""
    IN_MEMORY = auto()
    """Once, so that all its readers see the very same values. It must be no view."""
    IN_EACH_READER = auto()
    """Wherever it is read, even in a contraction's operand. It must have no reduction."""


@dataclass(frozen=True)
class Home:
    """Where a tensor lies in memory."""

    buffer: "Tensor"
    """The tensor whose buffer it is: itself, or a larger one that it is a view into."""
    position: Index
    """Of its element there, in its own axes."""


@dataclass(frozen=True)
class Parts:
    """What a concatenation is made of."""

    tensors: tuple["Tensor", ...]
    axis: int


@dataclass(eq=False)
class Tensor:
    """An input of the model, a constant (`data`), or the result of an operator (`value`)."""

    axes: tuple[Axis, ...]
    dtype: str
    operator: str
    value: Node | Contraction | None = None
    data: Array | None = None
    strides: tuple[int, ...] = ()
    """How it lies in memory, should it get there; row-major unless given."""
    name: str | None = None
    """Set for the model's inputs and outputs."""
    origin: Origin | None = None
    """The front end sets it, once it knows which node of the model this belongs to."""
    storage: Storage = Storage.AS_FUSION_DECIDES
    parts: Parts | None = None
    home: Home | None = None
    """Set if it lies within another tensor. Fusion goes by `strides` all the same."""
    serial: int = field(default_factory=lambda: next(_serial))

    def __post_init__(self) -> None:
        self.strides = self.strides or dense_strides(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def own_coordinates(self) -> tuple[Index, ...]:
        return tuple(axis.index for axis in self.axes)

    @property
    def place(self) -> Home:
        return self.home or Home(self, dot(self.own_coordinates, self.strides))

    @property
    def must_reach_memory(self) -> bool:
        """An output of the model does, and so does what is placed within another tensor."""
        is_placed = self.name is not None or self.home is not None
        return is_placed or self.storage is Storage.IN_MEMORY

    def position_in_buffer(self, coordinates: Sequence[Index]) -> Index:
        if self.home is None:
            return dot(coordinates, self.strides)
        return substitute(self.home.position, dict(zip(self.axes, coordinates, strict=True)))

    @property
    def is_seen_through(self) -> bool:
        """Whether reading it means evaluating its expression."""
        if not isinstance(self.value, Node) or self.storage is Storage.OWN_COPY:
            return False
        is_trivial = isinstance(self.value, Const) or is_view(self.value)
        return is_trivial or self.storage is Storage.IN_EACH_READER

    def value_at(self, coordinates: Sequence[Index]) -> Node:
        assert isinstance(self.value, Node)
        return substitute(self.value, dict(zip(self.axes, coordinates, strict=True)))

    def read(self, coordinates: Sequence[Index]) -> Node:
        """One element. Reshapes, transposes, slices and zero padding cost nothing: the read
        goes straight to what they were made from."""
        if self.data is not None and self.data.size == 1:
            return Const(self.data.astype(kind_of(self.dtype)).item(), kind_of(self.dtype))
        if self.is_seen_through:
            return self.value_at(coordinates)
        return Read(self, tuple(coordinates))

    def __repr__(self) -> str:
        return f"tensor{self.serial}"


@dataclass(frozen=True)
class Read(Node):
    tensor: Tensor
    coordinates: tuple[Index, ...]

    @property
    def kind(self) -> str:
        return kind_of(self.tensor.dtype)

    @property
    def children(self) -> tuple[Node, ...]:
        return self.coordinates

    def map_children(self, rewrite: Rewrite) -> Node:
        return replace(self, coordinates=tuple(as_index(rewrite(c)) for c in self.coordinates))

    @property
    def position(self) -> Index:
        return dot(self.coordinates, self.tensor.strides)

    @property
    def position_in_buffer(self) -> Index:
        return self.tensor.position_in_buffer(self.coordinates)

    @property
    def stays_inside(self) -> bool:
        """Whether it is within its tensor even where no condition guards it."""
        sides = zip(self.coordinates, self.tensor.shape, strict=True)
        return all(index.low >= 0 and index.high < extent for index, extent in sides)


def _is_on_position(condition: Node) -> bool:
    if isinstance(condition, Read | Accumulator | Reduce):
        return False
    return isinstance(condition, Index) or all(map(_is_on_position, condition.children))


def selects_by_position(value: Node) -> bool:
    """Whether `value` is a select like a padding's or a concatenation's, whose sides may be read
    only where they are chosen. A position that a Gather looks up is still a position."""
    return isinstance(value, Op) and value.name == "select" and _is_on_position(value.args[0])


def is_looked_up(tensor: Tensor, value: Node) -> bool:
    """Whether the tensor's elements serve as coordinates in `value`."""
    return any(read.tensor is tensor for lookup in value.find(Lookup) for read in lookup.find(Read))


def is_view(value: Node) -> bool:
    """Whether `value` only picks an element of one tensor by position, or else zero."""
    if selects_by_position(value):
        condition, inside, outside = value.children
        return outside == Const(0, value.kind) and not condition.find(Read) and is_view(inside)
    return isinstance(value, Read) and len(value.find(Read)) == 1


def reads_of(value: Node | Contraction | None) -> list[Read]:
    if isinstance(value, Contraction):
        return value.left.find(Read) + value.right.find(Read)
    return value.find(Read) if value else []


def strides_in_order(axes: Sequence[Axis], order: Sequence[Axis]) -> tuple[int, ...]:
    """The strides of `axes` when memory runs through `order`, slowest first."""
    strides = dict(zip(order, dense_strides([axis.extent for axis in order]), strict=True))
    return tuple(strides[axis] for axis in axes)


def inherited_strides(axes: Sequence[Axis], value: Node) -> tuple[int, ...]:
    """The layout of the largest input, which is how NHWC spreads from the convolutions."""
    reads = [read for read in value.find(Read) if read.tensor.data is None]
    if not reads:
        return strides_in_order(axes, axes)
    leading = max(reads, key=lambda read: read.tensor.size)
    slowness = dict.fromkeys(axes, math.inf)
    for coordinate, stride in zip(leading.coordinates, leading.tensor.strides, strict=True):
        for axis in coordinate.find(Axis):
            slowness[axis] = min(slowness.get(axis, math.inf), stride)
    # An axis that the input does not depend on stays just inside the one before it.
    for before, axis in pairwise(axes):
        if slowness[axis] == math.inf:
            slowness[axis] = slowness[before]
    return strides_in_order(axes, sorted(axes, key=lambda axis: -slowness[axis]))


def computed(axes: tuple[Axis, ...], dtype: str, operator: str, value: Node) -> Tensor:
    # Integers wrap at their own width. Floats stay in fp32 until they are stored.
    if kind_of(dtype) == "int64" and isinstance(value, Op | Reduce) and not is_view(value):
        value = cast(value, dtype)
    return Tensor(axes, dtype, operator, value, strides=inherited_strides(axes, value))
