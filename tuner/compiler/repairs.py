"""Repairs of the LLVM text that TVM generates.

Each goes by a pattern, and a pattern that stops matching would give slow or wrong kernels without
a word. So each repair also checks, by a looser pattern, that nothing is left for it to do.
"""

import math
import re

from hwparams.dtypes import LLVM_SCALAR_BYTES

_MAX_ALIGNMENT = 16
_VECTOR_ACCESS = re.compile(r"((?:load|store) <(\d+) x (\w+)>.*, align )\d+")
_PLUS_CONSTANT = re.compile(r"(%\d+) = add nsw i32 (%\S+), (-?\d+)$", re.M)
_ADDRESS = re.compile(
    r"(%\d+) = getelementptr inbounds (\w+), ptr( addrspace\([13]\))?"
    r" (%[a-zA-Z]\w*|@\S+), i32 (%\S+)$",
    re.M,
)


class RepairError(RuntimeError):
    def __init__(self, repair: str, found: str) -> None:
        super().__init__(f"cannot repair {repair}, since the generated text has changed: {found}")


def _require_none(pattern: str, text: str, repair: str) -> None:
    if found := re.search(pattern, text, re.M):
        line_start = text.rfind("\n", 0, found.start()) + 1
        raise RepairError(repair, text[line_start:].partition("\n")[0].strip())


def replaced(text: str, old: str, new: str, repair: str) -> str:
    if old not in text:
        raise RepairError(repair, f"it has no {old!r}")
    return text.replace(old, new)


def kernel_of(module: str) -> tuple[str, str]:
    """Its parameters and body. TVM's half-precision helpers and its attributes stay behind."""
    pattern = r"^define [^@]*@\w+_kernel\(([^\n]*)\)[^\n]*\n(.*?)^}"
    if not (function := re.search(pattern, module, re.M | re.S)):
        raise RepairError("the kernel", "it defines none")
    return function[1], function[2]


def intrinsic_declarations(module: str, body: str) -> str:
    declarations = "\n".join(re.findall(r"^(declare [^@]*@llvm\..*\))(?: #\d+)?$", module, re.M))
    for call in set(re.findall(r"@llvm\.[\w.]+\(", body)):
        if call not in declarations:
            raise RepairError("the declarations", f"it has none of {call})")
    return declarations


def with_aligned_parameters(parameters: str) -> str:
    """Every buffer starts at a multiple of the widest access."""
    aligned = []
    for parameter in parameters.split(", "):
        if not (found := re.fullmatch(r"(ptr(?: addrspace\(1\))?)(?: noalias)? (%\w+)", parameter)):
            raise RepairError("the parameters", parameter)
        aligned.append(f"{found[1]} noalias align {_MAX_ALIGNMENT} {found[2]}")
    return ", ".join(aligned)


def without_metadata(body: str) -> str:
    """TVM's alias information names heap addresses, so it would make builds differ."""
    body = re.sub(r", !(tbaa|prof) !\d+", "", body)
    _require_none("!", body, "the metadata")
    return body


def without_assumptions(body: str) -> str:
    body = re.sub(r"^.*@llvm\.assume\(.*\n", "", body, flags=re.M)
    _require_none(r"@\S*assum", body, "the assumptions")
    return body


def with_wrapping_integers(body: str) -> str:
    """TVM promises that no integer overflows. Addresses do not, but 64-bit values may wrap."""
    body = re.sub(r"\b(add|sub|mul) n[su]w i64", r"\1 i64", body)
    _require_none(r"= \w+( n[su]w)+ (<\d+ x )?i64", body, "the overflow flags")
    return body


def with_register_arrays(body: str) -> str:
    """As a counted allocation, a register array is not split up but made one long vector, which
    AMD's back end copies about, waiting for every load as it goes."""
    body = re.sub(r"alloca (.+), i32 (\d+)", r"alloca [\2 x \1]", body)
    _require_none(r"= alloca [^,\n]*, (?!align)", body, "the register arrays")
    return body


def with_aligned_vectors(body: str) -> str:
    """TVM aligns a vector like one of its elements, and LLVM would load those one by one."""

    def aligned(access: re.Match[str]) -> str:
        size = int(access[2]) * LLVM_SCALAR_BYTES[access[3]]
        return f"{access[1]}{min(_MAX_ALIGNMENT, size)}"

    unmatched = _VECTOR_ACCESS.sub("", body)
    _require_none(r"(= load|^ *store) [^,%\n]*<", unmatched, "the alignment of vectors")
    return _VECTOR_ACCESS.sub(aligned, body)


def with_split_addresses(body: str, max_immediate: int) -> str:
    """Rewrites each address as base + an unsigned 32-bit offset + a constant.

    That is the form of a GPU's memory instructions. Left alone, LLVM mixes the constant into
    the offset and widens the sum, at several instructions an access.
    """
    # Buffers have names and register arrays have numbers. A constant index needs no repair.
    into_a_buffer = r"= getelementptr .* [%@][a-zA-Z]\S*, .*%"
    _require_none(into_a_buffer, _ADDRESS.sub("", body), "the addresses")
    sums = {name: (varying, int(fixed)) for name, varying, fixed in _PLUS_CONSTANT.findall(body)}
    # What the kernel builder has bound is called %v, and is the varying part as a whole.
    any_sums = dict(re.findall(r"(%(?!v\d* )\S+) = (add .*, -?\d+)\b", body))

    def split(address: re.Match[str]) -> str:
        name, element, space, base, index = address.groups("")
        if index in any_sums and index not in sums:
            raise RepairError("the constants in addresses", f"{index} = {any_sums[index]}")
        varying, fixed = sums.get(index, (index, 0))
        size = LLVM_SCALAR_BYTES[element]
        temporary = f"%address.{name[1:]}"
        if space == " addrspace(3)":
            immediate = fixed * size
            offset = f"i32 {temporary}.bytes"
        else:
            immediate = int(math.fmod(fixed * size, max_immediate))
            offset = f"i64 {temporary}.wide"
        return f"""
  {temporary}.scaled = mul i32 {varying}, {size}
  {temporary}.bytes = add i32 {temporary}.scaled, {fixed * size - immediate}
  {temporary}.wide = zext i32 {temporary}.bytes to i64
  {temporary} = getelementptr i8, ptr{space} {base}, {offset}
  {name} = getelementptr i8, ptr{space} {temporary}, i32 {immediate}"""

    return _ADDRESS.sub(split, body)


def with_lds_named(body: str, module: str) -> str:
    """Each vendor's assembler declares LDS its own way, as @lds."""
    for name in re.findall(r"^(@\S+) = .*addrspace\(3\) global", module, re.M):
        body = re.sub(rf"{re.escape(name)}\b", "@lds", body)
    _require_none(r"ptr addrspace\(3\) @(?!lds\b)", body, "the name of LDS")
    return body


def with_known_range(body: str, intrinsic: str, extent: int) -> str:
    """Tells LLVM that the number of a workgroup or a thread is below `extent`."""
    call = f"i32 @{intrinsic}("
    return replaced(body, call, f"range(i32 0, {extent}) {call}", "the range of an id")
