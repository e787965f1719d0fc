"""Compiles tasks and runs them on the CPU, in this process and without a search."""

import numpy as np

from hwparams.dtypes import DTYPES
from hwparams.products import find_product
from strategies.registry import STRATEGIES
from strategies.tasks.reference import written_part
from tests.models import graph_of
from tuner.checking.problems import POISON, pack_weight
from tuner.compiler.pipeline import compile_candidate
from tuner.emulator.machine import Argument, CpuKernel
from tuner.errors import TrialError
from tuner.search.candidates import Candidates

FAMILIES = (
    "gfx803",
    "gfx906",
    "gfx908",
    "gfx90a",
    "gfx942",
    "gfx950",
    "gfx1030",
    "gfx1100",
    "gfx1201",
)


def compiled_choice(task, gpu, strategy=None, random=None, **knobs):
    """The best estimated candidate that passes validation, or any one if `random` is given;
    of the strategy and with the knobs, if those exist for the task."""
    candidates = Candidates(task, gpu)
    features, order = candidates.features(), np.argsort(candidates.estimates_us, kind="stable")
    order = order if random is None else random.permutation(order)
    if f"strategy.{strategy}" in features:
        wanted = features[f"strategy.{strategy}"] > 0
        for name, value in knobs.items():
            wanted &= features[f"knob.{name}"] == value
        order = order[wanted[order]]
    for number in order:
        choice = candidates[number]
        try:
            return choice, compile_candidate(task, gpu, choice.strategy, choice.knobs)
        except TrialError as error:
            if error.cause not in ("spills", "registers"):
                raise
    raise AssertionError(f"no candidate for {task.name}")


def execute(task, gpu, choice, compiled, inputs):
    weights = STRATEGIES[choice.strategy].weights(task, gpu, choice.knobs)
    memory = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
    memory |= {weight.buffer.name: pack_weight(weight, memory) for weight in weights}
    for buffer in (*task.outputs, *compiled.workspaces):
        memory[buffer.name] = np.full(buffer.bytes, POISON, np.uint8).view(
            DTYPES[buffer.dtype].numpy
        )
    for kernel in compiled.kernels:
        arguments = {n: Argument(n, memory[n]) for n in kernel.args}
        arguments |= {n: Argument.output(n, memory[n]) for n in kernel.writes}
        CpuKernel(kernel.llvm_ir, kernel.resources.kernel, gpu.arch).launch(
            list(arguments.values()), np.arange(kernel.workgroups), kernel.threads
        )
        for name in kernel.writes:
            part = written_part(task, task.buffers[name]) if name in task.buffers else None
            assert (arguments[name].written == (True if part is None else part)).all()
    return {buffer.name: memory[buffer.name] for buffer in task.outputs}


def run_model(model, inputs, target="gfx942", dtype=None, **choice):
    return run_graph(graph_of(model, dtype), inputs, target, **choice)


def run_graph(graph, inputs, target="gfx942", **choice):
    return compiled_graph(graph, target, **choice)(inputs)


def compiled_graph(graph, target, strategy=None, random=None, **knobs):
    """A function from inputs to outputs. If a strategy is named, at least one task must use it."""
    gpu = find_product(target)
    kernels = {task: compiled_choice(task, gpu, strategy, random, **knobs) for task in graph.tasks}
    assert strategy is None or strategy in {choice.strategy for choice, _ in kernels.values()}

    def run(step, arrays):
        return execute(step.task, gpu, *kernels[step.task], arrays | step.weights())

    return lambda inputs: graph.evaluate(inputs, run)
