"""What a task computes, in NumPy and float64: no schedule, no TVM and no LLVM take part."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from strategies.tasks.dtypes import DTYPES, Array, kind_of
from strategies.tasks.expression import TRUE, Accumulator, Const, Load, Lookup, Op, Reduce, Within
from strategies.tasks.index import Axis, Clamp, Index, Quotient, Remainder, Xor, volume
from strategies.tasks.node import Node
from strategies.tasks.task import Attention, Body, LoopNest, SafeAttention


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
_PRECISE = {"float32": np.float64, "int64": np.int64, "bool": np.bool_}


class _Grid:
    """Evaluates expressions at all points at once; each axis is one NumPy dimension."""

    def __init__(self, axes: Sequence[Axis], arrays: Mapping[str, Array]) -> None:
        self.axes = [axis for axis in dict.fromkeys(axes) if axis.extent > 1]
        self.arrays = arrays
        self.known: dict[Node, Any] = {}

    def shape(self, axes: Sequence[Axis]) -> list[int]:
        return [axis.extent if axis in axes else 1 for axis in self.axes]

    def __getitem__(self, node: Node) -> Any:
        if node not in self.known:
            with np.errstate(all="ignore"):
                self.known[node] = np.asarray(self._compute(node), _PRECISE[node.kind])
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
                via = self[operand].astype(_PRECISE[kind_of(dtype)])
                return via if dtype == "float32" else via.astype(DTYPES[dtype])
            case Op(name, args):
                return FUNCTIONS[name](*(self[arg] for arg in args))
            case Reduce(combine, axes, body):
                terms = self[body] + np.zeros(self.shape(axes), self[body].dtype)
                over = tuple(self.axes.index(axis) for axis in axes if axis.extent > 1)
                return _COMBINERS[combine].reduce(terms, over, keepdims=True)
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

    def scatter(self, value: Any, store: Index, axes: Sequence[Axis]) -> Array:
        output = np.empty(volume(axes), value.dtype)
        view = self.view(output, store)
        if view is None:
            output[self[store]] = value
        else:
            view[...] = value
        return output


def _operand(load: Load, groups: Sequence[Sequence[Axis]], arrays: Mapping[str, Array]) -> Array:
    grid = _Grid([axis for group in groups for axis in group], arrays)
    dense = np.broadcast_to(grid.gather(load), grid.shape(grid.axes))
    return dense.astype(np.float64, order="C").reshape([volume(group) for group in groups])


def working_bytes(body: Body) -> int:
    """Roughly what `evaluate` holds at once: two float64 copies of its largest array."""
    if isinstance(body, Attention):
        return working_bytes(body.scores)
    if isinstance(body, LoopNest):
        summed = max((volume(reduction.axes) for reduction in body.value.find(Reduce)), default=1)
        return 16 * max(volume(body.axes), volume(body.rows) * summed)
    batch, rows, columns, depth = body.sizes
    return 16 * batch * max(rows * depth, depth * columns, rows * columns)


def evaluate(body: Body, arrays: Mapping[str, Array]) -> Array:
    """The flat output, from flat inputs. A plain copy keeps its type; all else is widened."""
    if isinstance(body, LoopNest):
        reduced = [axis for reduction in body.value.find(Reduce) for axis in reduction.axes]
        grid = _Grid([*body.axes, *reduced], arrays)
        value = grid.gather(body.value) if isinstance(body.value, Load) else grid[body.value]
        return grid.scatter(value, body.store, body.axes)
    if isinstance(body, Attention):
        scores = evaluate(body.scores, arrays).reshape(-1, body.scores.column.extent)
        with np.errstate(invalid="ignore"):
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        if isinstance(body, SafeAttention):
            weights[np.isnan(weights)] = 0
        return evaluate(body.mix, {**arrays, body.mix.left.buffer: weights.ravel()})
    left = _operand(body.left, (body.batch, body.rows, body.depth), arrays)
    right = _operand(body.right, (body.batch, body.depth, (body.column,)), arrays)
    grid = _Grid([*body.batch, *body.rows, body.column], arrays)
    grid.known[Accumulator()] = (left @ right).reshape(grid.shape(grid.axes))
    return grid.scatter(grid[body.epilogue], body.store, grid.axes)
