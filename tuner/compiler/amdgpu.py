"""LLVM IR to an AMD code object, with nothing but wheels."""

import subprocess
import tempfile
from importlib.resources import files
from pathlib import Path

from hwparams.architectures import Architecture
from strategies.interface import Kernel
from tuner.compiler.binary import Binary
from tuner.compiler.code_object import read_resources
from tuner.compiler.llvm import gpu_machine, optimise
from tuner.compiler.lowering import TRIPLES, lower
from tuner.compiler.matrix_calls import matrix_function
from tuner.compiler.repairs import replaced, with_known_range
from tuner.compiler.shuffles import shuffle_function
from tuner.compiler.transfer_calls import transfer_functions, with_independent_lds_reads

# Version 5 loads from ROCm 5.7 on; LLVM's default, 6, needs ROCm 6.3.
# A bare s_barrier does not wait for LDS stores, hence the fences. They are tagged as local so
# that global loads may stay in flight.
_LIBRARY = """
define internal i32 @gfx_barrier() alwaysinline convergent {
  fence syncscope("workgroup") release, !mmra !1
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire, !mmra !1
  ret i32 0
}
define internal i32 @gfx_keep_order() alwaysinline convergent {
  call void @llvm.amdgcn.sched.barrier(i32 0)
  ret i32 0
}
define internal i32 @gfx_keep_loads_ahead() alwaysinline convergent {
  %nothing = call i32 @gfx_keep_order()
  ret i32 %nothing
}
define internal i32 @gfx_agreed(i32 %value) alwaysinline convergent {
  %scalar = call i32 @llvm.amdgcn.readfirstlane(i32 %value)
  ret i32 %scalar
}
define internal float @gfx_exp2(float %x) alwaysinline {
  %result = call float @llvm.exp2.f32(float %x)
  ret float %result
}
define internal float @gfx_fast_exp2(float %x) alwaysinline {
  %result = call float @llvm.amdgcn.exp2.f32(float %x)
  ret float %result
}
define internal float @gfx_fast_reciprocal(float %x) alwaysinline {
  %result = call float @llvm.amdgcn.rcp.f32(float %x)
  ret float %result
}
define internal float @gfx_log2(float %x) alwaysinline {
  %result = call float @llvm.log2.f32(float %x)
  ret float %result
}
define internal float @gfx_dot2(float %a, float %b, float %sum) alwaysinline {
  %left = bitcast float %a to <2 x half>
  %right = bitcast float %b to <2 x half>
  %result = call float @llvm.amdgcn.fdot2(<2 x half> %left, <2 x half> %right, float %sum, i1 false)
  ret float %result
}
!llvm.module.flags = !{!0}
!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}
!1 = !{!"amdgpu-synchronize-as", !"local"}
"""


def link(relocatable: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, linked = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        source.write_bytes(relocatable)
        linker = [str(files("ziglang") / "zig"), "ld.lld", "--no-undefined", "--threads=1"]
        subprocess.run([*linker, "-shared", source, "-o", linked], check=True)
        return linked.read_bytes()


def assemble(kernel: Kernel, arch: Architecture) -> Binary:
    lowered = lower(kernel, arch)
    attributes = {
        "amdgpu-flat-work-group-size": f"{kernel.threads},{kernel.threads}",
        "uniform-work-group-size": "true",
        "target-cpu": arch.name,
        "denormal-fp-math-f32": "ieee" if arch.fast_fma else "preserve-sign",
    }
    body = with_known_range(lowered.body, "llvm.amdgcn.workgroup.id.x", kernel.workgroups)
    body = with_known_range(body, "llvm.amdgcn.workitem.id.x", kernel.threads)
    body = with_independent_lds_reads(body)
    # Where a chip can, the launch leaves such arguments in registers, which saves a first load.
    # LLVM adds a header that loads them under firmware that does not.
    parameters = replaced(lowered.parameters, " noalias ", " inreg noalias ", "the parameters")
    source = f"""
@lds = internal addrspace(3) global [{kernel.lds_bytes} x i8] undef, align 16
define protected amdgpu_kernel void @{kernel.name}({parameters}) #0
    !reqd_work_group_size !2 {{
{body}}}
attributes #0 = {{ convergent {" ".join(f'"{k}"="{v}"' for k, v in attributes.items())} }}
!2 = !{{i32 {kernel.threads}, i32 1, i32 1}}
{lowered.declarations}
{matrix_function(kernel.instruction)}
{shuffle_function(arch)}
{transfer_functions(body, arch)}
{_LIBRARY}"""
    target = gpu_machine(TRIPLES[arch.vendor], arch.name)
    module = optimise(source, target)
    # Printed first, because the back end rewrites the module as it goes.
    llvm_ir = str(module)
    code = link(target.emit_object(module))
    (resources,) = read_resources(code)
    launch = kernel.workgroups, kernel.threads, lowered.args, kernel.writes
    return Binary(code, llvm_ir, *launch, resources)
