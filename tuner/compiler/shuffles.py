"""Defines AMD's `gfx_shuffle_xor(value, mask)`: the value of the lane whose number differs by XOR.

Within a row of 16 lanes, DPP lets an ordinary instruction take its operand from another lane.
That takes a few cycles, and `ds_bpermute`, which goes by way of LDS's crossbar, about 50.
"""

from hwparams.architectures import Architecture

ROW_ROTATE_8, HALF_ROW_MIRROR = 0x128, 0x141
_QUADS_SWAP_1, _QUADS_SWAP_2, _QUADS_REVERSE = 0b10110001, 0b01001110, 0b00011011
"""For each lane of four, the last first, two bits that say where it reads."""
_DPP_MOVES = {
    1: (_QUADS_SWAP_1,),
    2: (_QUADS_SWAP_2,),
    4: (HALF_ROW_MIRROR, _QUADS_REVERSE),
    8: (ROW_ROTATE_8,),
}
SAME_PLACE_IN_OTHER_ROW = f"i32 {0x76543210}, i32 {0xFEDCBA98 - 2**32}, i1 false, i1 false"
"""The last operands of `permlanex16`."""


def _by_dpp(mask: int) -> list[str]:
    lines, source = [], "%mine"
    for number, control in enumerate(_DPP_MOVES[mask], 1):
        target = f"%from{mask}" if number == len(_DPP_MOVES[mask]) else f"%halfway{mask}"
        operands = f"i32 poison, i32 {source}, i32 {control}, i32 15, i32 15, i1 true"
        lines.append(f"{target} = call i32 @llvm.amdgcn.update.dpp.i32({operands})")
        source = target
    return lines


def shuffle_function(arch: Architecture) -> str:
    """The mask is a constant, so only one of the cases is left in a kernel."""
    cases = {mask: _by_dpp(mask) for mask in _DPP_MOVES}
    if arch.is_rdna:
        operands = f"i32 %mine, i32 %mine, {SAME_PLACE_IN_OTHER_ROW}"
        cases[16] = [f"%from16 = call i32 @llvm.amdgcn.permlanex16.i32({operands})"]
    targets = " ".join(f"i32 {mask}, label %by{mask}" for mask in cases)
    blocks = "\n".join(
        line for mask, lines in cases.items() for line in (f"by{mask}:", *lines, "br label %done")
    )
    results = ", ".join(f"[%from{mask}, %by{mask}]" for mask in cases)
    return f"""
define internal float @gfx_shuffle_xor(float %value, i32 %mask) alwaysinline convergent {{
  %mine = bitcast float %value to i32
  switch i32 %mask, label %far [{targets}]
{blocks}
far:
  %low = call i32 @llvm.amdgcn.mbcnt.lo(i32 -1, i32 0)
  %lane = call i32 @llvm.amdgcn.mbcnt.hi(i32 -1, i32 %low)
  %other = xor i32 %lane, %mask
  %address = shl i32 %other, 2
  %permuted = call i32 @llvm.amdgcn.ds.bpermute(i32 %address, i32 %mine)
  br label %done
done:
  %theirs = phi i32 {results}, [%permuted, %far]
  %result = bitcast i32 %theirs to float
  ret float %result
}}"""
