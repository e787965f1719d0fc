"""Defines `gfx_matrix(a, b, sums)` as one of the table's instructions. Operands come as words."""

from hwparams.dtypes import INT32, ElementType
from hwparams.matrix import MatrixInstruction


def llvm_vector(count: int, element: ElementType) -> str:
    return f"<{count} x {element.llvm}>" if count > 1 else element.llvm


def _holding(bits: int, element: ElementType) -> str:
    return llvm_vector(bits // element.bits, element)


def _amd(row: MatrixInstruction, words: str, sums: str) -> str:
    operand = _holding(row.width * row.operand_type.bits, row.argument_type)
    arguments = f"{operand} %left, {operand} %right, {sums} %sums"
    if "mfma" in row.intrinsic:
        arguments += ", i32 0, i32 0, i32 0"  # No lanes are broadcast or swizzled.
    return f"""
  %left = bitcast {words} %a to {operand}
  %right = bitcast {words} %b to {operand}
  %result = call {sums} @{row.intrinsic}({arguments})
  ret {sums} %result"""


def _nvidia(row: MatrixInstruction, words: str, sums: str) -> str:
    """One call for each fragment of `a`, with both fragments of `b` as its 16 rows."""
    word = _holding(INT32.bits, row.argument_type)
    scalar = row.sum_type.llvm
    four = f"{{{scalar}, {scalar}, {scalar}, {scalar}}}"
    lines = [f"%c{n} = extractelement {sums} %sums, i32 {n}" for n in range(8)]
    for side in "ab":
        for n in range(4):
            lines.append(f"%{side}{n}.word = extractelement {words} %{side}, i32 {n}")
            lines.append(f"%{side}{n} = bitcast i32 %{side}{n}.word to {word}")
    result = "poison"
    for first in (0, 2):
        lanes = first, first + 1, first + 4, first + 5
        operands = [
            f"{word} %{name}" for name in ("b0", "b2", "b1", "b3", f"a{first}", f"a{first + 1}")
        ]
        arguments = ", ".join([*operands, *(f"{scalar} %c{lane}" for lane in lanes)])
        lines.append(f"%d{first} = call {four} @{row.intrinsic}({arguments})")
        for field, lane in enumerate(lanes):
            lines.append(f"%e{lane} = extractvalue {four} %d{first}, {field}")
            lines.append(f"%r{lane} = insertelement {sums} {result}, {scalar} %e{lane}, i32 {lane}")
            result = f"%r{lane}"
    return "\n".join([*lines, f"ret {sums} {result}"])


def matrix_function(row: MatrixInstruction | None) -> str:
    if row is None:
        return ""
    words = _holding(row.fragments * row.width * row.operand_type.bits, INT32)
    sums = llvm_vector(row.fragments**2 * row.sums, row.sum_type)
    body = _amd(row, words, sums) if "amdgcn" in row.intrinsic else _nvidia(row, words, sums)
    signature = f"{sums} @gfx_matrix({words} %a, {words} %b, {sums} %sums)"
    return f"define internal {signature} alwaysinline convergent {{\n{body}\n}}"
