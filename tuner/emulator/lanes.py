"""Translates the instructions in which a wave's lanes exchange values, matrix ones among them.

Each lane posts its operands and is suspended; once all have, each collects its result.
"""

import ml_dtypes

from hwparams.dtypes import BFLOAT16, FLOAT16, ElementType
from hwparams.matrix import MatrixInstruction
from tuner.compiler.shuffles import HALF_ROW_MIRROR, ROW_ROTATE_8, SAME_PLACE_IN_OTHER_ROW
from tuner.emulator.coroutine import CROSS_LANE, Coroutine, are_zero, refuse
from tuner.emulator.runtime import AMD_MATRIX_INSTRUCTIONS


def _cross_lane(
    code: Coroutine, result: str, routine: str, posted: str, type_: str, collected: str
) -> None:
    if code.addresses_only:
        code.lines.append(f"{result} = freeze {type_} poison")
        return
    code.lines.append(f"call void @cpu_post_{routine}(ptr %cpu.state, i32 %cpu.lane, {posted})")
    code.suspend(CROSS_LANE)
    code.lines.append(
        f"{result} = call {type_} @cpu_collect_{routine}(ptr %cpu.state, {collected})"
    )


def from_lane(code: Coroutine, result: str, type_: str, value: str, lane: str) -> None:
    """The 32-bit `value` that the lane with this number has."""
    word, theirs = code.emit(f"bitcast {value} to i32"), f"%cpu.theirs{len(code.lines)}"
    source = f"i32 {lane}, i32 {code.arch.wave_size - 1}"
    _cross_lane(code, theirs, "permute", f"i32 {word}", "i32", source)
    code.lines.append(f"{result} = bitcast i32 {theirs} to {type_}")


def _dpp(code: Coroutine, result: str, type_: str, args: list[str]) -> None:
    control, row_mask, bank_mask = (int(argument.split()[1]) for argument in args[2:5])
    if (row_mask, bank_mask) != (15, 15):
        raise refuse("DPP that leaves lanes out")
    if control in range(256):
        shift = code.emit(f"shl i32 {code.emit('and i32 %cpu.lane, 3')}, 1")
        in_quad = code.emit(f"and i32 {code.emit(f'lshr i32 {control}, {shift}')}, 3")
        source = code.emit(f"or i32 {code.emit('and i32 %cpu.lane, -4')}, {in_quad}")
    elif control in (ROW_ROTATE_8, HALF_ROW_MIRROR):
        source = code.emit(f"xor i32 %cpu.lane, {8 if control == ROW_ROTATE_8 else 7}")
    else:
        raise refuse(f"the DPP control {control:#x}")
    from_lane(code, result, type_, args[1], source)


def _flushed(code: Coroutine, vector: str, lanes: int, source: ElementType) -> str:
    """Floats, with zero for each that is subnormal in the type that it came from."""
    floats = f"<{lanes} x float>"
    smallest = float(ml_dtypes.finfo(source.numpy).smallest_normal)
    size = code.emit(f"call {floats} @llvm.fabs({floats} {vector})")
    tiny = code.emit(f"fcmp olt {floats} {size}, splat (float {smallest:.200e})")
    return code.emit(f"select <{lanes} x i1> {tiny}, {floats} zeroinitializer, {floats} {vector}")


def _widened(code: Coroutine, argument: str, row: MatrixInstruction) -> str:
    """A lane's operand, from the intrinsic's argument, in the type of the sums."""
    element = row.operand_type
    narrow = f"<{row.width} x {element.llvm}>"
    wide = f"<{row.width} x {row.sum_type.llvm}>"
    elements = code.emit(f"bitcast {argument} to {narrow}")
    if element == row.sum_type:
        return elements
    if element == BFLOAT16:
        words = f"<{row.width} x i32>"
        low_halves = code.emit(f"zext {narrow} {elements} to {words}")
        high_halves = code.emit(f"shl {words} {low_halves}, splat (i32 16)")
        return code.emit(f"bitcast {words} {high_halves} to {wide}")
    if element.is_float:
        return code.emit(f"fpext {narrow} {elements} to {wide}")
    extension = "zext" if element.numpy.kind == "u" else "sext"
    return code.emit(f"{extension} {narrow} {elements} to {wide}")


def _matrix(code: Coroutine, result: str, name: str, args: list[str]) -> None:
    rows = [
        (number, row)
        for number, row in enumerate(AMD_MATRIX_INSTRUCTIONS)
        if f"{name}.".startswith(f"{row.intrinsic}.") and code.arch.name in row.fma_per_cu_clock
    ]
    if not rows or not are_zero(args[3:]):
        raise refuse(f"the intrinsic {name} as {code.arch.name}")
    number, row = rows[0]
    flushes = code.arch.matrix_flushes_subnormals and row.operand_type in (FLOAT16, BFLOAT16)
    sums = f"<{row.sums} x {row.sum_type.llvm}>"
    operands = [_widened(code, argument, row) for argument in args[:2]]
    addend = code.emit(f"freeze {args[2]}")
    if flushes:
        operands = [_flushed(code, operand, row.width, row.operand_type) for operand in operands]
        addend = _flushed(code, addend, row.sums, row.sum_type)
    posted = ", ".join(f"<{row.width} x {row.sum_type.llvm}> {x}" for x in operands)
    total = f"%cpu.total{len(code.lines)}"
    _cross_lane(code, total, f"matrix{number}", posted, sums, f"i32 %cpu.lane, {sums} {addend}")
    if flushes:
        total = _flushed(code, total, row.sums, row.sum_type)
    code.lines.append(f"{result} = freeze {sums} {total}")


def lane_intrinsic(code: Coroutine, name: str, result: str, type_: str, args: list[str]) -> bool:
    """Translates the call and returns True, if it is of one. `name` lacks `llvm.amdgcn.`."""
    if name == "ds.bpermute":
        from_lane(code, result, type_, args[1], code.emit(f"lshr {args[0]}, 2"))
    elif name.startswith("readfirstlane.") and code.addresses_only:
        # Lanes do not meet then. An address may depend on it where they agree anyway.
        code.lines.append(f"{result} = freeze {args[0]}")
    elif name.startswith("readfirstlane."):
        from_lane(code, result, type_, args[0], "0")
    elif name.startswith("update.dpp."):
        _dpp(code, result, type_, args)
    elif name.startswith("permlanex16.") and code.arch.is_rdna:
        if ",".join(args[2:]).strip() != SAME_PLACE_IN_OTHER_ROW:
            raise refuse("a permlanex16 that does more than swap the rows")
        from_lane(code, result, type_, args[1], code.emit("xor i32 %cpu.lane, 16"))
    elif name.startswith(("mfma", "wmma")):
        _matrix(code, result, f"llvm.amdgcn.{name}", args)
    else:
        return False
    return True
