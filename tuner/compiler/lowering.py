"""TIR to unoptimised LLVM IR, by TVM, mended so that it is safe to optimise."""

import math
import re
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from hwparams.architectures import Architecture
from strategies.interface import Kernel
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
_SCALAR_BYTES = {"i8": 1, "i16": 2, "half": 2, "i32": 4, "float": 4, "i64": 8}
_VECTOR_ACCESS = re.compile(r"((?:load|store) <(\d+) x (\w+)>.*, align )\d+")
_PLUS_CONSTANT = re.compile(r"(%\d+) = add nsw i32 (%\S+), (-?\d+)$", re.M)
_ADDRESS = re.compile(
    r"(%\d+) = getelementptr inbounds (\w+), ptr( addrspace\([13]\))?"
    r" (%[a-zA-Z]\w*|@\S+), i32 (%\S+)$",
    re.M,
)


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


def _natural_alignment(access: re.Match[str]) -> str:
    return f"{access[1]}{min(16, int(access[2]) * _SCALAR_BYTES[access[3]])}"


def _split_addresses(body: str, max_immediate: int) -> str:
    """Rewrites each address as base + an unsigned 32-bit offset + a constant.

    That is the form of a GPU's memory instructions. Left alone, LLVM mixes the constant into
    the offset and widens the sum, at several instructions an access.
    """
    sums = {name: (varying, int(fixed)) for name, varying, fixed in _PLUS_CONSTANT.findall(body)}

    def split(address: re.Match[str]) -> str:
        name, element, space, base, index = address.groups("")
        varying, fixed = sums.get(index, (index, 0))
        size, temporary = _SCALAR_BYTES[element], f"%address.{name[1:]}"
        in_lds = "3" in space
        immediate = fixed * size if in_lds else int(math.fmod(fixed * size, max_immediate))
        offset = f"i32 {temporary}.bytes" if in_lds else f"i64 {temporary}.wide"
        return f"""
  {temporary}.scaled = mul i32 {varying}, {size}
  {temporary}.bytes = add i32 {temporary}.scaled, {fixed * size - immediate}
  {temporary}.wide = zext i32 {temporary}.bytes to i64
  {temporary} = getelementptr i8, ptr{space} {base}, {offset}
  {name} = getelementptr i8, ptr{space} {temporary}, i32 {immediate}"""

    return _ADDRESS.sub(split, body)


def lower(kernel: Kernel, arch: Architecture) -> Lowered:
    module = _device_function(kernel, arch)
    target = {"kind": "llvm", "mtriple": TRIPLES[arch.vendor], "mcpu": arch.name, "opt-level": 0}
    built = tvm_ffi.get_global_func("target.build.llvm")(module, tvm.target.Target(target))
    text = built.inspect_source("ll")
    # Only the kernel is kept: TVM's half-precision helpers and its attributes stay behind.
    function = re.search(r"^define [^@]*@\w+_kernel\(([^\n]*)\)[^\n]*\n(.*?)^}", text, re.M | re.S)
    assert function is not None
    # TVM's alias information names heap addresses, so it would make builds differ.
    body = re.sub(r", !(tbaa|prof) !\d+", "", function[2])
    body = re.sub(r"^.*@llvm\.assume.*\n", "", body, flags=re.M)
    # TVM promises that no integer overflows. Addresses do not, but 64-bit values may wrap.
    body = re.sub(r"\b(add|sub|mul) n[su]w i64", r"\1 i64", body)
    if re.search(r"addrspacecast \(?ptr addrspace\(3\)", body):
        raise TrialError("lds-cast", "an LDS pointer is cast to another address space")
    # As a counted allocation, a register array is not split up but made one long vector, which
    # AMD's back end copies about, waiting for every load as it goes.
    body = re.sub(r"alloca (.+), i32 (\d+)", r"alloca [\2 x \1]", body)
    body = _split_addresses(_VECTOR_ACCESS.sub(_natural_alignment, body), _IMMEDIATES[arch.vendor])
    for name in re.findall(r"^(@\S+) = .*addrspace\(3\) global", text, re.M):
        body = re.sub(rf"{re.escape(name)}\b", "@lds", body)
    args = tuple(param.name.removesuffix("_ptr") for param in module["kernel"].params)
    return Lowered(
        args=args,
        parameters=function[1].replace("noalias", "").replace(" %", " noalias align 16 %"),
        body=body,
        declarations="\n".join(re.findall(r"^(declare [^@]*@llvm\..*\))(?: #\d+)?$", text, re.M)),
    )
