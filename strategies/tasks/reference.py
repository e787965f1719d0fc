"""What a task computes, in NumPy and float64: no schedule, no TVM and no LLVM take part."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array, kind_of, stored_as
from strategies.tasks.expression import (
    TRUE,
    Accumulator,
    Const,
    Load,
    Lookup,
    Op,
    Reduce,
    Within,
    find_in,
)
from strategies.tasks.index import (
    Axis,
    Clamp,
    Index,
    Quotient,
    Remainder,
    Xor,
    substitute,
    unravel,
    volume,
)
from strategies.tasks.node import Node
from strategies.tasks.task import (
    Attention,
    Body,
    Buffer,
    Contraction,
    LoopNest,
    SafeAttention,
    Store,
    Task,
)


def _erf(x: Array) -> Any:
    from scipy.special import erf  # slow to import, and rarely needed

    return erf(x)


def _divide(a: Array, b: Array) -> Any:
    return a / b if np.result_type(a, b).kind == "f" else (a - np.fmod(a, b)) // b


_SAME_NAME = "exp log log1p sqrt tanh sin cos tan sinh cosh floor ceil trunc abs isnan"
_INVERSES = "asin acos atan asinh acosh atanh"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in f"{_SAME_NAME} {_INVERSES}".split()},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "ne")},
    "div": _divide,
    "mod": np.fmod,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "select": np.where,
    "round": np.rint,
    "pow": np.float_power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _erf,
}
_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@dataclass(frozen=True)
class Arithmetic:
    """By default as exact as NumPy can be. Otherwise, nearer to what the kernels do."""

    floats: type[np.floating[Any]] = np.float64
    round_operand: Callable[[Array], Array] = lambda operand: operand
    """Applied to what a contraction multiplies."""


EXACT = Arithmetic()
Needed = Mapping[str, Array] | None
"""Marks the elements of each output that must be right, if those are not all."""
_SCORES_AT_ONCE = 1 << 21


def _masks(value: Node) -> bool:
    """A mask's constant swallows a score, or overflows, in fp32 where it would not in float64."""
    return value.kind == "float32" and any(abs(c.value) > 1e6 for c in value.find(Const))


class Grid:
    """Evaluates expressions at all points at once; each axis is one NumPy dimension."""

    def __init__(self, axes: Sequence[Axis], arrays: Mapping[str, Array], floats: Any) -> None:
        self.types = {"float32": floats, "int64": np.int64, "bool": np.bool_}
        self.axes = [axis for axis in dict.fromkeys(axes) if axis.extent > 1]
        self.arrays = arrays
        self.known: dict[Node, Any] = {}

    def given(self, values: dict[Node, Any]) -> "Grid":
        """The same points and buffers, with other values for some nodes."""
        grid = Grid(self.axes, self.arrays, self.types["float32"])
        grid.known |= values
        return grid

    def shape(self, axes: Sequence[Axis]) -> list[int]:
        return [axis.extent if axis in axes else 1 for axis in self.axes]

    def __getitem__(self, node: Node) -> Any:
        if node not in self.known:
            with np.errstate(all="ignore"):
                self.known[node] = np.asarray(self._compute(node), self.types[node.kind])
        return self.known[node]

    def _compute(self, node: Node) -> Any:
        match node:
            case Const(value):
                return value
            case Axis(extent=extent):
                return np.arange(extent).reshape(self.shape([node]))
            case Index(terms, offset):
                return sum((self[atom] * step for atom, step in reversed(terms)), offset)
            case Quotient(operand, divisor):
                return self[operand] // divisor
            case Remainder(operand, divisor):
                return self[operand] % divisor
            case Xor(first, second):
                return self[first] ^ self[second]
            case Clamp(inner, extent) | Lookup(inner, extent):
                return np.clip(self[inner], 0, extent - 1)
            case Within(index, extent):
                return (self[index] >= 0) & (self[index] < extent)
            case Load():
                return self.gather(node)
            case Op("cast", (operand,), dtype):
                via = self[operand].astype(self.types[kind_of(dtype)])
                return via if dtype == "float32" else via.astype(DTYPES[dtype].numpy)
            case Op("add" | "sub" | "mul" as name, args) if _masks(node):
                return stored_as(np.asarray(FUNCTIONS[name](*(self[a] for a in args))), "float32")
            case Op(name, args):
                return FUNCTIONS[name](*(self[arg] for arg in args))
            case Reduce(combine, axes, body):
                shape = np.broadcast_shapes(self[body].shape, self.shape(axes))
                values = np.broadcast_to(self[body], shape)
                over = tuple(self.axes.index(axis) for axis in axes if axis.extent > 1)
                summed_as = np.float64 if node.kind == "float32" else None
                return _COMBINERS[combine].reduce(values, over, summed_as, keepdims=True)
        raise TypeError(f"cannot evaluate {node}")

    def gather(self, load: Load) -> Any:
        """The loaded elements in their stored type; a view of the buffer where they are one."""
        flat = self.arrays[load.buffer]
        if load.guard == TRUE:
            view = self.view(flat, load.index)
            return flat[self[load.index]] if view is None else view
        guard = self[load.guard]
        return np.where(guard, flat[np.where(guard, self[load.index], 0)], flat.dtype.type(0))

    def view(self, flat: Array, index: Index) -> Array | None:
        axes = [atom for atom in index.children if isinstance(atom, Axis)]
        if len(axes) < len(index.terms) or index.low < 0 or index.high >= flat.size:
            return None
        strides = [index.step(axis) * flat.itemsize for axis in self.axes]
        return as_strided(flat[index.offset :], self.shape(axes), strides)

    def scatter(self, values: Array, store: Store, size: int) -> Array:
        """A buffer of that size, with the values where the store puts them and zeros elsewhere."""
        output = np.zeros(size, values.dtype)
        if store.guard != TRUE:
            guard, index, values = np.broadcast_arrays(self[store.guard], self[store.index], values)
            output[index[guard]] = values[guard]
        elif (view := self.view(output, store.index)) is not None:
            view[...] = values
        else:
            output[self[store.index]] = values
        return output


def constant_value(value: Node) -> float:
    """Of an expression with neither loads nor axes."""
    return float(Grid([], {}, np.float64)[value])


def _operand(
    operand: Node, groups: Sequence[Sequence[Axis]], arrays: Mapping[str, Array], how: Arithmetic
) -> Array:
    grid = Grid([axis for group in groups for axis in group], arrays, how.floats)
    if isinstance(operand, Load):
        # Before a convolution's image is unfolded, there is less to convert.
        flat = how.round_operand(arrays[operand.buffer]).astype(how.floats, copy=False)
        grid.arrays = {**arrays, operand.buffer: flat}
        values = grid.gather(operand)
    else:
        values = how.round_operand(grid[operand]).astype(how.floats, copy=False)
    dense = np.broadcast_to(values, grid.shape(grid.axes))
    return np.ascontiguousarray(dense).reshape([volume(group) for group in groups])


def working_bytes(body: Body) -> int:
    """Roughly what `evaluate` holds at once: two float64 copies of its largest array."""
    if isinstance(body, Attention):
        batch, rows, keys, depth = body.scores.sizes
        return 16 * batch * (rows + keys) * (depth + body.mix.column.extent)
    if isinstance(body, LoopNest):
        summed = max((volume(reduction.axes) for reduction in body.reductions), default=1)
        return 16 * max(volume(body.axes), volume(body.rows) * summed)
    batch, rows, columns, depth = body.sizes
    return 16 * batch * max(rows * depth, depth * columns, rows * columns)


@dataclass(frozen=True)
class Evaluation:
    """A task whose products are worked out. What is left are its stores."""

    grid: Grid
    stores: tuple[Store, ...]
    attention_peak: Array | None = None

    @staticmethod
    def of(
        body: Body, arrays: Mapping[str, Array], how: Arithmetic = EXACT, needed: Needed = None
    ) -> "Evaluation":
        if isinstance(body, LoopNest):
            reduced = [axis for reduction in body.reductions for axis in reduction.axes]
            grid = Grid([*body.axes, *reduced], arrays, how.floats)
            return Evaluation(grid, body.stores)
        if isinstance(body, Attention):
            return _attention(body, arrays, how, needed)
        return _product(body, arrays, how)

    @property
    def softmax_peaks(self) -> list[Array]:
        """For each softmax in the task, the largest score of the row at each point."""
        if self.attention_peak is not None:
            return [self.attention_peak]
        exponentials = [
            op for op in find_in((store.value for store in self.stores), Op) if op.name == "exp"
        ]
        reductions = {reduction for op in exponentials for reduction in op.find(Reduce)}
        return [self.grid[reduction] for reduction in reductions if reduction.combine == "max"]

    def stored(self, buffer: Buffer, values: Array | None = None) -> Array:
        """One output, or other values laid out like it. A plain copy keeps its type."""
        store = next(store for store in self.stores if store.buffer == buffer.name)
        if values is None:
            value = store.value
            values = self.grid.gather(value) if isinstance(value, Load) else self.grid[value]
        return self.grid.scatter(np.asarray(values), store, buffer.size)


def _right_operand(body: Contraction, arrays: Mapping[str, Array], how: Arithmetic) -> Array:
    return _operand(body.right, (body.batch, body.depth, (body.column,)), arrays, how)


def _product(body: Contraction, arrays: Mapping[str, Array], how: Arithmetic) -> Evaluation:
    left = _operand(body.left, (body.batch, body.rows, body.depth), arrays, how)
    right = _right_operand(body, arrays, how)
    grid = Grid(body.axes, arrays, how.floats)
    with np.errstate(all="ignore"):
        grid.known[Accumulator()] = (left @ right).reshape(grid.shape(grid.axes))
    return Evaluation(grid, body.stores)


def _slices(extent: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, extent)) for first in range(0, extent, step)]


def _scores(scores: Contraction, products: Array, part: tuple[slice, slice], grid: Grid) -> Array:
    """Of that part of the batch and the rows."""
    (value,) = scores.values
    axes = []
    for name, whole, taken in zip(
        ("batch", "rows"), (scores.batch, scores.rows), part, strict=True
    ):
        axes.append(some := Axis(f"some {name}", taken.stop - taken.start))
        value = substitute(value, unravel(some.index + taken.start, whole))
    grid = Grid([*axes, scores.column], grid.arrays, grid.types["float32"])
    shape = grid.shape(grid.axes)
    grid.known[Accumulator()] = products.reshape(shape)
    return np.broadcast_to(grid[value], shape).reshape(products.shape)


def _attention(
    body: Attention, arrays: Mapping[str, Array], how: Arithmetic, needed: Needed
) -> Evaluation:
    """A part of the scores at a time, on all cores."""
    scores, mix, grid = body.scores, body.mix, Grid(body.mix.axes, arrays, how.floats)
    batch, rows, columns, key_count = mix.sizes
    queries = _operand(scores.left, (scores.batch, scores.rows, scores.depth), arrays, how)
    keys, values = _right_operand(scores, arrays, how), _right_operand(mix, arrays, how)
    mixed, peaks = (np.zeros((batch, rows, n), how.floats) for n in (columns, 1))

    def work_out(part: tuple[slice, slice]) -> None:
        with np.errstate(all="ignore"):
            logits = _scores(scores, queries[part] @ keys[part[0]], part, grid)
            peaks[part] = logits.max(axis=2, keepdims=True)
            weights = logits - peaks[part]
            totals = np.exp(weights, out=weights).sum(axis=2, keepdims=True)
            weights /= totals
            if isinstance(body, SafeAttention):
                weights[np.isnan(totals[..., 0])] = 0
            mixed[part] = weights @ values[part[0]]

    row_step = max(_SCORES_AT_ONCE // key_count, 1)
    parts = list(product(_slices(batch, max(row_step // rows, 1)), _slices(rows, row_step)))
    if needed:
        marks = Grid(mix.axes, needed, how.floats)
        wanted = reduce(np.logical_or, (marks.gather(store.place) for store in mix.stores))
        wanted = np.broadcast_to(wanted, grid.shape(grid.axes)).reshape(mixed.shape)
        parts = [part for part in parts if wanted[part].any()]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(work_out, parts))
    grid.known[Accumulator()] = mixed.reshape(grid.shape(grid.axes))
    return Evaluation(grid, mix.stores, peaks.reshape(grid.shape([*mix.batch, *mix.rows])))


def evaluate(body: Body, arrays: Mapping[str, Array], how: Arithmetic = EXACT) -> Array:
    """The flat result of a body whose one store fills its buffer, from flat inputs."""
    (store,) = body.stores
    buffer = Buffer(store.buffer, store.dtype, volume(body.axes))
    return Evaluation.of(body, arrays, how).stored(buffer)


def outputs_of(
    task: Task, arrays: Mapping[str, Array], how: Arithmetic = EXACT
) -> dict[str, Array]:
    """Flat and unrounded, with zeros where the task writes nothing."""
    evaluation = Evaluation.of(task.body, arrays, how)
    return {buffer.name: evaluation.stored(buffer) for buffer in task.outputs}


def written_part(task: Task, buffer: Buffer) -> Array | None:
    """Marks the elements of an output that the task writes; None if it writes them all."""
    evaluation = Evaluation(Grid(task.body.axes, {}, np.float32), task.body.stores)
    is_guarded = any(s.guard != TRUE for s in task.body.stores if s.buffer == buffer.name)
    if not is_guarded and volume(task.body.axes) == buffer.size:
        return None
    written = evaluation.stored(buffer, np.array(True))
    return None if written.all() else written
