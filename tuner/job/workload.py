"""A workload: the checked graphs of one model, which are all that a job needs of it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from hwparams.dtypes import DTYPES
from hwparams.gpu import Gpu
from logs.records import Outline, Run
from strategies.tasks.task import Task
from tuner.choices import Choices
from tuner.compiler.identity import compiler_identity
from tuner.frontend.graph import Graph, with_distinct_names
from tuner.frontend.interface import Checked, Findings, Model, Note
from tuner.frontend.room import host_memory_bytes, require_room
from tuner.frontend.sample import Sample
from tuner.job.stored import RunOptions

HELD_SHARE_OF_MEMORY = 1 / 16
"""Larger weights are dropped while tuning, whose checks need the room, and read again to export."""


@dataclass(frozen=True)
class Workload:
    name: str
    fingerprint: str
    graphs: list[Graph]
    choices: Choices
    findings: Findings

    @staticmethod
    def of(model: Model, checked: Checked) -> "Workload":
        graphs = _named_apart(checked.graphs)
        return Workload(
            model.name_in_log, model.fingerprint, graphs, checked.choices, checked.findings
        )

    @cached_property
    def tasks(self) -> dict[Task, int]:
        """The distinct tasks, and how often each runs in one call of every graph."""
        return Counter(step.task for graph in self.graphs for step in graph.steps)

    @property
    def outline(self) -> Outline:
        layers = defaultdict(list)
        for graph in self.graphs:
            for step in graph.steps:
                layers[step.task.key].append(step.origin.layer)
        first = self.graphs[0]
        return Outline(
            precision=DTYPES[first.precision].option,
            shapes={
                name: [list(graph.inputs[name].shape) for graph in self.graphs]
                for name in first.inputs
            },
            nodes={key: list(dict.fromkeys(each)) for key, each in layers.items()},
        )

    @property
    def weight_bytes(self) -> int:
        return max(graph.weight_bytes for graph in self.graphs)

    @property
    def is_light_enough_to_hold(self) -> bool:
        return self.weight_bytes <= HELD_SHARE_OF_MEMORY * host_memory_bytes()

    def is_that_of(self, run: Run) -> bool:
        """Whether the run's records hold for it."""
        same_tasks = [entry.key for entry in run.tasks] == [task.key for task in self.tasks]
        return same_tasks and run.setup.compiler == compiler_identity()

    def without_weights(self) -> "Workload":
        """Enough to tune, which checks kernels on random data."""
        graphs = [
            replace(graph, steps=[replace(step, constants={}) for step in graph.steps])
            for graph in self.graphs
        ]
        return replace(self, graphs=graphs)


def _named_apart(graphs: list[Graph]) -> list[Graph]:
    """No two tasks share a name, in whichever graphs they are."""
    steps = iter(with_distinct_names([step for graph in graphs for step in graph.steps]))
    return [replace(graph, steps=list(islice(steps, len(graph.steps)))) for graph in graphs]


def checked_workload(
    model: Model, choices: Choices, known: Findings, sample: Sample | None, gpu: Gpu, note: Note
) -> Workload:
    workload = Workload.of(model, model.checked(choices, known, sample, gpu, note))
    require_room(workload.graphs, gpu)
    return workload


def workload_of_run(model: Model, run: Run, note: Note) -> Workload:
    """The model is checked again if our code has changed since the run."""
    options = RunOptions.from_json(run.options)
    choices, findings = options.choices, options.findings
    if run.setup.compiler == compiler_identity() and (graphs := model.unchecked(choices, findings)):
        workload = Workload.of(model, Checked(graphs, choices, findings))
        if workload.is_that_of(run):
            return workload
    return checked_workload(model, choices, findings, None, Gpu.from_json(run.setup.gpu), note)
