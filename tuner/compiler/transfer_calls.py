"""Defines `gfx_load_N` and `gfx_load_to_lds_N`, which load N bytes for each thread, or give zeros.

The bytes start `(shared + own) * element + fixed` bytes into a buffer of `size` bytes. All threads
agree on `shared`, neither it nor `own` is negative, and `fixed` is a constant. Memory is touched
only if both `all_want`, on which all threads agree, and `this_wants` hold.
"""

import re

from hwparams.architectures import Architecture

_PARAMETERS = (
    "i64 %size, i32 %element, i32 %shared, i32 %own, i64 %fixed, i1 %all_want, i1 %this_wants"
)
WAIT_FOR_LOADS = 0x0F70
"""The operand of gfx9's `s_waitcnt vmcnt(0)`: the other counters are at their largest."""

# LLVM waits for a load to LDS before every later read of LDS, unless it is told that the two
# never meet. They do only across a barrier, and no access is moved over one.
_LDS_SCOPES = """
!100 = !{!"LDS"}
!101 = !{!"loads to LDS", !100}
!102 = !{!"reads of LDS", !100}
!103 = !{!101}
!104 = !{!102}
"""
_AMD_LIBRARY = f"""
define internal i32 @gfx_lds_slot(i32 %own_bytes) alwaysinline convergent {{
  %first = call i32 @llvm.amdgcn.readfirstlane(i32 %own_bytes)
  ret i32 %first
}}
define internal i32 @gfx_wait_for_loads_to_lds() alwaysinline {{
  call void @llvm.amdgcn.s.waitcnt(i32 {WAIT_FOR_LOADS})
  ret i32 0
}}
{_LDS_SCOPES}"""
_NVIDIA_LIBRARY = """
define internal i32 @gfx_lds_slot(i32 %own_bytes) alwaysinline {
  ret i32 %own_bytes
}
define internal i32 @gfx_wait_for_loads_to_lds() alwaysinline {
  call void @llvm.nvvm.cp.async.wait.all()
  ret i32 0
}
define internal <4 x i32> @gfx_read_by_wave(i32 %address) alwaysinline convergent {
  %chunk = getelementptr i8, ptr addrspace(3) @lds, i32 %address
  %read = call {i32, i32, i32, i32} @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16(
      ptr addrspace(3) %chunk)
  %word0 = extractvalue {i32, i32, i32, i32} %read, 0
  %word1 = extractvalue {i32, i32, i32, i32} %read, 1
  %word2 = extractvalue {i32, i32, i32, i32} %read, 2
  %word3 = extractvalue {i32, i32, i32, i32} %read, 3
  %one = insertelement <4 x i32> poison, i32 %word0, i32 0
  %two = insertelement <4 x i32> %one, i32 %word1, i32 1
  %three = insertelement <4 x i32> %two, i32 %word2, i32 2
  %four = insertelement <4 x i32> %three, i32 %word3, i32 3
  ret <4 x i32> %four
}
"""
# By way of an integer, so that LLVM does not mark the load as read-only: ptxas would move such a
# load past barriers, down to its use.
_NVIDIA_SOURCE = """
  %wanted = and i1 %all_want, %this_wants
  %elements = add i32 %shared, %own
  %bytes = mul i32 %elements, %element
  %wide = zext i32 %bytes to i64
  %global = addrspacecast ptr %buffer to ptr addrspace(1)
  %start = ptrtoint ptr addrspace(1) %global to i64
  %address = add i64 %start, %wide
  %varying = inttoptr i64 %address to ptr addrspace(1)
  %source = getelementptr i8, ptr addrspace(1) %varying, i64 %fixed"""


def descriptor_flags(arch: Architecture) -> int:
    """The last word of a descriptor of plain bytes, as MLIR's AMDGPU dialect sets it. From gfx10
    on, it must also ask for the range check that compares the offset with the size."""
    return 0x31027000 if arch.is_rdna else 0x00027000


def _amd_source(arch: Architecture) -> str:
    """A negative constant goes into the base, since an offset has no sign. A load that is not
    wanted starts where the range ends, so that none lies partly inside."""
    return f"""
  %before = call i64 @llvm.smin.i64(i64 %fixed, i64 0)
  %shared_bytes = mul i32 %shared, %element
  %wide = zext i32 %shared_bytes to i64
  %start = getelementptr i8, ptr addrspace(1) %buffer, i64 %before
  %base = getelementptr i8, ptr addrspace(1) %start, i64 %wide
  %reach = sub i64 %size, %before
  %range = select i1 %all_want, i64 %reach, i64 0
  %descriptor = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1(
      ptr addrspace(1) %base, i16 0, i64 %range, i32 {descriptor_flags(arch)})
  %after = sub i64 %fixed, %before
  %after_bytes = trunc i64 %after to i32
  %own_bytes = mul i32 %own, %element
  %inside = add i32 %own_bytes, %after_bytes
  %outside = trunc i64 %reach to i32
  %offset = select i1 %this_wants, i32 %inside, i32 %outside"""


def _load(arch: Architecture, result: str, size_bytes: int) -> str:
    if arch.vendor == "amd":
        return f"""{_amd_source(arch)}
  %loaded = call {result} @llvm.amdgcn.raw.ptr.buffer.load(
      ptr addrspace(8) %descriptor, i32 %offset, i32 0, i32 0)
  ret {result} %loaded"""
    # A branch, since a select would have to wait for the load.
    return f"""{_NVIDIA_SOURCE}
  br i1 %wanted, label %load, label %skip
load:
  %loaded = load {result}, ptr addrspace(1) %source, align {size_bytes}
  ret {result} %loaded
skip:
  ret {result} zeroinitializer"""


def _load_to_lds(arch: Architecture, size_bytes: int) -> str:
    target = "%slot = getelementptr i8, ptr addrspace(3) @lds, i32 %target"
    if arch.vendor == "amd":
        return f"""{_amd_source(arch)}
  {target}
  call void @llvm.amdgcn.raw.ptr.buffer.load.lds(ptr addrspace(8) %descriptor,
      ptr addrspace(3) %slot, i32 {size_bytes}, i32 %offset, i32 0, i32 0, i32 0),
      !alias.scope !103, !noalias !104
  ret i32 0"""
    return f"""{_NVIDIA_SOURCE}
  {target}
  %taken = select i1 %wanted, i32 {size_bytes}, i32 0
  call void @llvm.nvvm.cp.async.cg.shared.global.{size_bytes}.s(
      ptr addrspace(3) %slot, ptr addrspace(1) %source, i32 %taken)
  ret i32 0"""


def transfer_functions(body: str, arch: Architecture) -> str:
    """The definitions of those that `body` calls."""
    is_amd = arch.vendor == "amd"
    parameters = f"{'ptr addrspace(1)' if is_amd else 'ptr'} %buffer, {_PARAMETERS}"
    functions = [_AMD_LIBRARY if is_amd else _NVIDIA_LIBRARY]
    for result, size in sorted(set(re.findall(r"call (.+) @gfx_load_(\d+)\(", body))):
        signature = f"{result} @gfx_load_{size}({parameters})"
        definition = _load(arch, result, int(size))
        functions.append(f"define internal {signature} alwaysinline {{{definition}\n}}")
    for size in sorted(set(re.findall(r"@gfx_load_to_lds_(\d+)\(", body))):
        signature = f"i32 @gfx_load_to_lds_{size}({parameters}, i32 %target)"
        definition = _load_to_lds(arch, int(size))
        functions.append(f"define internal {signature} alwaysinline {{{definition}\n}}")
    return "\n".join(functions)


def with_independent_lds_reads(body: str) -> str:
    """For AMD: lets reads of LDS go ahead while loads to LDS are in flight."""
    if "@gfx_load_to_lds_" not in body:
        return body
    return re.sub(
        r"= load .*, ptr addrspace\(3\) .*", r"\g<0>, !alias.scope !104, !noalias !103", body
    )
