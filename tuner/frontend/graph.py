"""The front end's result: the model as a list of tasks over named buffers."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, count

import numpy as np

from strategies.tasks.dtypes import DTYPES, Array
from strategies.tasks.reference import evaluate
from strategies.tasks.task import Task
from tuner.errors import InputError
from tuner.measure.checking import random_array


@dataclass(frozen=True)
class Port:
    """An input or output of the model, row-major."""

    buffer: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class IndexCheck:
    """A call is an error unless every element of `buffer` lies in low..high, both included.

    The buffer is an input of the model that indexes a table. For an index that the model computes,
    it is one int32 that a step writes: 0 if every index was inside the table.
    """

    buffer: str
    low: int
    high: int
    inputs: tuple[str, ...]
    """The model's inputs that the index comes from."""
    layer: str
    extent: int
    """The length of the table."""


@dataclass(frozen=True)
class Step:
    task: Task
    buffers: dict[str, str]
    """For each buffer of the task that is not constant, the graph's buffer."""
    constants: dict[str, Callable[[], Array]] = field(repr=False)
    """For the others, their flat contents; computed when asked for."""

    def lowered(self, dtype: str, kept: set[str]) -> "Step":
        """With fp32 buffers in `dtype`, but for those named in `kept` and for small constants
        such as biases, which would save nothing."""
        operands = {load.buffer for c in self.task.contractions for load in (c.left, c.right)}
        changed = {
            name
            for name, buffer in self.task.buffers.items()
            if buffer.dtype == "float32"
            and (name in operands if buffer.constant else self.buffers[name] not in kept)
        }
        *inputs, output = (
            replace(buffer, dtype=dtype) if name in changed else buffer
            for name, buffer in self.task.buffers.items()
        )
        body = self.task.body.with_loads(
            lambda x: replace(x, dtype=dtype) if x.buffer in changed else x
        )
        constants = {
            name: partial(_converted, make, dtype) if name in changed else make
            for name, make in self.constants.items()
        }
        return Step(Task(body, tuple(inputs), output, self.task.name), self.buffers, constants)


def _converted(make: Callable[[], Array], dtype: str) -> Array:
    weights = make()
    with np.errstate(over="ignore"):
        converted = weights.astype(DTYPES[dtype])
    if np.isinf(converted).any() and not np.isinf(weights).any():
        raise InputError(f"a weight of {np.abs(weights).max():.3g} is too large for {dtype}")
    return converted


def with_distinct_names(steps: list[Step]) -> list[Step]:
    named, taken = dict[Task, Task](), set[str]()
    for task in dict.fromkeys(step.task for step in steps):
        names = chain([task.name], (f"{task.name}_{number}" for number in count(2)))
        taken.add(name := next(name for name in names if name not in taken))
        named[task] = replace(task, name=name)
    return [replace(step, task=named[step.task]) for step in steps]


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    steps: list[Step]
    index_checks: list[IndexCheck] = field(default_factory=list)

    @property
    def tasks(self) -> dict[Task, int]:
        """The distinct tasks, and how often each runs."""
        return Counter(step.task for step in self.steps)

    @property
    def dtypes(self) -> set[str]:
        return {buffer.dtype for task in self.tasks for buffer in task.buffers.values()}

    @property
    def precision(self) -> str:
        """The type that most of the arithmetic takes its operands in."""
        flops = Counter({"float32": 0})
        for task, count_in_model in self.tasks.items():
            for contraction in task.contractions:
                flops[contraction.right.dtype] += count_in_model * task.flops
        return flops.most_common(1)[0][0]

    @property
    def weight_bytes(self) -> int:
        return sum(b.bytes for step in self.steps for b in step.task.inputs if b.constant)

    def with_floats_as(self, dtype: str) -> "Graph":
        """Weights and intermediate results in a 16-bit type. The model's inputs and outputs
        keep theirs, and kernels compute in fp32 as ever."""
        ports = {port.buffer for port in (*self.inputs.values(), *self.outputs.values())}
        return replace(
            self, steps=with_distinct_names([s.lowered(dtype, ports) for s in self.steps])
        )

    @property
    def least_memory_bytes(self) -> int:
        """Whatever the schedules: the weights, and the other buffers of the largest step."""
        steps = (sum(b.bytes for b in t.buffers.values() if not b.constant) for t in self.tasks)
        return self.weight_bytes + max(steps, default=0)

    @cached_property
    def example(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Seeded inputs, and their outputs. Integers are 0 or 1, which every table of tokens and
        every mask accepts."""
        random, inputs = np.random.default_rng(0), {}
        for name, port in self.inputs.items():
            values = random_array(random, port.dtype, int(np.prod(port.shape)))
            values = (values % 2).astype(values.dtype) if "int" in port.dtype else values
            inputs[name] = values.reshape(port.shape)
        return inputs, self.evaluate(inputs)

    def evaluate(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """What the tasks compute, by their NumPy reference."""
        memory = {port.buffer: inputs[name].ravel() for name, port in self.inputs.items()}
        memory |= {p.buffer: np.empty(0, p.dtype) for p in self.outputs.values() if 0 in p.shape}
        last_use = {name: step for step in self.steps for name in step.buffers.values()}
        results = {port.buffer for port in self.outputs.values()}
        for step in self.steps:
            task = step.task
            arrays = {
                b.name: step.constants[b.name]() if b.constant else memory[step.buffers[b.name]]
                for b in task.inputs
            }
            result = evaluate(task.body, arrays).astype(DTYPES[task.output.dtype])
            memory[step.buffers[task.output.name]] = result
            for name in set(step.buffers.values()) - results:
                if last_use[name] is step:
                    del memory[name]
        return {name: memory[p.buffer].reshape(p.shape) for name, p in self.outputs.items()}
