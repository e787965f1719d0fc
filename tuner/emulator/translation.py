"""Turns an AMD kernel's LLVM IR into a coroutine for the host, one for each work-item.

The IR may come from a stranger's bundle. Only known instructions get through, each memory access
goes by way of a check, and nothing is left whose behaviour LLVM takes as undefined.
"""

import re
from dataclasses import dataclass

import llvmlite.binding as llvm

from hwparams.architectures import Architecture
from tuner.emulator.coroutine import Coroutine, refuse
from tuner.emulator.lanes import lane_intrinsic
from tuner.emulator.memory import (
    DESCRIPTOR,
    LOAD,
    STORE,
    access,
    memory_intrinsic,
    require_loads_landed,
)

MAX_FRAME_BYTES = 1 << 15
_SMALLEST_NORMAL = "0x3810000000000000"
"""2^-126, as LLVM writes a float."""
_HINTS = ("llvm.assume", "sched.barrier")

_PLAIN = re.compile(
    r"add|sub|mul|shl|[la]shr|and|or|xor|f(add|sub|mul|div|neg)|[if]cmp|select|phi|freeze|bitcast"
    r"|trunc|[sz]ext|fp(ext|trunc|tosi|toui)|[su]itofp|getelementptr|(extract|insert)element"
    r"|shufflevector"
)
_PURE_INTRINSIC = re.compile(
    r"llvm\.(fmuladd|fma|sqrt|fabs|copysign|rint|roundeven|floor|ceil|trunc|exp2|log2|is\.fpclass"
    r"|m(ax|in)(imum|num)|[su]m(in|ax)|[su]cmp|abs|[su](add|sub)\.sat|fsh[lr]|ctpop|bswap"
    r"|bitreverse)\.[\w.]+"
)
_PROMISES = re.compile(
    r" (nuw|nsw|nusw|exact|disjoint|nneg|samesign|inbounds|noundef|tail|nnan|ninf|fast)(?= )"
    r"| (nonnull|readonly|readnone|writeonly|align \d+)(?= )| (captures|dereferenceable)\([^)]*\)"
    r"| (range|nofpclass)\([^)]*\)|, !.*| #\d+$| *;.*"
)
_CALL = re.compile(
    r"(?:(?P<result>%\S+) = )?call (?P<type>[^@%]+) @(?P<name>[\w.]+)\((?P<args>[^@]*)\)"
)
_DIVISION = re.compile(r"(%\S+) = ([su])(div|rem) (i(\d+)) (\S+), (\S+)")
_BRANCH = re.compile(r"(br|switch) (i\d+) (\S+), (.*)")


@dataclass(frozen=True)
class Translation:
    source: str
    """Defines @start(state, workgroup, thread), which gives a suspended coroutine."""
    arguments: int
    lds_bytes: int


def _division(
    code: Coroutine, result: str, sign: str, op: str, type_: str, bits: str, *operands: str
) -> None:
    dividend, divisor = (code.emit(f"freeze {type_} {operand}") for operand in operands)
    traps = code.emit(f"icmp eq {type_} {divisor}, 0")
    if sign == "s":
        lowest = code.emit(f"icmp eq {type_} {dividend}, {-(1 << int(bits) - 1)}")
        overflows = code.emit(f"and i1 {lowest}, {code.emit(f'icmp eq {type_} {divisor}, -1')}")
        traps = code.emit(f"or i1 {traps}, {overflows}")
    safe = code.emit(f"select i1 {traps}, {type_} 1, {type_} {divisor}")
    code.lines.append(f"{result} = {sign}{op} {type_} {dividend}, {safe}")


def _flushed_float(code: Coroutine, value: str) -> str:
    """A subnormal becomes a zero of its sign."""
    size = code.emit(f"call float @llvm.fabs.f32({value})")
    is_subnormal = code.emit(f"fcmp olt float {size}, {_SMALLEST_NORMAL}")
    zero = code.emit(f"fmul {value}, 0.0")
    return code.emit(f"select i1 {is_subnormal}, float {zero}, {value}")


def _call(code: Coroutine, match: re.Match[str]) -> None:
    result, name = match["result"], match["name"]
    args = re.findall(r"(?:<[^>]*>|\([^)]*\)|[^,<(])+", match["args"])
    short = name.removeprefix("llvm.amdgcn.")
    if _PURE_INTRINSIC.fullmatch(name):
        code.lines.append(match[0])
    elif short in ("workgroup.id.x", "workitem.id.x"):
        code.lines.append(f"{result} = trunc i64 %cpu.{short.partition('.')[0]} to i32")
    elif short in ("mbcnt.lo", "mbcnt.hi"):
        below = code.emit(f"and {args[0]}, %cpu.below.{short[-2:]}")
        count = code.emit(f"call i32 @llvm.ctpop.i32(i32 {below})")
        code.lines.append(f"{result} = add {args[1]}, {count}")
    elif short == "exp2.f32":
        power = code.emit(f"call float @llvm.exp2.f32({args[0]})")
        code.lines.append(f"{result} = freeze float {_flushed_float(code, f'float {power}')}")
    elif short == "rcp.f32":
        quotient = code.emit(f"fdiv float 1.0, {_flushed_float(code, args[0])}")
        code.lines.append(f"{result} = freeze float {_flushed_float(code, f'float {quotient}')}")
    elif short == "fdot2" and args[3].strip() == "i1 false":
        left, right = (code.emit(f"fpext {pair} to <2 x float>") for pair in args[:2])
        products = code.emit(f"fmul <2 x float> {left}, {right}")
        addends = f"{args[2]}, <2 x float> {products}"
        code.lines.append(f"{result} = call float @llvm.vector.reduce.fadd.v2f32({addends})")
    elif short not in _HINTS:
        parts = code, short, result, match["type"], args
        if not (memory_intrinsic(*parts) or lane_intrinsic(*parts)):
            raise refuse(f"the intrinsic {name}")


def _translate_line(code: Coroutine, text: str) -> None:
    opcode = text.partition(" = ")[2].partition(" ")[0]
    if re.fullmatch(r'fence syncscope\("\w+"\) \w+', text):
        code.released |= not text.endswith("acquire")
    elif '"' in text or "cpu." in text:
        raise refuse(f"`{text}`")
    elif match := _CALL.fullmatch(text):
        _call(code, match)
    elif "@" in text:
        raise refuse(f"`{text}`")
    elif match := LOAD.fullmatch(text) or STORE.fullmatch(text):
        access(code, match)
    elif match := _DIVISION.fullmatch(text):
        _division(code, *match.groups())
    elif match := _BRANCH.fullmatch(text):
        condition = code.emit(f"freeze {match[2]} {match[3]}")
        code.lines.append(f"{match[1]} {match[2]} {condition}, {match[4]}")
    elif text == "ret void":
        require_loads_landed(code)
        code.lines.append("br label %cpu.end")
    elif text.endswith(":"):
        code.block, code.released = text[:-1], False
        code.lines.append(text)
    elif _PLAIN.fullmatch(opcode) or re.fullmatch(r"br label \S+|i\d+ \S+, label \S+|]", text):
        code.lines.append(text)
    else:
        raise refuse(f"`{text}`")


def translate(llvm_ir: str, kernel: str, arch: Architecture, addresses_only: bool) -> Translation:
    """With `addresses_only`, the kernel touches no LDS and stores nothing: it only shows, and
    far faster, which global addresses it uses."""
    try:
        module = llvm.parse_assembly(llvm_ir)
        module.verify()
        function = module.get_function(kernel)
    except (RuntimeError, NameError) as error:
        raise refuse(f"this LLVM IR: {str(error)[:200]}") from error
    names = [argument.name for argument in function.arguments]
    lds = [str(variable) for variable in module.global_variables if variable.name == "lds"]
    declared = re.search(r"addrspace\(3\) global \[(\d+) x i8]", "".join(lds))
    blocks = [str(block) for block in function.blocks]
    if not blocks or not all(re.fullmatch(r"\w+", name) for name in names):
        raise refuse(f"{kernel}, which has no body or odd arguments")
    code = Coroutine(arch, addresses_only)
    for line in "\n".join(blocks).splitlines():
        text = re.sub(r"@lds\b", "inttoptr (i64 4294967296 to ptr)", _PROMISES.sub("", line))
        text = text.replace("ptr addrspace(8)", DESCRIPTOR)
        if text.strip():
            _translate_line(code, text.strip())
    arguments = "\n".join(
        f"%{name} = inttoptr i64 {(number << 40) + (1 << 39)} to ptr"
        for number, name in enumerate(names)
    )
    source = f"""
define ptr @start(ptr %cpu.state, i64 %cpu.workgroup, i64 %cpu.workitem) presplitcoroutine {{
cpu.entry:
  %cpu.in_flight = alloca i1
  %cpu.id = call token @llvm.coro.id(i32 64, ptr null, ptr null, ptr null)
  %cpu.size = call i64 @llvm.coro.size.i64()
  %cpu.padded = add i64 %cpu.size, 63
  %cpu.stride = and i64 %cpu.padded, -64
  %cpu.fits = icmp ule i64 %cpu.stride, {MAX_FRAME_BYTES}
  br i1 %cpu.fits, label %cpu.begin, label %cpu.too_large
cpu.too_large:
  %cpu.spare = call ptr @cpu_fault(ptr %cpu.state, i64 10, i64 0)
  ret ptr null
cpu.begin:
  %cpu.frames_field = getelementptr i64, ptr %cpu.state, i64 14
  %cpu.frames = load ptr, ptr %cpu.frames_field
  %cpu.offset = mul i64 %cpu.workitem, %cpu.stride
  %cpu.frame = getelementptr i8, ptr %cpu.frames, i64 %cpu.offset
  %cpu.handle = call ptr @llvm.coro.begin(token %cpu.id, ptr %cpu.frame)
  %cpu.created = call i8 @llvm.coro.suspend(token none, i1 0)
  %cpu.started = icmp eq i8 %cpu.created, 0
  br i1 %cpu.started, label %cpu.prologue, label %cpu.exit
cpu.prologue:
  store i1 0, ptr %cpu.in_flight
  %cpu.place = getelementptr i64, ptr %cpu.state, i64 5
  %cpu.wide_lane = and i64 %cpu.workitem, {arch.wave_size - 1}
  %cpu.lane = trunc i64 %cpu.wide_lane to i32
  %cpu.bit = shl i64 1, %cpu.wide_lane
  %cpu.below = sub i64 %cpu.bit, 1
  %cpu.below.lo = trunc i64 %cpu.below to i32
  %cpu.upper = lshr i64 %cpu.below, 32
  %cpu.below.hi = trunc i64 %cpu.upper to i32
{arguments}
  br label %{code.lines[0][:-1]}
{code.body()}
cpu.end:
  store i64 0, ptr %cpu.place
  %cpu.ended = call i8 @llvm.coro.suspend(token none, i1 0)
  br label %cpu.exit
cpu.exit:
  call void @llvm.coro.end(ptr %cpu.handle, i1 0, token none)
  ret ptr %cpu.handle
}}"""
    return Translation(source, len(names), int(declared[1]) if declared else 0)
