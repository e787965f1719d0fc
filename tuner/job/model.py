"""A model as a job sees it: a graph for each set of input shapes, checked and in its precision."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import onnx

from hwparams.gpu import Gpu
from logs.records import Run
from strategies.tasks.reference import working_bytes
from strategies.tasks.task import Task
from tuner.errors import InputError
from tuner.frontend.graph import Graph, with_distinct_names
from tuner.frontend.onnx_model import bind_variants, fingerprint, is_builtin, open_model
from tuner.frontend.pipeline import build_graph, require_right
from tuner.job.options import DTYPE_NAMES, Options
from tuner.job.sample import Sample


@dataclass(frozen=True)
class Model:
    source: str
    sha256: str
    graphs: list[Graph]

    @cached_property
    def tasks(self) -> dict[Task, int]:
        """The distinct tasks, and how often each runs in one call of every graph."""
        return Counter(step.task for graph in self.graphs for step in graph.steps)

    def without_weights(self) -> "Model":
        """Enough to tune, which checks kernels on random data."""
        steps = ([replace(step, constants={}) for step in graph.steps] for graph in self.graphs)
        return replace(
            self, graphs=[replace(g, steps=s) for g, s in zip(self.graphs, steps, strict=True)]
        )


def _imported(model: onnx.ModelProto, options: Options, note: Callable[[str], None]) -> list[Graph]:
    return [build_graph(model, shapes) for shapes in bind_variants(model, options.variants, note)]


def _finished(graphs: list[Graph], options: Options) -> list[Graph]:
    if options.dtype:
        graphs = [graph.with_floats_as(DTYPE_NAMES[options.dtype]) for graph in graphs]
    steps = iter(with_distinct_names([step for graph in graphs for step in graph.steps]))
    return [replace(graph, steps=list(islice(steps, len(graph.steps)))) for graph in graphs]


def _require_room(graphs: list[Graph], gpu: Gpu) -> None:
    needed_mib = sum(graph.least_memory_bytes for graph in graphs) >> 20
    if 0 < gpu.memory_mib < needed_mib:
        raise InputError(
            f"the model needs at least {needed_mib} MiB of device memory,"
            f" and {gpu.name} has {gpu.memory_mib} MiB"
        )
    host_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    for task in {task for graph in graphs for task in graph.tasks}:
        if (needed_mib := working_bytes(task.body) >> 20) > host_mib:
            raise InputError(
                f"checking the results of {task.name} needs about {needed_mib} MiB of host memory,"
                f" and this machine has {host_mib} MiB"
            )


def read_model(
    source: str,
    options: Options,
    gpu: Gpu,
    note: Callable[[str], None],
    sample: Sample | None = None,
) -> tuple[Model, Options]:
    """The checked model, and the options with which `reread_model` gives it again."""
    model = open_model(source)
    if sample:
        options = sample.completing(options, model)
    imported = _imported(model, options, note)
    graphs = _finished(imported, options)
    _require_room(graphs, gpu)
    file = None if is_builtin(source) else source
    for graph in imported:
        require_right(model, graph, file)
    return Model(str(Path(file).resolve()) if file else source, fingerprint(model), graphs), options


def reread_model(run: Run) -> Model:
    """The run's model, if it is still the same."""
    try:
        model = open_model(run.model)
    except InputError as error:
        hint = "if it has moved, run `gfxtune tune` on it again, which reuses the log"
        raise InputError(f"{error}; {hint}") from error
    if fingerprint(model) != run.model_sha256:
        raise InputError(
            f"the model {run.model} has changed since it was tuned; run `gfxtune tune` on it"
            " again, which reuses the log for all layers whose shapes are the same"
        )
    options = Options(**run.options)
    graphs = _imported(model, options, note=lambda _: None)
    return Model(run.model, run.model_sha256, _finished(graphs, options))
