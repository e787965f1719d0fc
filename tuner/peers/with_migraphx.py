"""MIGraphX, through its Python API, with the inputs already on the GPU."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import migraphx
import onnx

from gfxtune_runtime.devices import AttachedGpu
from tuner.errors import InputError
from tuner.peers.comparison import Job

BUDGET_S = 2
"""It has no device events, so a sample must be long enough to dwarf one wait for the GPU."""
_LOWERINGS = {"float16": "quantize_fp16", "bfloat16": "quantize_bf16"}


def latency_us(job: Job, device: AttachedGpu) -> float:
    if device.backend != "hip":
        raise InputError(f"MIGraphX does not run on {device.name}")
    if job.precision == "bfloat16" and not hasattr(migraphx, "quantize_bf16"):
        raise InputError(f"MIGraphX has bf16 from ROCm 6.4 on, and this is {migraphx.__version__}")
    device.open().close()  # makes it this thread's device
    with TemporaryDirectory() as scratch:
        onnx.save(job.opened(), path := Path(scratch, "model.onnx"))
        shapes = {name: list(array.shape) for name, array in job.inputs.items()}
        program = migraphx.parse_onnx(str(path), map_input_dims=shapes)
    if job.precision in _LOWERINGS:
        getattr(migraphx, _LOWERINGS[job.precision])(program)
    program.compile(migraphx.get_target("gpu"), offload_copy=False)
    # Without its own copying, the outputs are parameters too.
    arguments = {
        name: migraphx.to_gpu(
            migraphx.argument(job.inputs[name])
            if name in job.inputs
            else migraphx.generate_argument(shape)
        )
        for name, shape in program.get_parameter_shapes().items()
    }

    def mean_s(runs: int) -> float:
        started = time.perf_counter()
        for _ in range(runs):
            program.run(arguments)
        migraphx.gpu_sync()
        return (time.perf_counter() - started) / runs

    mean_s(1)
    return mean_s(max(int(BUDGET_S / mean_s(10)), 10)) * 1e6
