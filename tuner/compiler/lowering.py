"""TIR to unoptimised LLVM IR, by TVM, mended so that it is safe to optimise."""

import re
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from hwparams.architectures import Architecture
from strategies.interface import Kernel
from tuner.compiler import repairs
from tuner.errors import TrialError

TRIPLES = {"amd": "amdgcn-amd-amdhsa", "nvidia": "nvptx64-nvidia-cuda"}

# TVM's GPU builders optimise, and run LLVM's back end twice, before anything can be mended.
# Its plain LLVM builder does neither, and finds the code generator under these names.
for _triple, _generator in (("amdgcn", "rocm"), ("nvptx64", "nvptx")):
    tvm_ffi.register_global_func(
        f"tvm.codegen.llvm.target_{_triple}",
        tvm_ffi.get_global_func(f"tvm.codegen.llvm.target_{_generator}"),
        override=True,
    )

_IMMEDIATES = {"amd": 1 << 11, "nvidia": 1 << 23}


@dataclass(frozen=True)
class Lowered:
    args: tuple[str, ...]
    """The buffers that the kernel uses, in argument order."""
    parameters: str
    body: str
    declarations: str


def _device_function(kernel: Kernel, arch: Architecture) -> tvm.IRModule:
    # The kind only tells host from device code here; "rocm" would go looking for ROCm.
    target = {"kind": "cuda", "arch": "sm_90", "thread_warp_size": arch.wave_size}
    module = tvm.IRModule({kernel.name: kernel.function})
    for step in (
        tirx.transform.BindTarget(tvm.target.Target(target, host="llvm")),
        tirx.transform.UnrollLoop(),
        tirx.transform.SplitHostDevice(),
    ):
        module = step(module)
    return tvm.IRModule({"kernel": module[f"{kernel.name}_kernel"]})


def _generated(module: tvm.IRModule, arch: Architecture) -> str:
    target = {"kind": "llvm", "mtriple": TRIPLES[arch.vendor], "mcpu": arch.name, "opt-level": 0}
    built = tvm_ffi.get_global_func("target.build.llvm")(module, tvm.target.Target(target))
    return str(built.inspect_source("ll"))


def lower(kernel: Kernel, arch: Architecture) -> Lowered:
    module = _device_function(kernel, arch)
    text = _generated(module, arch)
    parameters, body = repairs.kernel_of(text)
    if re.search(r"addrspacecast \(?ptr addrspace\(3\)", body):
        raise TrialError("lds-cast", "an LDS pointer is cast to another address space")
    body = repairs.without_assumptions(body)
    body = repairs.without_metadata(body)
    body = repairs.with_wrapping_integers(body)
    body = repairs.with_register_arrays(body)
    body = repairs.with_aligned_vectors(body)
    body = repairs.with_split_addresses(body, _IMMEDIATES[arch.vendor])
    body = repairs.with_lds_named(body, text)
    return Lowered(
        args=tuple(param.name.removesuffix("_ptr") for param in module["kernel"].params),
        parameters=repairs.with_aligned_parameters(parameters),
        body=body,
        declarations=repairs.intrinsic_declarations(text, body),
    )
