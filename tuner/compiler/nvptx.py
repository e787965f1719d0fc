"""The same kernels for the NVIDIA test bench: LLVM IR to PTX, then the CUDA toolkit's `ptxas`."""

import re
import subprocess
import tempfile
from pathlib import Path

from hwparams.architectures import Architecture
from hwparams.validation import Resources
from strategies.interface import Kernel
from tuner.compiler.binary import Binary
from tuner.compiler.llvm import gpu_machine, optimise
from tuner.compiler.lowering import TRIPLES, Lowered, lower
from tuner.compiler.matrix_calls import matrix_function
from tuner.compiler.repairs import replaced, with_known_range
from tuner.compiler.transfer_calls import transfer_functions

# LDS is dynamic because a static allocation ends at 48 KiB, below what any AMD chip has.
_LIBRARY = """
@lds = external addrspace(3) global [0 x i8], align 16
define internal i32 @gfx_barrier() alwaysinline convergent {
  call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)
  ret i32 0
}
define internal i32 @gfx_keep_loads_ahead() alwaysinline convergent {
  call void @llvm.nvvm.bar.warp.sync(i32 -1)
  ret i32 0
}
define internal i32 @gfx_keep_order() alwaysinline {
  ret i32 0
}
define internal float @gfx_shuffle_xor(float %value, i32 %mask) alwaysinline convergent {
  %result = call float @llvm.nvvm.shfl.sync.bfly.f32(i32 -1, float %value, i32 %mask, i32 31)
  ret float %result
}
define internal i32 @gfx_agreed(i32 %value) alwaysinline {
  ret i32 %value
}
define internal float @gfx_exp2(float %x) alwaysinline {
  %result = call float @llvm.nvvm.ex2.approx.f32(float %x)
  ret float %result
}
define internal float @gfx_fast_exp2(float %x) alwaysinline {
  %result = call float @llvm.nvvm.ex2.approx.ftz.f32(float %x)
  ret float %result
}
define internal float @gfx_fast_reciprocal(float %x) alwaysinline {
  %result = call float @llvm.nvvm.rcp.approx.ftz.f(float %x)
  ret float %result
}
define internal float @gfx_log2(float %x) alwaysinline {
  %result = call float @llvm.nvvm.lg2.approx.f(float %x)
  ret float %result
}
"""


def _ptxas(ptx: str, arch: Architecture) -> tuple[bytes, str]:
    """The cubin, and the assembler's report on it."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = ["ptxas", "-v", f"-arch={arch.name}", source.name, "-o", cubin.name]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return cubin.read_bytes(), done.stderr


def _ptx(kernel: Kernel, lowered: Lowered, arch: Architecture) -> str:
    body = with_known_range(lowered.body, "llvm.nvvm.read.ptx.sreg.ctaid.x", kernel.workgroups)
    body = with_known_range(body, "llvm.nvvm.read.ptx.sreg.tid.x", kernel.threads)
    source = f"""
define ptx_kernel void @{kernel.name}({lowered.parameters})
    convergent "nvvm.maxntid"="{kernel.threads}" {{
{body}}}
{lowered.declarations}
{matrix_function(kernel.instruction)}
{transfer_functions(body, arch)}
{_LIBRARY}"""
    target = gpu_machine(TRIPLES[arch.vendor], arch.name, "+ptx80")
    return str(target.emit_assembly(optimise(source, target)))


def assemble(kernel: Kernel, arch: Architecture) -> Binary:
    lowered = lower(kernel, arch)
    ptx = _ptx(kernel, lowered, arch)
    cubin, report = _ptxas(ptx, arch)
    if " 0 bytes spill stores" not in report:
        # Left to itself, ptxas spills to reach an occupancy that nobody asked for.
        ptx = replaced(ptx, ".maxntid", ".minnctapersm 1\n.maxntid", "the launch bounds")
        cubin, report = _ptxas(ptx, arch)

    def reported(unit: str) -> int:
        return int(re.findall(rf"(\d+) {unit}", report)[0])

    resources = Resources(
        kernel=kernel.name,
        arch=arch.name,
        wave_size=arch.wave_size,
        max_threads=kernel.threads,
        lds_bytes=kernel.lds_bytes,
        registers=reported("registers"),
        scalar_registers=0,
        spills=reported("bytes spill stores") // 4,
        scratch_bytes=reported("bytes stack frame"),
    )
    launch = kernel.workgroups, kernel.threads, lowered.args, kernel.writes
    return Binary(cubin, "", *launch, resources, dynamic_lds_bytes=kernel.lds_bytes)
