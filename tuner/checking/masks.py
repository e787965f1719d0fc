"""Shapes the random data of attention's mask like a real one's.

A kernel that skips removed keys is then checked on both ends of what it walks, and timed on about
the work that it would have in a model.
"""

from collections.abc import Iterator

import numpy as np

from strategies.tasks.dtypes import Array
from strategies.tasks.expression import TRUE, Load, Op, find_in
from strategies.tasks.index import Axis
from strategies.tasks.masks import MIN_KEYS_TO_SKIP, REMOVING_GAP, Mask
from strategies.tasks.node import Node
from strategies.tasks.reference import Grid
from strategies.tasks.task import Attention, Task

_HOLES = 0.25
_REMOVING = {"float32": -1e30, "bfloat16": -1e30, "float16": -6e4}
_MARGIN = 8
"""One part in so many of the keys is removed at an end, or has holes."""


def _added_loads(value: Node) -> Iterator[Load]:
    if isinstance(value, Load) and value.kind == "float32":
        yield value
    elif isinstance(value, Op) and value.name == "add":
        for term in value.args:
            yield from _added_loads(term)


def _switch_values(mask: Mask, load: Load) -> tuple[float, float] | None:
    """If it is a switch, the value that keeps a key and the one that removes it."""
    off, on = (mask.offset_given(load, value) for value in (0, 1))
    if off is None or on is None or not abs(on - off) >= REMOVING_GAP:
        return None
    return (1, 0) if on > off else (0, 1)


def _remove_ends(
    body: Attention, load: Load, values: Array, keeps: float | None, removes: float
) -> None:
    """With `keeps`, it is causal if each query has its own, and most of what it leaves is plain."""
    key, axes = body.scores.column, load.index.find(Axis)
    if key.extent < MIN_KEYS_TO_SKIP or key not in axes or load.guard != TRUE:
        return
    grid = Grid(axes, {}, np.float32)
    end = np.asarray(key.extent - key.extent // _MARGIN)
    queries = [axis for axis in body.scores.rows if axis in axes]
    if queries and keeps is not None:
        end = np.maximum(grid[queries[-1]] + 1 + key.extent - queries[-1].extent, 1)
    places, position, end = np.broadcast_arrays(grid[load.index], grid[key], end)
    first = end // _MARGIN
    if keeps is not None:
        values[places[position <= np.maximum(end - first - _MARGIN, first)]] = keeps
    values[places[(position < first) | (position >= end)]] = removes


def shape_mask(task: Task, inputs: dict[str, Array], random: np.random.Generator) -> None:
    body = task.body
    assert isinstance(body, Attention)
    mask = Mask(body.scores)
    others = {*task.operands, *(load.buffer for load in find_in(body.mix.values, Load))}
    if added := [load for load in _added_loads(mask.score) if load.buffer not in others]:
        load = added[-1]
        values, removes = inputs[load.buffer], _REMOVING[load.dtype]
        values[1:][random.random(values.size - 1) < _HOLES] = removes
        # A constant is mostly a bias, which leaves no key plain.
        _remove_ends(body, load, values, None if task.is_constant(load) else 0, removes)
        return
    for load in mask.score.find(Load):
        if load.buffer not in others and (switch := _switch_values(mask, load)):
            _remove_ends(body, load, inputs[load.buffer], *switch)
