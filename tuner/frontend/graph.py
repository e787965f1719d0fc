"""The front end's result: the model as a list of tasks over named buffers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count

import ml_dtypes
import numpy as np

from gfxtune_runtime.comparison import TIPPED_SHARE
from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array, stored_as
from strategies.tasks.expression import Load, Op, find_in
from strategies.tasks.reference import Arithmetic, outputs_of, written_part
from strategies.tasks.task import Task
from tuner.checking.tipping import has_steps
from tuner.checking.tolerances import SENSITIVE_SHARE
from tuner.checking.uses import Use, Uses


@dataclass(frozen=True)
class Port:
    """An input or output of the model, row-major."""

    buffer: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    """Where in the user's model a step's result comes from."""

    tensor: str
    """Its name there."""
    layer: str
    """The node that does the step's main work, as a message names it."""
    dtype: str
    """The float type that the file gives the result."""
    product_dtype: str
    """The one that it gives the step's convolution or matmul."""
    keeps_fp32: bool = False
    """Whether it belongs to an operator that no rounding may enter, such as a ranking."""

    @property
    def result(self) -> str:
        return f"the result {self.tensor!r} of {self.layer}"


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


@dataclass(frozen=True, eq=False)
class Step:
    """One use of a task."""

    task: Task
    buffers: dict[str, str]
    """For each buffer of the task that is not constant, the graph's buffer."""
    constants: dict[str, Callable[[], Array]] = field(repr=False)
    """For the others, their flat contents before any rounding; computed when asked for."""
    origin: Origin

    @property
    def reads(self) -> dict[str, str]:
        """The part of `buffers` that the task only reads."""
        return {b.name: self.buffers[b.name] for b in self.task.inputs if not b.constant}

    @property
    def outputs(self) -> list[str]:
        """The graph's buffers that it writes, or writes a part of."""
        return [self.buffers[buffer.name] for buffer in self.task.outputs]

    @property
    def only_multiplied(self) -> set[str]:
        """The buffers that its products multiply as they are, and that nothing else reads."""
        sides = [side for body in self.task.contractions for side in (body.left, body.right)]
        others = [tree for body in self.task.contractions for tree in body.values]
        others += [side for side in sides if not isinstance(side, Load)]
        return set(self.task.operands) - {load.buffer for load in find_in(others, Load)}

    def weights(self) -> dict[str, Array]:
        """The constants, in the types that the task has them in."""
        buffers = self.task.buffers
        return {n: stored_as(make(), buffers[n].dtype) for n, make in self.constants.items()}

    def arithmetic(self, flushes_subnormals: bool = False) -> Arithmetic:
        """That of its kernels."""
        dtype = self.task.precision

        def rounded(operand: Array) -> Array:
            operand = stored_as(operand, dtype).astype(np.float32, copy=False)
            if flushes_subnormals and dtype != "float32":
                return np.where(
                    np.abs(operand) < ml_dtypes.finfo(DTYPES[dtype].numpy).tiny, 0, operand
                )
            return operand

        return Arithmetic(np.float32, rounded)

    def stored(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """In the types of the task's outputs."""
        return {b.name: stored_as(results[b.name], b.dtype) for b in self.task.outputs}

    def run(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """The task's outputs in NumPy, given what it `reads`."""
        return self.stored(outputs_of(self.task, arrays | self.weights(), self.arithmetic()))


@dataclass(frozen=True)
class GraphUses:
    of_buffers: dict[str, set[Use]]
    of_products: dict[Step, set[Use]]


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
    has_ranking: bool = False
    """Whether it has a TopK. Scores that nearly tie may swap, and with them what they index."""

    @cached_property
    def origins(self) -> dict[str, list[Origin]]:
        """For each buffer that is written, those of the steps that write it."""
        origins = defaultdict(list)
        for step in self.steps:
            for buffer in step.outputs:
                origins[buffer].append(step.origin)
        return dict(origins)

    @property
    def tasks(self) -> dict[Task, int]:
        """The distinct tasks, and how often each runs."""
        return Counter(step.task for step in self.steps)

    @property
    def dtypes(self) -> set[str]:
        """All that its values are stored in, or rounded to."""
        trees = (tree for task in self.tasks for tree in task.body.expressions)
        casts = {op.dtype for tree in trees for op in tree.find(Op)}
        return casts | {buffer.dtype for task in self.tasks for buffer in task.buffers.values()}

    @cached_property
    def tipped_share(self) -> float:
        """Of its results, how many a rounding error may change by a whole step."""
        if self.has_ranking:
            return SENSITIVE_SHARE
        trees = (tree for task in self.tasks for tree in task.body.expressions)
        return TIPPED_SHARE if any(map(has_steps, trees)) else 0

    @cached_property
    def uses(self) -> GraphUses:
        """What each buffer is used for, by its readers and by theirs."""
        found = GraphUses(defaultdict(set), {})
        for step in reversed(self.steps):
            of_outputs = {b.name: found.of_buffers[step.buffers[b.name]] for b in step.task.outputs}
            uses = Uses(step.task.body, of_outputs)
            found.of_products[step] = uses.of_product
            for name, buffer in step.reads.items():
                found.of_buffers[buffer] |= uses.of_buffers[name]
        return found

    @property
    def precision(self) -> str:
        """The type that most of the arithmetic takes its operands in."""
        flops = Counter({"float32": 0})
        for task, count_in_model in self.tasks.items():
            for contraction in task.contractions:
                flops[contraction.dtype] += count_in_model * task.flops
        return flops.most_common(1)[0][0]

    @property
    def weight_bytes(self) -> int:
        return sum(b.bytes for step in self.steps for b in step.task.inputs if b.constant)

    @property
    def least_memory_bytes(self) -> int:
        """Whatever the schedules: the weights, and the other buffers of the largest step."""
        steps = (sum(b.bytes for b in t.buffers.values() if not b.constant) for t in self.tasks)
        return self.weight_bytes + max(steps, default=0)

    def evaluate(
        self,
        inputs: Mapping[str, Array],
        run: Callable[[Step, dict[str, Array]], dict[str, Array]] = Step.run,
    ) -> dict[str, Array]:
        """What the tasks compute, by their NumPy reference."""
        memory = {port.buffer: inputs[name].ravel() for name, port in self.inputs.items()}
        memory |= {p.buffer: np.empty(0, p.dtype) for p in self.outputs.values() if 0 in p.shape}
        last_use = {name: step for step in self.steps for name in step.buffers.values()}
        results = {port.buffer for port in self.outputs.values()}
        for step in self.steps:
            outputs = run(step, {name: memory[buffer] for name, buffer in step.reads.items()})
            for buffer in step.task.outputs:
                values, target = outputs[buffer.name], step.buffers[buffer.name]
                if target in memory:
                    written = written_part(step.task, buffer)
                    assert written is not None, "each element of a buffer has one writer"
                    values = np.where(written, values, memory[target])
                memory[target] = values
            for name in set(step.buffers.values()) - results:
                if last_use[name] is step:
                    del memory[name]
        return {name: memory[p.buffer].reshape(p.shape) for name, p in self.outputs.items()}
