"""Completes runtime.ll with the routines that differ by access size or matrix instruction."""

import threading
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import llvmlite.binding as llvm

from hwparams.matrix import MATRIX_INSTRUCTIONS, MatrixInstruction
from tuner.compiler.llvm import host_machine, optimise

LDS_ACCESS_BYTES = (2, 4, 8, 12, 16, 32)
LOAD_TO_LDS_BYTES = (4, 16)
AMD_MATRIX_INSTRUCTIONS = [row for row in MATRIX_INSTRUCTIONS.values() if "amdgcn" in row.intrinsic]
MAILBOX_BYTES = 8192
_compiling_runtime = threading.Lock()


def _lds_access(size: int, kind: Literal["read", "write", "land"]) -> str:
    """Checks an access against the stamps of the last writer and reader of every two bytes.

    Bit 10 of a reader's stamp says that several threads read there in that epoch. A load that
    lands in LDS sets it in the writer's, so that not even its own thread may come there.
    """
    stamps, flags = f"<{size // 2} x i32>", f"<{size // 2} x i1>"

    def any_of(name: str) -> str:
        return f"call i1 @llvm.vector.reduce.or.v{size // 2}i1({flags} %{name})"

    def by_another(role: str) -> str:
        return f"""
  %{role}s = call ptr @pointer(ptr %state, i64 {10 if role == "writer" else 11})
  %{role}_slot = getelementptr i16, ptr %{role}s, i64 %offset
  %{role} = load {stamps}, ptr %{role}_slot, align 4
  %{role}_difference = xor {stamps} %{role}, %me
  %{role}_distance = sub {stamps} %{role}_difference, splat (i32 1)
  %other_{role} = icmp ult {stamps} %{role}_distance, splat (i32 2047)"""

    conflict, second_code, update = {
        "read": (any_of("unwritten"), 6, f"store {stamps} %read_by, ptr %reader_slot, align 4"),
        "write": (any_of("other_reader"), 7, f"store {stamps} %me, ptr %writer_slot, align 4"),
        "land": (any_of("other_reader"), 7, f"store {stamps} %several, ptr %writer_slot, align 4"),
    }[kind]
    name = f"cpu_lds_{kind}{size}"
    return f"""
define ptr @{name}(ptr %state, i64 %address, i64 %alignment) {{
entry:
  %offset = and i64 %address, 4294967295
  %end = add i64 %offset, {size}
  %size = call i64 @number(ptr %state, i64 7)
  %inside = icmp ule i64 %end, %size
  br i1 %inside, label %aligned, label %fail
aligned:
  %mask = sub i64 %alignment, 1
  %excess = and i64 %offset, %mask
  %fits = icmp eq i64 %excess, 0
  br i1 %fits, label %ordered, label %fail
ordered:
  %wide_stamp = call i64 @number(ptr %state, i64 4)
  %stamp = trunc i64 %wide_stamp to i32
  %one = insertelement {stamps} poison, i32 %stamp, i64 0
  %me = shufflevector {stamps} %one, {stamps} poison, {stamps} zeroinitializer
  {by_another("writer")}
  {by_another("reader")}
  %races = {any_of("other_writer")}
  br i1 %races, label %fail, label %second
second:
  %unwritten = icmp eq {stamps} %writer, zeroinitializer
  %conflict = {conflict}
  br i1 %conflict, label %fail, label %done
done:
  %several = or {stamps} %me, splat (i32 1024)
  %read_by = select {flags} %other_reader, {stamps} %several, {stamps} %me
  {update}
  %lds = call ptr @pointer(ptr %state, i64 9)
  %host = getelementptr i8, ptr %lds, i64 %offset
  ret ptr %host
fail:
  %code = phi i64 [5, %entry], [9, %aligned], [7, %ordered], [{second_code}, %second]
  %spare = call ptr @cpu_fault(ptr %state, i64 %code, i64 %offset)
  ret ptr %spare
}}"""


def _multiply_add(row: MatrixInstruction, sums: str, k: int) -> str:
    if row.sum_type.is_float:
        arguments = f"{sums} %a{k}, {sums} %factor{k}, {sums} %sum{k}"
        return f"%sum{k + 1} = call {sums} @llvm.fmuladd({arguments})"
    return f"""%product{k} = mul {sums} %a{k}, %factor{k}
  %sum{k + 1} = add {sums} %product{k}, %sum{k}"""


def _matrix(number: int, row: MatrixInstruction) -> str:
    """Lanes post their elements of A and B; then each computes its own sums.

    They come widened to the type of the sums.
    A is kept depth by depth, its lines in the order of the lanes and registers that use them.
    """
    scalar = row.sum_type.llvm
    operand = f"<{row.width} x {scalar}>"
    sums = f"<{row.sums} x {scalar}>"
    places = (row.holder(line) for line in range(row.size))
    order = ", ".join(f"i32 {part * row.sums + register}" for part, register in places)
    lane = f"""
  %line = urem i32 %lane, {row.size}
  %part = udiv i32 %lane, {row.size}
  %a_part = mul i32 %part, {row.width * row.size}
  %b_line = mul i32 %line, {row.parts * row.width}
  %b_part = mul i32 %part, {row.width}
  %b_matrix = getelementptr i8, ptr %mailbox, i64 {MAILBOX_BYTES // 2}
  %b_whole = getelementptr {scalar}, ptr %b_matrix, i32 %b_line
  %a_mine = getelementptr {scalar}, ptr %mailbox, i32 %a_part
  %b_mine = getelementptr {scalar}, ptr %b_whole, i32 %b_part"""
    scatter = "".join(
        f"""
  %a{k} = extractelement {operand} %a, i32 {k}
  %to{k} = getelementptr {scalar}, ptr %a_line, i32 {k * row.size}
  store {scalar} %a{k}, ptr %to{k}"""
        for k in range(row.width)
    )
    # Where the parts repeat each other, each uses its own copy, so unequal copies show.
    a_start, b_start = ("%a_mine", "%b_mine") if row.repeats else ("%mailbox", "%b_whole")
    products = "".join(
        f"""
  %a_at{k} = getelementptr {scalar}, ptr %a_sums, i32 {k * row.size}
  %a{k} = load {sums}, ptr %a_at{k}, align 4
  %b_at{k} = getelementptr {scalar}, ptr {b_start}, i32 {k}
  %b{k} = load <1 x {scalar}>, ptr %b_at{k}, align 4
  %factor{k} = shufflevector <1 x {scalar}> %b{k}, <1 x {scalar}> poison,
      <{row.sums} x i32> zeroinitializer
  {_multiply_add(row, sums, k)}"""
        for k in range(row.depth)
    )
    return f"""
@order{number} = internal constant [{row.size} x i32] [{order}]
define void @cpu_post_matrix{number}(ptr %state, i32 %lane, {operand} %a, {operand} %b) {{
  %mailbox = call ptr @mailbox(ptr %state, i64 0){lane}
  %order = getelementptr i32, ptr @order{number}, i32 %line
  %place = load i32, ptr %order
  %a_line = getelementptr {scalar}, ptr %a_mine, i32 %place{scatter}
  store {operand} %b, ptr %b_mine, align 4
  ret void
}}
define {sums} @cpu_collect_matrix{number}(ptr %state, i32 %lane, {sums} %sum0) {{
  %mailbox = call ptr @mailbox(ptr %state, i64 {MAILBOX_BYTES}){lane}
  %first_sum = mul i32 %part, {row.sums}
  %a_sums = getelementptr {scalar}, ptr {a_start}, i32 %first_sum{products}
  ret {sums} %sum{row.depth}
}}"""


def jit(source: str) -> Any:
    """An engine that holds the machine code of `source` for as long as it lives."""
    target = host_machine()
    engine = llvm.create_mcjit_compiler(optimise(source, target, level=1), target)
    engine.finalize_object()
    return engine


def runtime() -> tuple[Any, str]:
    """The compiled runtime, whose routines kernels can then call, and their declarations."""
    # `cache` alone lets two threads compile one each. The one that it drops would be freed,
    # while LLVM's table of symbols, and the kernels linked by it, still point there.
    with _compiling_runtime:
        return _compiled_runtime()


@cache
def _compiled_runtime() -> tuple[Any, str]:
    parts = [files(__package__).joinpath("runtime.ll").read_text()]
    parts += [_lds_access(size, kind) for size in LDS_ACCESS_BYTES for kind in ("read", "write")]
    parts += [_lds_access(size, "land") for size in LOAD_TO_LDS_BYTES]
    parts += [_matrix(number, row) for number, row in enumerate(AMD_MATRIX_INSTRUCTIONS)]
    source = "\n".join(parts)
    engine, declarations = jit(source), []
    for line in source.splitlines():
        if line.startswith("define") and "@cpu_" in line:
            name = line.partition("@")[2].partition("(")[0]
            llvm.add_symbol(name, engine.get_function_address(name))
            declarations.append("declare" + line.removeprefix("define").rpartition(")")[0] + ")")
    return engine, "\n".join(declarations)
