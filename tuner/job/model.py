"""A model as a job sees it: a graph for each set of input shapes, checked and in its precision."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import onnx

from hwparams.dtypes import PRECISIONS
from hwparams.gpu import Gpu
from logs.records import Run
from strategies.tasks.reference import working_bytes
from strategies.tasks.task import Task
from tuner.compiler.identity import compiler_identity
from tuner.errors import InputError
from tuner.frontend.example import failed_index_check
from tuner.frontend.graph import Graph, with_distinct_names
from tuner.frontend.kept import Kept
from tuner.frontend.onnx_model import bind_variants, fingerprint, is_builtin, open_model
from tuner.frontend.pipeline import build_graph
from tuner.frontend.precision import lowered
from tuner.frontend.source import source_of
from tuner.frontend.verification import Verifier
from tuner.job.options import Options
from tuner.job.sample import Sample


@dataclass(frozen=True)
class Model:
    source: str
    sha256: str
    graphs: list[Graph]
    options: Options
    """With all that it takes to get these graphs again."""

    @cached_property
    def tasks(self) -> dict[Task, int]:
        """The distinct tasks, and how often each runs in one call of every graph."""
        return Counter(step.task for graph in self.graphs for step in graph.steps)

    def is_that_of(self, run: Run) -> bool:
        """Whether the run's records hold for it."""
        same_tasks = [entry.key for entry in run.tasks] == [task.key for task in self.tasks]
        return same_tasks and run.setup.compiler == compiler_identity()

    def without_weights(self) -> "Model":
        """Enough to tune, which checks kernels on random data."""
        steps = ([replace(step, constants={}) for step in graph.steps] for graph in self.graphs)
        return replace(
            self, graphs=[replace(g, steps=s) for g, s in zip(self.graphs, steps, strict=True)]
        )


def _shipped(imported: list[Graph], options: Options) -> list[Graph]:
    dtype, kept = PRECISIONS.get(options.dtype or ""), Kept.from_json(options.kept_in_fp32)
    graphs = [lowered(graph, dtype, kept) for graph in imported]
    steps = iter(with_distinct_names([step for graph in graphs for step in graph.steps]))
    return [replace(graph, steps=list(islice(steps, len(graph.steps)))) for graph in graphs]


def _require_room(graphs: list[Graph], gpu: Gpu) -> None:
    needed_mib = max(graph.least_memory_bytes for graph in graphs) >> 20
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


def _check_sample(verifier: Verifier, imported: list[Graph], sample: Sample) -> None:
    """What it shows holds for the other shapes too, so it need have none of those."""
    alike = (g for g in imported if {n: p.shape for n, p in g.inputs.items()} == sample.shapes)
    graph = next(alike, None) or build_graph(verifier.source, sample.shapes)
    if check := failed_index_check(graph, sample.arrays):
        raise InputError(
            f"the sample's {', '.join(map(repr, check.inputs))} gives {check.layer} an index"
            f" outside its table of {check.extent}"
        )
    verifier.check(graph, sample.arrays)


def _checked(
    model: onnx.ModelProto,
    options: Options,
    gpu: Gpu,
    note: Callable[[str], None],
    sample: Sample | None = None,
) -> tuple[list[Graph], Options]:
    variants, source = bind_variants(model, options.variants, note), source_of(model)
    imported = [build_graph(source, shapes) for shapes in variants]
    _require_room(_shipped(imported, options), gpu)
    dtype, kept = PRECISIONS.get(options.dtype or ""), Kept.from_json(options.kept_in_fp32)
    verifier = Verifier(source, dtype, kept, note, gpu.arch.matrix_flushes_subnormals)
    if sample:
        _check_sample(verifier, imported, sample)
    for graph in imported:
        verifier.check(graph)
    options = replace(options, kept_in_fp32=verifier.kept.to_json())
    return _shipped(imported, options), options


def read_model(
    source: str,
    options: Options,
    gpu: Gpu,
    note: Callable[[str], None],
    sample: Sample | None = None,
) -> Model:
    model = open_model(source)
    if sample:
        sample = sample.fitted_to(model)
        options = sample.completing(options, model)
    graphs, options = _checked(model, options, gpu, note, sample)
    source = source if is_builtin(source) else str(Path(source).resolve())
    return Model(source, fingerprint(model), graphs, options)


def reread_model(run: Run, note: Callable[[str], None]) -> Model:
    """The run's model, if it is still the same. It is checked again if our code has changed."""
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
    if run.setup.compiler == compiler_identity():
        variants, source = bind_variants(model, options.variants, lambda _: None), source_of(model)
        graphs = _shipped([build_graph(source, shapes) for shapes in variants], options)
        again = Model(run.model, run.model_sha256, graphs, options)
        if again.is_that_of(run):
            return again
    graphs, options = _checked(model, options, Gpu.from_json(run.setup.gpu), note)
    return Model(run.model, run.model_sha256, graphs, options)
