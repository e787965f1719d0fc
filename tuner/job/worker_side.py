"""What the compile workers do for a trial."""

import json
from dataclasses import asdict

from hwparams.gpu import Gpu
from strategies.registry import STRATEGIES
from strategies.tasks.task import Task
from tuner.checking.cpu_check import check_on_cpu
from tuner.compiler.binary import Compiled
from tuner.compiler.cache import cached
from tuner.compiler.identity import compiler_identity
from tuner.compiler.pipeline import compile_candidate
from tuner.search.candidates import Candidate
from tuner.search.estimate import as_loaded_by, estimate_compiled_us


def compile_and_estimate(task: Task, gpu: Gpu, candidate: Candidate) -> tuple[Compiled, float]:
    key = compiler_identity(), task.key, gpu.identity_json(), asdict(candidate)
    compiled = cached(
        json.dumps(key, sort_keys=True),
        lambda: compile_candidate(task, gpu, candidate.strategy, candidate.knobs),
    )
    footprints = STRATEGIES[candidate.strategy].footprints(task, gpu, candidate.knobs)
    resources = [kernel.resources for kernel in compiled.kernels]
    return compiled, estimate_compiled_us(footprints, resources, as_loaded_by(task, gpu))


def check_candidate(task: Task, gpu: Gpu, candidate: Candidate, compiled: Compiled) -> None:
    weights = STRATEGIES[candidate.strategy].weights(task, gpu, candidate.knobs)
    check_on_cpu(task, weights, compiled, gpu.arch)
