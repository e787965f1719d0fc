"""Build, compile and validate one candidate. LLVM may kill the process: run this in a worker."""

from collections.abc import Iterable

from hwparams.dtypes import DTYPES
from hwparams.gpu import Gpu
from hwparams.validation import (
    Check,
    code_object_checks,
    instruction_check,
    schedule_checks,
    size_check,
)
from strategies.interface import Knobs, Program
from strategies.registry import STRATEGIES
from strategies.tasks.task import Task
from tuner.compiler import amdgpu, nvptx
from tuner.compiler.binary import Compiled
from tuner.errors import TrialError

COMPILE_DEADLINE_S = 120
_ASSEMBLERS = {"amd": amdgpu.assemble, "nvidia": nvptx.assemble}


def _enforce(checks: Iterable[Check]) -> None:
    for check in checks:
        if check.broken:
            raise TrialError(check.rule, check.message)


def compile_program(program: Program, gpu: Gpu) -> Compiled:
    binaries = []
    for kernel in program.kernels:
        if kernel.instruction:
            _enforce([instruction_check(gpu.arch, kernel.instruction)])
        binary = _ASSEMBLERS[gpu.arch.vendor](kernel, gpu.arch)
        _enforce(code_object_checks(gpu.arch, binary.resources, kernel.threads))
        binaries.append(binary)
    return Compiled(tuple(binaries), program.workspaces)


def compile_candidate(task: Task, gpu: Gpu, strategy_name: str, knobs: Knobs) -> Compiled:
    """Raises TrialError with the rule, the value and the limit if the GPU cannot run it."""
    strategy = STRATEGIES[strategy_name]
    for need in strategy.footprints(task, gpu, knobs):
        launch = need.workgroups, need.threads, need.lds_bytes, need.vector_bytes
        _enforce(schedule_checks(gpu.arch, *launch))
    program, packed = strategy.build(task, gpu, knobs), strategy.weights(task, gpu, knobs)
    own = (*program.workspaces, *(weight.buffer for weight in packed))
    _enforce(size_check(buffer.size, DTYPES[buffer.dtype].bits) for buffer in own)
    return compile_program(program, gpu)


def tir_of(task: Task, gpu: Gpu, strategy_name: str, knobs: Knobs) -> list[str]:
    """The candidate's kernels as TVMScript."""
    return [k.function.script() for k in STRATEGIES[strategy_name].build(task, gpu, knobs).kernels]
