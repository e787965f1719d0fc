"""LSTM, GRU and RNN, written out step by step.

One matmul projects the inputs of all steps. The steps then differ only in their constants, so
however long the sequence, there are only a few tasks to tune.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tuner.frontend.site import Site

MAX_STEPS = 1024
_STACKED_AT_ONCE = 8
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
_PARAMETERS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_X, _WEIGHTS, _RECURRENCE, _BIAS, _LENGTHS, _FIRST_HIDDEN, _FIRST_CELL, _PEEPHOLES = range(8)

Activation = Callable[[str], str]


def _activations(site: Site, directions: int) -> Iterator[Activation]:
    """Those of the first direction, then those of the second."""
    defaults = _DEFAULT_ACTIVATIONS[site.node.op_type] * directions
    names = [name.decode().lower() for name in site.attributes.get("activations", [])]
    if names and len(names) < len(defaults):
        raise site.fault(f"it needs {len(defaults)} activations")
    numbers = {p: list(site.attributes.get(f"activation_{p}", [])) for p in ("alpha", "beta")}
    for name in names or map(str.lower, defaults):
        operator = next((known for known in _PARAMETERS if known.lower() == name), None)
        if operator is None:
            raise site.refusal(f"the activation {name}")
        given = {p: numbers[p].pop(0) for p in _PARAMETERS[operator] if numbers[p]}
        yield partial(site.emit, operator, **given)


def _at_step(site: Site, sequence: str, step: int) -> str:
    """A lone constant would become part of the task. One of two is read from memory instead."""
    twice = site.emit("Gather", sequence, [step, step])
    return site.reshape(site.slice(twice, 0, 0, 1), site.shape(sequence)[1:])


def _stacked(site: Site, parts: list[str]) -> str:
    """Along a new first axis, a few at a time. A Concat would have each step store at an offset
    of its own, which makes it a task of its own."""
    count, shape = len(parts), site.shape(parts[0])
    parts = [site.reshape(part, [1, *shape]) for part in parts]
    while len(parts) > 1:
        width, length = min(_STACKED_AT_ONCE, len(parts)), site.shape(parts[0])[0]
        numbers = np.arange(width).reshape(width, 1, 1, 1)
        stacks = []
        for start in range(0, len(parts), width):
            first, *others = parts[start : start + width]
            stack = site.emit("Expand", first, [width, length, *shape])
            for number, part in enumerate(others, start=1):
                stack = site.emit("Where", numbers == number, part, stack)
            stacks.append(site.reshape(site.stored(stack), [width * length, *shape]))
        parts = stacks
    return site.slice(parts[0], 0, 0, count)


class _Direction:
    """One direction's weights. A state is its hidden values, and for an LSTM its cells too."""

    def __init__(self, site: Site, number: int, activations: Iterator[Activation]) -> None:
        self.site, self.number = site, number
        self.activations = [next(activations) for _ in _DEFAULT_ACTIVATIONS[site.node.op_type]]
        self.size = site.shape(site.input(_RECURRENCE))[2]
        self.width = _GATES[site.node.op_type] * self.size
        self.recurrence = site.transpose(self._own(_RECURRENCE), 1, 0)
        zeros = np.zeros(2 * self.width, np.float32)
        bias = self._own(_BIAS) if site.input(_BIAS) else site.literal(zeros)
        self.input_bias, self.hidden_bias = site.split(bias, 0, [self.width] * 2)
        self.peepholes = self._parts(self._own(_PEEPHOLES), 3) if site.input(_PEEPHOLES) else []

    def _own(self, position: int, axis: int = 0) -> str:
        whole = self.site.input(position)
        shape = self.site.shape(whole)
        del shape[axis]
        return self.site.reshape(self.site.slice(whole, axis, self.number, self.number + 1), shape)

    def _parts(self, x: str, count: int) -> list[str]:
        return self.site.split(x, -1, [self.size] * count)

    def _activated(self, which: int, x: str) -> str:
        site = self.site
        if "clip" in site.attributes:
            x = site.clamped(x, -site.attributes["clip"], site.attributes["clip"])
        return self.activations[which](x)

    def _from_hidden(self, hidden: str, start: int, end: int) -> str:
        site = self.site
        product = site.emit("MatMul", hidden, site.slice(self.recurrence, 1, start, end))
        return site.emit("Add", product, site.slice(self.hidden_bias, 0, start, end))

    def _all_gates(self, projected: str, hidden: str) -> str:
        return self.site.emit("Add", self._from_hidden(hidden, 0, self.width), projected)

    def _rnn_step(self, projected: str, hidden: str) -> list[str]:
        return [self._activated(0, self._all_gates(projected, hidden))]

    def _gru_step(self, projected: str, hidden: str) -> list[str]:
        emit, size = self.site.emit, self.size
        resets_last = self.site.attributes.get("linear_before_reset")
        count = 3 if resets_last else 2
        own = self._parts(self._from_hidden(hidden, 0, count * size), count)
        given = self._parts(projected, 3)
        keep, reset = (self._activated(0, emit("Add", given[n], own[n])) for n in (0, 1))
        if resets_last:
            recalled = emit("Mul", reset, own[2])
        else:
            recalled = self._from_hidden(emit("Mul", reset, hidden), 2 * size, 3 * size)
        new = self._activated(1, emit("Add", given[2], recalled))
        taken = emit("Mul", emit("Sub", np.float32(1), keep), new)
        return [emit("Add", taken, emit("Mul", keep, hidden))]

    def _lstm_step(self, projected: str, hidden: str, cell: str) -> list[str]:
        emit = self.site.emit
        *gates, new = self._parts(self._all_gates(projected, hidden), 4)

        def gate(number: int, seen_cell: str) -> str:
            """They come in the order input, output, forget."""
            x = gates[number]
            if self.peepholes:
                x = emit("Add", x, emit("Mul", self.peepholes[number], seen_cell))
            return self._activated(0, x)

        admit = gate(0, cell)
        is_coupled = self.site.attributes.get("input_forget")
        keep = emit("Sub", np.float32(1), admit) if is_coupled else gate(2, cell)
        cell = emit("Add", emit("Mul", keep, cell), emit("Mul", admit, self._activated(1, new)))
        return [emit("Mul", gate(1, cell), self.activations[2](cell)), cell]

    def _first_state(self, batch: int) -> list[str]:
        site, axis = self.site, self.site.attributes.get("layout", 0)
        positions = [_FIRST_HIDDEN, _FIRST_CELL] if site.node.op_type == "LSTM" else [_FIRST_HIDDEN]
        zeros = site.literal(np.zeros((batch, self.size), np.float32))
        return [
            self._own(position, axis) if site.input(position) else zeros for position in positions
        ]

    def run(self, x: str, is_backward: bool, is_within: str) -> list[str]:
        """The hidden values of all steps, then the last state. `is_within` marks the steps that
        each sequence has, unless they all have all."""
        site = self.site
        steps, batch, _ = site.shape(x)
        cells: dict[str, Callable[..., list[str]]] = {
            "RNN": self._rnn_step,
            "GRU": self._gru_step,
            "LSTM": self._lstm_step,
        }
        product = site.emit("MatMul", x, site.transpose(self._own(_WEIGHTS), 1, 0))
        projected = site.emit("Add", product, self.input_bias)
        state, hiddens = self._first_state(batch), {}
        for step in reversed(range(steps)) if is_backward else range(steps):
            new = cells[site.node.op_type](_at_step(site, projected, step), *state)
            if is_within:
                goes_on = _at_step(site, is_within, step)
                new = [site.emit("Where", goes_on, *pair) for pair in zip(new, state, strict=True)]
            state = [site.stored(part) for part in new]
            hiddens[step] = state[0]
        results = [_stacked(site, [hiddens[step] for step in range(steps)]), *state]
        if not is_within:
            return results
        masks = [is_within, *[_at_step(site, is_within, 0)] * len(state)]
        pairs = zip(masks, results, strict=True)
        return [site.emit("Where", mask, result, np.float32(0)) for mask, result in pairs]


def _steps_within(site: Site, steps: int, batch: int) -> str:
    """[steps, batch, 1], or empty if every sequence has every step."""
    if not (lengths := site.input(_LENGTHS)):
        return ""
    site.check_indices(_LENGTHS, 0, steps)
    if (known := site.constant(lengths)) is not None and (known == steps).all():
        return ""
    lengths = site.reshape(site.as_int64(lengths), [1, batch, 1])
    return site.emit("Less", np.arange(steps).reshape(steps, 1, 1), lengths)


def recurrent(site: Site) -> None:
    is_batch_first = site.attributes.get("layout", 0)
    x = site.transpose(site.input(_X), 1, 0, 2) if is_batch_first else site.input(_X)
    steps, batch, _ = site.shape(x)
    if not 0 < steps <= MAX_STEPS:
        raise site.refusal(f"{steps} steps (limit: 1 to {MAX_STEPS})")
    backwards = _BACKWARDS[site.text("direction", "forward")]
    activations, is_within = _activations(site, len(backwards)), _steps_within(site, steps, batch)
    runs = [
        _Direction(site, number, activations).run(x, is_backward, is_within)
        for number, is_backward in enumerate(backwards)
    ]

    def joined(parts: tuple[str, ...]) -> str:
        *leading, _, size = site.shape(parts[0])
        whole = site.concat(
            [site.reshape(part, [*leading, 1, batch, size]) for part in parts], len(leading)
        )
        if not is_batch_first:
            return whole
        return site.transpose(whole, 2, 0, 1, 3) if leading else site.transpose(whole, 1, 0, 2)

    site.finish_all(*map(joined, zip(*runs, strict=True)))
