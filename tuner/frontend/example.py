"""Seeded inputs that a model could really be given, for its checks and its bundle's self-check."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.checking.draws import draw
from tuner.checking.uses import Role, Use
from tuner.errors import InputError
from tuner.frontend.graph import Graph, IndexCheck, Port

MAX_POSITION = 1023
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
        if step.output in needed:
            needed.update(step.buffers.values())
            steps.append(step)
    results = replace(graph, outputs=checked, steps=steps[::-1]).evaluate(inputs)
    for check, values in zip(graph.index_checks, results.values(), strict=True):
        if ((values < check.low) | (values > check.high)).any():
            return check
    return None


def _drawn(graph: Graph, port: Port, random: np.random.Generator) -> Array:
    uses = graph.uses.of_buffers[port.buffer]
    for check in graph.index_checks:
        if check.buffer == port.buffer:
            uses = uses | {Use(Role.INDEX, check.low, check.high)}
    values = draw(random, uses, port.dtype, math.prod(port.shape), max_position=MAX_POSITION)
    values = values.reshape(port.shape)
    is_index = any(use.role is Role.INDEX for use in uses)
    if values.ndim and values.size and not is_index and np.isin(values, (0, 1)).all():
        # A padding mask. With holes in it, language models are far more sensitive than in use.
        length = values.shape[-1]
        lengths = random.integers(-(-3 * length // 4), length, (*port.shape[:-1], 1), endpoint=True)
        lengths.flat[-1] = -(-3 * length // 4)
        values[...] = np.arange(length) < lengths
    return values


def example_inputs(graph: Graph) -> dict[str, Array]:
    random = np.random.default_rng(0)
    drawn = {name: _drawn(graph, port, random) for name, port in graph.inputs.items()}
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
