"""Weights: what depends on them alone is computed once, in NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array, stored_as
from strategies.tasks.expression import TRUE, Const, Load, Lookup, apply, both
from strategies.tasks.index import Axis, volume
from strategies.tasks.node import Node
from strategies.tasks.reference import evaluate
from strategies.tasks.task import Buffer, LoopNest
from tuner.frontend.bands import as_band
from tuner.frontend.limits import require_size
from tuner.frontend.tensors import Read, Storage, Tensor, fresh_axes, selects_by_position


def to_loads(value: Node, load_of: Callable[[Read], Load], guard: Node = TRUE) -> Node:
    """`value` with its reads as loads. Those under a condition on position, such as a
    padding's, are guarded by it, since both sides of a select are computed."""
    if selects_by_position(value):
        condition, inside, outside = value.children
        condition = to_loads(condition, load_of, guard)
        chosen = to_loads(inside, load_of, both(guard, condition))
        if isinstance(chosen, Load) and outside == Const(0, value.kind):
            return chosen
        other = to_loads(outside, load_of, both(guard, apply("not", condition)))
        return apply("select", condition, chosen, other)
    if isinstance(value, Read):
        load = load_of(value).map_children(lambda child: to_loads(child, load_of, guard))
        return load.only_if(guard)
    is_safe_lookup = isinstance(value, Lookup) and all(r.stays_inside for r in value.find(Read))
    if is_safe_lookup and guard.find(Load):
        # It would be loaded once for the condition, and then again under it.
        guard = TRUE
    return value.map_children(lambda child: to_loads(child, load_of, guard))


def tabulate(value: Node, axes: Sequence[Axis], dtype: str) -> Array:
    """A constant expression at every point of `axes`, flat and row-major."""
    reads = value.find(Read)
    arrays = {repr(r.tensor): r.tensor.data.ravel() for r in reads if r.tensor.data is not None}
    loads = to_loads(value, lambda read: Load(repr(read.tensor), read.position, read.tensor.dtype))
    nest = LoopNest.filling(Buffer("table", dtype, volume(axes)), axes, loads)
    return stored_as(evaluate(nest, arrays), dtype)


def _as_band(tensor: Tensor, value: Node) -> Tensor | None:
    band = as_band(value, tensor.axes, partial(tabulate, dtype=tensor.dtype))
    if band is None:
        return None
    return replace(tensor, value=band, data=None, parts=None, storage=Storage.IN_EACH_READER)


def constant_tensor(data: Array) -> Tensor:
    tensor = Tensor(fresh_axes(data.shape), data.dtype.name, "constant", data=data)
    return _as_band(tensor, Read(tensor, tensor.own_coordinates)) or tensor


def fold_constant(tensor: Tensor) -> Tensor:
    value = tensor.value
    if not isinstance(value, Node) or any(read.tensor.data is None for read in value.find(Read)):
        return tensor
    if tensor.is_seen_through and not (isinstance(value, Const) and tensor.size == 1):
        return tensor
    if band := _as_band(tensor, value):
        return band
    require_size(tensor.operator, tensor.size, DTYPES[tensor.dtype].bits)
    data = tabulate(value, tensor.axes, tensor.dtype).reshape(tensor.shape)
    return replace(tensor, value=None, parts=None, data=data, strides=())
