"""Matrix instructions, a row each: D = A x B + C on a wave.

An instruction multiplies `size` lines of A by `size` lines of B, each `depth` long. Lanes fall
into `parts`; the lane at (line, part) holds `width` consecutive elements of that line of both
operands. Of D it holds the sums for its line of B with `sums` lines of A, in runs of `run`.
"""

from dataclasses import dataclass, replace
from typing import Any

from hwparams.architectures import Architecture
from hwparams.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, ElementType


@dataclass(frozen=True)
class MatrixInstruction:
    name: str
    """The value of the `instruction` knob. Logs and schedules hold it, so it never changes."""
    intrinsic: str
    operand_type: ElementType
    """Of A and B."""
    sum_type: ElementType
    """Of C and D."""
    size: int
    depth: int
    width: int
    run: int
    wave_size: int
    fma_per_cu_clock: dict[str, int]
    """The architectures that have it, and how fast it is there."""
    lines_first: bool = True
    """Whether neighbouring lanes differ in line (AMD) or in part (NVIDIA)."""
    fragments: int = 1
    """Blocks of `size` lines that one call takes from each operand."""
    packed_in: ElementType | None = None
    """What the intrinsic takes the operands' bits as, if not as elements of their own type."""

    @property
    def argument_type(self) -> ElementType:
        return self.packed_in or self.operand_type

    @property
    def parts(self) -> int:
        return self.wave_size // self.size

    @property
    def sums(self) -> int:
        return self.size // self.parts

    @property
    def repeats(self) -> bool:
        """Whether each part holds the whole line again, as on gfx11."""
        return self.width == self.depth

    def line_and_part(self, lane: Any) -> tuple[Any, Any]:
        if self.lines_first:
            part, line = divmod(lane, self.size)
        else:
            line, part = divmod(lane, self.parts)
        return line, part

    def holder(self, line: Any) -> tuple[Any, Any]:
        """The part and the register in which sums with a line of A end up."""
        block, within_run = divmod(line, self.run)
        return block % self.parts, block // self.parts * self.run + within_run


def _rates(rate: int, *names: str) -> dict[str, int]:
    return dict.fromkeys(names, rate)


_FP32 = _rates(128, "gfx908", "gfx90a", "gfx942", "gfx950")
_BF16 = _rates(512, "gfx90a") | _rates(1024, "gfx942", "gfx950")
_FP16 = _BF16 | _rates(512, "gfx908")
_GFX950 = _rates(2048, "gfx950")
_GFX11 = _rates(256, *(f"gfx11{n}" for n in ("00", "01", "02", "03", "50", "51", "52", "53")))
_GFX12 = _rates(512, "gfx1200", "gfx1201")
_LLVM_BFLOAT = replace(BFLOAT16, llvm="bfloat")
"""Older intrinsics take these numbers as integers."""
_MFMA = "llvm.amdgcn.mfma.f32."
_WMMA = "llvm.amdgcn.wmma.f32.16x16x16."
_MMA = "llvm.nvvm.mma.m16n8k16.row.col."

# An AMD instruction is listed only if tests/data has its result from an independent emulator.
# fmt: off
_ROWS = (
    MatrixInstruction(
        "mfma_f32_16x16x4_f32", _MFMA + "16x16x4f32", FLOAT32, FLOAT32,
        size=16, depth=4, width=1, run=4, wave_size=64, fma_per_cu_clock=_FP32,
    ),
    MatrixInstruction(
        "mfma_f32_32x32x2_f32", _MFMA + "32x32x2f32", FLOAT32, FLOAT32,
        size=32, depth=2, width=1, run=4, wave_size=64, fma_per_cu_clock=_FP32,
    ),
    MatrixInstruction(
        "mfma_f32_16x16x16_f16", _MFMA + "16x16x16f16", FLOAT16, FLOAT32,
        size=16, depth=16, width=4, run=4, wave_size=64, fma_per_cu_clock=_FP16,
    ),
    MatrixInstruction(
        "mfma_f32_32x32x8_f16", _MFMA + "32x32x8f16", FLOAT16, FLOAT32,
        size=32, depth=8, width=4, run=4, wave_size=64, fma_per_cu_clock=_FP16,
    ),
    MatrixInstruction(
        "mfma_f32_16x16x32_f16", _MFMA + "16x16x32.f16", FLOAT16, FLOAT32,
        size=16, depth=32, width=8, run=4, wave_size=64, fma_per_cu_clock=_GFX950,
    ),
    MatrixInstruction(
        "mfma_f32_32x32x16_f16", _MFMA + "32x32x16.f16", FLOAT16, FLOAT32,
        size=32, depth=16, width=8, run=4, wave_size=64, fma_per_cu_clock=_GFX950,
    ),
    MatrixInstruction(
        "mfma_f32_16x16x32_bf16", _MFMA + "16x16x32.bf16", BFLOAT16, FLOAT32,
        size=16, depth=32, width=8, run=4, wave_size=64, fma_per_cu_clock=_GFX950,
        packed_in=_LLVM_BFLOAT,
    ),
    MatrixInstruction(
        "mfma_f32_32x32x16_bf16", _MFMA + "32x32x16.bf16", BFLOAT16, FLOAT32,
        size=32, depth=16, width=8, run=4, wave_size=64, fma_per_cu_clock=_GFX950,
        packed_in=_LLVM_BFLOAT,
    ),
    MatrixInstruction(
        "mfma_f32_16x16x16_bf16", _MFMA + "16x16x16bf16.1k", BFLOAT16, FLOAT32,
        size=16, depth=16, width=4, run=4, wave_size=64, fma_per_cu_clock=_BF16,
    ),
    MatrixInstruction(
        "mfma_f32_32x32x8_bf16", _MFMA + "32x32x8bf16.1k", BFLOAT16, FLOAT32,
        size=32, depth=8, width=4, run=4, wave_size=64, fma_per_cu_clock=_BF16,
    ),
    MatrixInstruction(
        "wmma_f32_16x16x16_f16_gfx11", _WMMA + "f16", FLOAT16, FLOAT32,
        size=16, depth=16, width=16, run=1, wave_size=32, fma_per_cu_clock=_GFX11,
    ),
    MatrixInstruction(
        "wmma_f32_16x16x16_bf16_gfx11", _WMMA + "bf16", BFLOAT16, FLOAT32,
        size=16, depth=16, width=16, run=1, wave_size=32, fma_per_cu_clock=_GFX11,
    ),
    MatrixInstruction(
        "wmma_f32_16x16x16_f16_gfx12", _WMMA + "f16", FLOAT16, FLOAT32,
        size=16, depth=16, width=8, run=8, wave_size=32, fma_per_cu_clock=_GFX12,
    ),
    MatrixInstruction(
        "wmma_f32_16x16x16_bf16_gfx12", _WMMA + "bf16", BFLOAT16, FLOAT32,
        size=16, depth=16, width=8, run=8, wave_size=32, fma_per_cu_clock=_GFX12,
    ),
    MatrixInstruction(
        "mma_f32_16x8x16_f16", _MMA + "f32.f32", FLOAT16, FLOAT32,
        size=8, depth=16, width=4, run=2, wave_size=32, fma_per_cu_clock={"sm_90": 1024},
        lines_first=False, fragments=2,
    ),
    MatrixInstruction(
        "mma_f32_16x8x16_bf16", _MMA + "bf16", BFLOAT16, FLOAT32,
        size=8, depth=16, width=4, run=2, wave_size=32, fma_per_cu_clock={"sm_90": 1024},
        lines_first=False, fragments=2, packed_in=INT32,
    ),
)
# fmt: on
MATRIX_INSTRUCTIONS = {row.name: row for row in _ROWS}


def instructions_of(arch: Architecture, operand_type: str | None = None) -> list[MatrixInstruction]:
    """Those that the architecture has; with a type, only those that multiply it."""
    return [
        row
        for row in MATRIX_INSTRUCTIONS.values()
        if arch.name in row.fma_per_cu_clock and operand_type in (None, row.operand_type.name)
    ]
