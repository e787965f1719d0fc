"""Turns an AMD kernel's LLVM IR into a coroutine for the host, one for each work-item.

The IR may come from a stranger's bundle. Only known instructions get through, each memory access
goes by way of a check, and nothing is left whose behaviour LLVM takes as undefined.
"""

import re
from dataclasses import dataclass

import llvmlite.binding as llvm
import ml_dtypes

from hwparams.architectures import Architecture
from hwparams.dtypes import BFLOAT16, FLOAT16, LLVM_SCALAR_BYTES, ElementType
from hwparams.matrix import MatrixInstruction
from tuner.compiler.transfer_calls import WAIT_FOR_LOADS, descriptor_flags
from tuner.emulator.runtime import AMD_MATRIX_INSTRUCTIONS, LDS_ACCESS_BYTES, LOAD_TO_LDS_BYTES
from tuner.errors import TrialError

MAX_FRAME_BYTES = 1 << 15
MAX_ACCESS_BYTES = 64
BUFFER_LOAD_BYTES = (1, 2, 4, 8, 16)
_SMALLEST_NORMAL = "0x3810000000000000"
"""2^-126, as LLVM writes a float."""
_CROSS_LANE, _BARE_BARRIER, _FENCED_BARRIER = 1, 2, 3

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
_TYPE = r"(?:<(?P<lanes>\d+) x )?(?P<scalar>i8|i16|i32|i64|half|bfloat|float)>?"
_POINTER = r"ptr addrspace\((?P<space>[13])\) (?P<pointer>.+), align (?P<align>\d+)"
_LOAD = re.compile(rf"(?P<result>%\S+) = load (?P<type>{_TYPE}), {_POINTER}")
_STORE = re.compile(rf"store (?P<type>{_TYPE}) (?P<value>.+?), {_POINTER}")
_CALL = re.compile(
    r"(?:(?P<result>%\S+) = )?call (?P<type>[^@%]+) @(?P<name>[\w.]+)\((?P<args>[^@]*)\)"
)
_DIVISION = re.compile(r"(%\S+) = ([su])(div|rem) (i(\d+)) (\S+), (\S+)")
_DESCRIPTOR = "<2 x i64>"
"""What stands for a buffer descriptor: its base and its range."""
_BRANCH = re.compile(r"(br|switch) (i\d+) (\S+), (.*)")


def _refuse(what: str) -> TrialError:
    return TrialError("emulation", f"the CPU cannot run {what}")


def _size_bytes(type_: re.Match[str]) -> int:
    scalar = BFLOAT16.llvm if type_["scalar"] == "bfloat" else type_["scalar"]
    return int(type_["lanes"] or 1) * int(LLVM_SCALAR_BYTES[scalar])


def _are_zero(arguments: list[str]) -> bool:
    return all(argument.split()[1:] == ["0"] for argument in arguments)


@dataclass(frozen=True)
class Translation:
    source: str
    """Defines @start(state, workgroup, thread), which gives a suspended coroutine."""
    arguments: int
    lds_bytes: int


class _Translator:
    def __init__(self, arch: Architecture, addresses_only: bool) -> None:
        self.arch, self.addresses_only = arch, addresses_only
        self.lines: list[str] = []
        self.block = ""
        self.last_part: dict[str, str] = {}
        """For each block, the label of its end once it has been split at suspensions."""
        self.released = False

    def emit(self, instruction: str) -> str:
        name = f"%cpu.{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def suspend(self, reason: int) -> None:
        place = len(self.lines) << 2 | reason
        self.lines.append(f"store i64 {place}, ptr %cpu.place")
        resumed = self.emit(
            f"icmp eq i8 {self.emit('call i8 @llvm.coro.suspend(token none, i1 0)')}, 0"
        )
        self.last_part[self.block] = label = f"cpu.after{place}"
        self.lines += [f"br i1 {resumed}, label %{label}, label %cpu.exit", f"{label}:"]

    def line(self, text: str) -> None:
        opcode = text.partition(" = ")[2].partition(" ")[0]
        if re.fullmatch(r'fence syncscope\("\w+"\) \w+', text):
            self.released |= not text.endswith("acquire")
        elif '"' in text or "cpu." in text:
            raise _refuse(f"`{text}`")
        elif match := _CALL.fullmatch(text):
            self.call(match)
        elif "@" in text:
            raise _refuse(f"`{text}`")
        elif match := _LOAD.fullmatch(text) or _STORE.fullmatch(text):
            self.access(match)
        elif match := _DIVISION.fullmatch(text):
            self.division(*match.groups())
        elif match := _BRANCH.fullmatch(text):
            condition = self.emit(f"freeze {match[2]} {match[3]}")
            self.lines.append(f"{match[1]} {match[2]} {condition}, {match[4]}")
        elif text == "ret void":
            self.require_loads_landed()
            self.lines.append("br label %cpu.end")
        elif text.endswith(":"):
            self.block, self.released = text[:-1], False
            self.lines.append(text)
        elif _PLAIN.fullmatch(opcode) or re.fullmatch(r"br label \S+|i\d+ \S+, label \S+|]", text):
            self.lines.append(text)
        else:
            raise _refuse(f"`{text}`")

    def division(
        self, result: str, sign: str, op: str, type_: str, bits: str, *operands: str
    ) -> None:
        dividend, divisor = (self.emit(f"freeze {type_} {operand}") for operand in operands)
        traps = self.emit(f"icmp eq {type_} {divisor}, 0")
        if sign == "s":
            lowest = self.emit(f"icmp eq {type_} {dividend}, {-(1 << int(bits) - 1)}")
            overflows = self.emit(f"and i1 {lowest}, {self.emit(f'icmp eq {type_} {divisor}, -1')}")
            traps = self.emit(f"or i1 {traps}, {overflows}")
        safe = self.emit(f"select i1 {traps}, {type_} 1, {type_} {divisor}")
        self.lines.append(f"{result} = {sign}{op} {type_} {dividend}, {safe}")

    def access(self, match: re.Match[str]) -> None:
        size = _size_bytes(match)
        writes, in_lds = match.re is _STORE, match["space"] == "3"
        if size > MAX_ACCESS_BYTES or (in_lds and size not in LDS_ACCESS_BYTES):
            raise _refuse(f"an access of {size} bytes")
        if in_lds and self.addresses_only:
            if not writes:
                self.lines.append(f"{match['result']} = freeze {match['type']} poison")
            return
        self.released &= not in_lds
        address = self.emit(f"ptrtoint ptr {match['pointer']} to i64")
        common = f"ptr %cpu.state, i64 {self.emit(f'freeze i64 {address}')}"
        if in_lds:
            routine = f"cpu_lds_{'write' if writes else 'read'}{size}"
            host = self.emit(f"call ptr @{routine}({common}, i64 {max(int(match['align']), 2)})")
        else:
            sizes = f"i64 {size}, i64 {match['align']}, i1 zeroext {int(writes)}"
            host = self.emit(f"call ptr @cpu_global({common}, {sizes})")
        if not writes:
            self.lines.append(f"{match['result']} = load {match['type']}, ptr {host}, align 1")
        elif not self.addresses_only:
            self.lines.append(f"store {match['type']} {match['value']}, ptr {host}, align 1")

    def call(self, match: re.Match[str]) -> None:
        result, name = match["result"], match["name"]
        args = re.findall(r"(?:<[^>]*>|\([^)]*\)|[^,<(])+", match["args"])
        short = name.removeprefix("llvm.amdgcn.")
        if _PURE_INTRINSIC.fullmatch(name):
            self.lines.append(match[0])
        elif short in ("workgroup.id.x", "workitem.id.x"):
            self.lines.append(f"{result} = trunc i64 %cpu.{short.partition('.')[0]} to i32")
        elif short in ("mbcnt.lo", "mbcnt.hi"):
            below = self.emit(f"and {args[0]}, %cpu.below.{short[-2:]}")
            count = self.emit(f"call i32 @llvm.ctpop.i32(i32 {below})")
            self.lines.append(f"{result} = add {args[1]}, {count}")
        elif short == "exp2.f32":
            power = self.emit(f"call float @llvm.exp2.f32({args[0]})")
            is_subnormal = self.emit(f"fcmp olt float {power}, {_SMALLEST_NORMAL}")
            self.lines.append(f"{result} = select i1 {is_subnormal}, float 0.0, float {power}")
        elif short.startswith("make.buffer.rsrc."):
            self.descriptor(result, args)
        elif short == "raw.ptr.buffer.load.lds":
            self.load_to_lds(args)
        elif short.startswith("raw.ptr.buffer.load."):
            self.buffer_load(result, match["type"], args)
        elif short == "s.waitcnt" and args == [f"i32 {WAIT_FOR_LOADS}"] and not self.arch.is_rdna:
            self.lines.append("store i1 0, ptr %cpu.in_flight")
        elif short == "readfirstlane.i32":
            self.first_lane(result, args[0])
        elif short == "s.barrier":
            self.require_loads_landed()
            if not self.addresses_only:
                self.suspend(_FENCED_BARRIER if self.released else _BARE_BARRIER)
        elif short == "ds.bpermute":
            last_lane = f"i32 {self.arch.wave_size - 1}"
            self.cross_lane(result, "permute", args[1], "i32", f"{args[0]}, {last_lane}")
        elif short == "fdot2" and args[3].strip() == "i1 false":
            left, right = (self.emit(f"fpext {pair} to <2 x float>") for pair in args[:2])
            products = self.emit(f"fmul <2 x float> {left}, {right}")
            addends = f"{args[2]}, <2 x float> {products}"
            self.lines.append(f"{result} = call float @llvm.vector.reduce.fadd.v2f32({addends})")
        elif short.startswith(("mfma", "wmma")):
            self.matrix(result, name, args)
        elif short not in ("llvm.assume", "sched.barrier"):
            raise _refuse(f"the intrinsic {name}")

    def descriptor(self, result: str, args: list[str]) -> None:
        base, stride, size, flags = args
        if not _are_zero([stride]) or flags.split() != ["i32", str(descriptor_flags(self.arch))]:
            raise _refuse(f"a buffer descriptor that is not of plain bytes on {self.arch.name}")
        address = self.emit(f"ptrtoint {base} to i64")
        with_base = self.emit(f"insertelement {_DESCRIPTOR} poison, i64 {address}, i32 0")
        self.lines.append(f"{result} = insertelement {_DESCRIPTOR} {with_base}, {size}, i32 1")

    def buffer_source(self, descriptor: str, offset: str, others: list[str], size: int) -> str:
        """Where on the host a buffer load finds its bytes, or its zeros."""
        if size not in BUFFER_LOAD_BYTES or not _are_zero(others):
            raise _refuse("a buffer load of an odd size, or with a second offset or a cache policy")
        fields = self.emit(f"freeze {descriptor}")
        base, range_ = (
            self.emit(f"extractelement {_DESCRIPTOR} {fields}, i32 {n}") for n in (0, 1)
        )
        place = f"i64 {base}, i64 {range_}, i32 {self.emit(f'freeze {offset}')}"
        return self.emit(f"call ptr @cpu_buffer(ptr %cpu.state, {place}, i64 {size})")

    def buffer_load(self, result: str, type_: str, args: list[str]) -> None:
        if not (loaded := re.fullmatch(_TYPE, type_)):
            raise _refuse(f"a buffer load of {type_}")
        host = self.buffer_source(args[0], args[1], args[2:], _size_bytes(loaded))
        self.lines.append(f"{result} = load {type_}, ptr {host}, align 1")

    def load_to_lds(self, args: list[str]) -> None:
        """The bytes are copied at once, but count as in flight until the thread waits."""
        descriptor, pointer, size_argument, offset, *others = args
        size = int(size_argument.split()[1])
        if size not in LOAD_TO_LDS_BYTES or size > self.arch.load_to_lds_bytes:
            raise _refuse(f"a load of {size} bytes to LDS as {self.arch.name}")
        source = self.buffer_source(descriptor, offset, others, size)
        self.lines.append("store i1 1, ptr %cpu.in_flight")
        if self.addresses_only:
            return
        self.released = False
        start = f"%cpu.start{len(self.lines)}"
        self.first_lane(start, f"i32 {self.emit(f'ptrtoint {pointer} to i32')}")
        own = self.emit(f"add i32 {start}, {self.emit(f'mul i32 %cpu.lane, {size}')}")
        address = self.emit(f"freeze i64 {self.emit(f'zext i32 {own} to i64')}")
        target = self.emit(
            f"call ptr @cpu_lds_land{size}(ptr %cpu.state, i64 {address}, i64 {size})"
        )
        loaded = self.emit(f"load <{size} x i8>, ptr {source}, align 1")
        self.lines.append(f"store <{size} x i8> {loaded}, ptr {target}, align 1")

    def require_loads_landed(self) -> None:
        in_flight = self.emit("load i1, ptr %cpu.in_flight")
        self.lines.append(f"call void @cpu_require_landed(ptr %cpu.state, i1 zeroext {in_flight})")

    def first_lane(self, result: str, value: str) -> None:
        self.cross_lane(result, "permute", value, "i32", "i32 0, i32 0")

    def cross_lane(
        self, result: str, routine: str, posted: str, type_: str, collected: str
    ) -> None:
        if self.addresses_only:
            self.lines.append(f"{result} = freeze {type_} poison")
            return
        self.lines.append(f"call void @cpu_post_{routine}(ptr %cpu.state, i32 %cpu.lane, {posted})")
        self.suspend(_CROSS_LANE)
        self.lines.append(
            f"{result} = call {type_} @cpu_collect_{routine}(ptr %cpu.state, {collected})"
        )

    def flushed(self, vector: str, lanes: int, source: ElementType) -> str:
        """Floats, with zero for each that is subnormal in the type that it came from."""
        floats = f"<{lanes} x float>"
        smallest = float(ml_dtypes.finfo(source.numpy).smallest_normal)
        size = self.emit(f"call {floats} @llvm.fabs({floats} {vector})")
        tiny = self.emit(f"fcmp olt {floats} {size}, splat (float {smallest:.200e})")
        return self.emit(
            f"select <{lanes} x i1> {tiny}, {floats} zeroinitializer, {floats} {vector}"
        )

    def widened(self, argument: str, row: MatrixInstruction) -> str:
        """A lane's operand, from the intrinsic's argument, in the type of the sums."""
        element = row.operand_type
        narrow = f"<{row.width} x {element.llvm}>"
        wide = f"<{row.width} x {row.sum_type.llvm}>"
        elements = self.emit(f"bitcast {argument} to {narrow}")
        if element == row.sum_type:
            return elements
        if element == BFLOAT16:
            words = f"<{row.width} x i32>"
            low_halves = self.emit(f"zext {narrow} {elements} to {words}")
            high_halves = self.emit(f"shl {words} {low_halves}, splat (i32 16)")
            return self.emit(f"bitcast {words} {high_halves} to {wide}")
        if element.is_float:
            return self.emit(f"fpext {narrow} {elements} to {wide}")
        extension = "zext" if element.numpy.kind == "u" else "sext"
        return self.emit(f"{extension} {narrow} {elements} to {wide}")

    def matrix(self, result: str, name: str, args: list[str]) -> None:
        rows = [
            (number, row)
            for number, row in enumerate(AMD_MATRIX_INSTRUCTIONS)
            if f"{name}.".startswith(f"{row.intrinsic}.") and self.arch.name in row.fma_per_cu_clock
        ]
        if not rows or not _are_zero(args[3:]):
            raise _refuse(f"the intrinsic {name} as {self.arch.name}")
        number, row = rows[0]
        flushes = self.arch.matrix_flushes_subnormals and row.operand_type in (FLOAT16, BFLOAT16)
        sums = f"<{row.sums} x {row.sum_type.llvm}>"
        operands = [self.widened(argument, row) for argument in args[:2]]
        addend = self.emit(f"freeze {args[2]}")
        if flushes:
            operands = [self.flushed(operand, row.width, row.operand_type) for operand in operands]
            addend = self.flushed(addend, row.sums, row.sum_type)
        posted = ", ".join(f"<{row.width} x {row.sum_type.llvm}> {x}" for x in operands)
        total = f"%cpu.total{len(self.lines)}"
        self.cross_lane(total, f"matrix{number}", posted, sums, f"i32 %cpu.lane, {sums} {addend}")
        if flushes:
            total = self.flushed(total, row.sums, row.sum_type)
        self.lines.append(f"{result} = freeze {sums} {total}")

    def body(self) -> str:
        def renamed(edge: re.Match[str]) -> str:
            return f", %{self.last_part.get(edge[1], edge[1])} ]"

        text = re.sub(r", %(\S+) ]", renamed, "\n".join(self.lines))
        return re.sub(r" addrspace\(\d\)", "", text)


def translate(llvm_ir: str, kernel: str, arch: Architecture, addresses_only: bool) -> Translation:
    """With `addresses_only`, the kernel touches no LDS and stores nothing: it only shows, and
    far faster, which global addresses it uses."""
    try:
        module = llvm.parse_assembly(llvm_ir)
        module.verify()
        function = module.get_function(kernel)
    except (RuntimeError, NameError) as error:
        raise _refuse(f"this LLVM IR: {str(error)[:200]}") from error
    names = [argument.name for argument in function.arguments]
    lds = [str(variable) for variable in module.global_variables if variable.name == "lds"]
    declared = re.search(r"addrspace\(3\) global \[(\d+) x i8]", "".join(lds))
    blocks = [str(block) for block in function.blocks]
    if not blocks or not all(re.fullmatch(r"\w+", name) for name in names):
        raise _refuse(f"{kernel}, which has no body or odd arguments")
    translator = _Translator(arch, addresses_only)
    for line in "\n".join(blocks).splitlines():
        text = re.sub(r"@lds\b", "inttoptr (i64 4294967296 to ptr)", _PROMISES.sub("", line))
        text = text.replace("ptr addrspace(8)", _DESCRIPTOR)
        if text.strip():
            translator.line(text.strip())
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
  br label %{translator.lines[0][:-1]}
{translator.body()}
cpu.end:
  store i64 0, ptr %cpu.place
  %cpu.ended = call i8 @llvm.coro.suspend(token none, i1 0)
  br label %cpu.exit
cpu.exit:
  call void @llvm.coro.end(ptr %cpu.handle, i1 0, token none)
  ret ptr %cpu.handle
}}"""
    return Translation(source, len(names), int(declared[1]) if declared else 0)
