"""Translates loads, stores and barriers. Each access goes by way of a check in the runtime."""

import re

from hwparams.dtypes import BFLOAT16, LLVM_SCALAR_BYTES
from tuner.compiler.transfer_calls import WAIT_FOR_LOADS, descriptor_flags
from tuner.emulator.coroutine import BARE_BARRIER, FENCED_BARRIER, Coroutine, are_zero, refuse
from tuner.emulator.lanes import from_lane
from tuner.emulator.runtime import LDS_ACCESS_BYTES, LOAD_TO_LDS_BYTES

MAX_ACCESS_BYTES = 64
BUFFER_LOAD_BYTES = (1, 2, 4, 8, 16)
DESCRIPTOR = "<2 x i64>"
"""What stands for a buffer descriptor: its base and its range."""
_TYPE = r"(?:<(?P<lanes>\d+) x )?(?P<scalar>i8|i16|i32|i64|half|bfloat|float)>?"
_POINTER = r"ptr addrspace\((?P<space>[13])\) (?P<pointer>.+), align (?P<align>\d+)"
LOAD = re.compile(rf"(?P<result>%\S+) = load (?P<type>{_TYPE}), {_POINTER}")
STORE = re.compile(rf"store (?P<type>{_TYPE}) (?P<value>.+?), {_POINTER}")


def _size_bytes(type_: re.Match[str]) -> int:
    scalar = BFLOAT16.llvm if type_["scalar"] == "bfloat" else type_["scalar"]
    return int(type_["lanes"] or 1) * int(LLVM_SCALAR_BYTES[scalar])


def access(code: Coroutine, match: re.Match[str]) -> None:
    size = _size_bytes(match)
    writes, in_lds = match.re is STORE, match["space"] == "3"
    if size > MAX_ACCESS_BYTES or (in_lds and size not in LDS_ACCESS_BYTES):
        raise refuse(f"an access of {size} bytes")
    if in_lds and code.addresses_only:
        if not writes:
            code.lines.append(f"{match['result']} = freeze {match['type']} poison")
        return
    code.released &= not in_lds
    address = code.emit(f"ptrtoint ptr {match['pointer']} to i64")
    common = f"ptr %cpu.state, i64 {code.emit(f'freeze i64 {address}')}"
    if in_lds:
        routine = f"cpu_lds_{'write' if writes else 'read'}{size}"
        host = code.emit(f"call ptr @{routine}({common}, i64 {max(int(match['align']), 2)})")
    else:
        sizes = f"i64 {size}, i64 {match['align']}, i1 zeroext {int(writes)}"
        host = code.emit(f"call ptr @cpu_global({common}, {sizes})")
    if not writes:
        code.lines.append(f"{match['result']} = load {match['type']}, ptr {host}, align 1")
    elif not code.addresses_only:
        code.lines.append(f"store {match['type']} {match['value']}, ptr {host}, align 1")


def _descriptor(code: Coroutine, result: str, args: list[str]) -> None:
    base, stride, size, flags = args
    if not are_zero([stride]) or flags.split() != ["i32", str(descriptor_flags(code.arch))]:
        raise refuse(f"a buffer descriptor that is not of plain bytes on {code.arch.name}")
    address = code.emit(f"ptrtoint {base} to i64")
    with_base = code.emit(f"insertelement {DESCRIPTOR} poison, i64 {address}, i32 0")
    code.lines.append(f"{result} = insertelement {DESCRIPTOR} {with_base}, {size}, i32 1")


def _buffer_source(
    code: Coroutine, descriptor: str, offset: str, others: list[str], size: int
) -> str:
    """Where on the host a buffer load finds its bytes, or its zeros."""
    if size not in BUFFER_LOAD_BYTES or not are_zero(others):
        raise refuse("a buffer load of an odd size, or with a second offset or a cache policy")
    fields = code.emit(f"freeze {descriptor}")
    base, range_ = (code.emit(f"extractelement {DESCRIPTOR} {fields}, i32 {n}") for n in (0, 1))
    place = f"i64 {base}, i64 {range_}, i32 {code.emit(f'freeze {offset}')}"
    return code.emit(f"call ptr @cpu_buffer(ptr %cpu.state, {place}, i64 {size})")


def _buffer_load(code: Coroutine, result: str, type_: str, args: list[str]) -> None:
    if not (loaded := re.fullmatch(_TYPE, type_)):
        raise refuse(f"a buffer load of {type_}")
    host = _buffer_source(code, args[0], args[1], args[2:], _size_bytes(loaded))
    code.lines.append(f"{result} = load {type_}, ptr {host}, align 1")


def _load_to_lds(code: Coroutine, args: list[str]) -> None:
    """The bytes are copied at once, but count as in flight until the thread waits."""
    descriptor, pointer, size_argument, offset, *others = args
    size = int(size_argument.split()[1])
    if size not in LOAD_TO_LDS_BYTES or size > code.arch.load_to_lds_bytes:
        raise refuse(f"a load of {size} bytes to LDS as {code.arch.name}")
    source = _buffer_source(code, descriptor, offset, others, size)
    code.lines.append("store i1 1, ptr %cpu.in_flight")
    if code.addresses_only:
        return
    code.released = False
    start = f"%cpu.start{len(code.lines)}"
    from_lane(code, start, "i32", f"i32 {code.emit(f'ptrtoint {pointer} to i32')}", "0")
    own = code.emit(f"add i32 {start}, {code.emit(f'mul i32 %cpu.lane, {size}')}")
    address = code.emit(f"freeze i64 {code.emit(f'zext i32 {own} to i64')}")
    target = code.emit(f"call ptr @cpu_lds_land{size}(ptr %cpu.state, i64 {address}, i64 {size})")
    loaded = code.emit(f"load <{size} x i8>, ptr {source}, align 1")
    code.lines.append(f"store <{size} x i8> {loaded}, ptr {target}, align 1")


def require_loads_landed(code: Coroutine) -> None:
    in_flight = code.emit("load i1, ptr %cpu.in_flight")
    code.lines.append(f"call void @cpu_require_landed(ptr %cpu.state, i1 zeroext {in_flight})")


def memory_intrinsic(code: Coroutine, name: str, result: str, type_: str, args: list[str]) -> bool:
    """Translates the call and returns True, if it is of one. `name` lacks `llvm.amdgcn.`."""
    if name.startswith("make.buffer.rsrc."):
        _descriptor(code, result, args)
    elif name == "raw.ptr.buffer.load.lds":
        _load_to_lds(code, args)
    elif name.startswith("raw.ptr.buffer.load."):
        _buffer_load(code, result, type_, args)
    elif name == "s.waitcnt" and args == [f"i32 {WAIT_FOR_LOADS}"] and not code.arch.is_rdna:
        code.lines.append("store i1 0, ptr %cpu.in_flight")
    elif name == "s.barrier":
        require_loads_landed(code)
        if not code.addresses_only:
            code.suspend(FENCED_BARRIER if code.released else BARE_BARRIER)
    else:
        return False
    return True
