"""Seeded inputs that a model could really be given, for its checks and its bundle's self-check."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from hwparams.occupancy import ceil_div
from strategies.tasks.dtypes import Array
from tuner.checking.draws import draw
from tuner.checking.uses import Role
from tuner.errors import InputError
from tuner.frontend.graph import Graph, IndexCheck, Port

MAX_POSITION = 1023
_VOCABULARY = 256
"""A shorter table is not one of tokens."""
_TOKENS_TO_SEE, _MAX_EXAMPLES = 128, 6
_SMALLER: list[Callable[[Array], Array]] = [
    lambda values: np.abs(values) // 2,
    lambda values: values % 2,
    np.zeros_like,
    np.ones_like,
]
"""Tried in turn on the inputs that a computed index comes from, until it is inside its table."""


def failed_index_check(graph: Graph, inputs: Mapping[str, Array]) -> IndexCheck | None:
    """Runs only the steps that the checks need."""
    checked = {str(n): Port(check.buffer, "", (-1,)) for n, check in enumerate(graph.index_checks)}
    needed, steps = {port.buffer for port in checked.values()}, []
    for step in reversed(graph.steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.buffers.values())
            steps.append(step)
    results = replace(graph, outputs=checked, steps=steps[::-1]).evaluate(inputs)
    for check, values in zip(graph.index_checks, results.values(), strict=True):
        if ((values < check.low) | (values > check.high)).any():
            return check
    return None


def _tokens(random: np.random.Generator, check: IndexCheck, size: int, turn: int) -> Array:
    """As in text, most are from the start of the table. The special tokens are there too, or at its
    end, and on those some models give values hundreds of times their usual ones."""
    values = ((check.high + 2) ** random.random(size)).astype(np.int64) - 1
    values = values.clip(check.low)
    special = np.clip([1, check.high, 2, 3, 0, check.low], check.low, check.high)
    count = min(len(special), ceil_div(size, 2))
    values[random.choice(size, count, replace=False)] = np.roll(special, -turn * count)[:count]
    return values


def _padding_mask(random: np.random.Generator, shape: tuple[int, ...], pads_left: bool) -> Array:
    """It has no holes: with them, language models are far more sensitive than in use."""
    length = shape[-1]
    shortest = ceil_div(3 * length, 4)
    lengths = random.integers(shortest, length, (*shape[:-1], 1), endpoint=True)
    lengths.flat[-1] = shortest
    positions = np.arange(length)
    return (positions[::-1] if pads_left else positions) < lengths


def _drawn(graph: Graph, port: Port, random: np.random.Generator, turn: int) -> Array:
    uses, size = graph.uses.of_buffers[port.buffer], math.prod(port.shape)
    for check in graph.index_checks:
        if check.buffer == port.buffer:
            limits = np.iinfo(port.dtype)
            low, high = max(check.low, limits.min), min(check.high, limits.max)
            reachable = replace(check, low=low, high=high)
            return _tokens(random, reachable, size, turn).astype(port.dtype).reshape(port.shape)
    values = draw(random, uses, port.dtype, size, max_position=MAX_POSITION)
    values = values.reshape(port.shape)
    is_index = any(use.role is Role.INDEX for use in uses)
    if values.ndim and values.size and not is_index and np.isin(values, (0, 1)).all():
        values[...] = _padding_mask(random, port.shape, pads_left=turn % 2 == 1)
    return values


def examples_needed(graph: Graph) -> int:
    """How many it takes to see enough tokens: more than one only for a short text."""
    sizes = {port.buffer: math.prod(port.shape) for port in graph.inputs.values()}
    vocabularies = (c for c in graph.index_checks if c.buffer in sizes and c.extent >= _VOCABULARY)
    tokens = min((sizes[check.buffer] for check in vocabularies), default=_TOKENS_TO_SEE)
    return min(ceil_div(_TOKENS_TO_SEE, tokens), _MAX_EXAMPLES)


def example_inputs(graph: Graph, seed: int = 0) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    drawn = {name: _drawn(graph, port, random, seed) for name, port in graph.inputs.items()}
    inputs, attempts = dict(drawn), {name: iter(_SMALLER) for name in drawn}
    while check := failed_index_check(graph, inputs):
        changes = {name: next(attempts[name], None) for name in check.inputs}
        if not any(changes.values()):
            raise InputError(
                f"cannot make up values of {', '.join(check.inputs)} for which the index of"
                f" {check.layer} stays inside its table"
            )
        for name, change in changes.items():
            if change:
                inputs[name] = np.asarray(change(drawn[name])).astype(drawn[name].dtype)
    return inputs
