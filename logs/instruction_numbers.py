"""Earlier releases wrote the `instruction` knob as a row number of their table of instructions."""

from collections.abc import Mapping

# That table's rows, in order. Old files depend on this list: never edit it.
NUMBERED_INSTRUCTIONS = (
    "mfma_f32_16x16x4_f32",
    "mfma_f32_32x32x2_f32",
    "mfma_f32_16x16x16_f16",
    "mfma_f32_32x32x8_f16",
    "mfma_f32_16x16x32_f16",
    "mfma_f32_16x16x16_bf16",
    "mfma_f32_32x32x8_bf16",
    "wmma_f32_16x16x16_f16_gfx11",
    "wmma_f32_16x16x16_bf16_gfx11",
    "wmma_f32_16x16x16_f16_gfx12",
    "wmma_f32_16x16x16_bf16_gfx12",
    "mma_f32_16x8x16_f16",
    "mma_f32_16x8x16_bf16",
)


def with_instruction_named(knobs: Mapping[str, int | str]) -> dict[str, int | str]:
    """The knobs as they are written today. A number that never was a row matches no candidate."""
    number = knobs.get("instruction")
    if isinstance(number, int) and 0 <= number < len(NUMBERED_INSTRUCTIONS):
        return {**knobs, "instruction": NUMBERED_INSTRUCTIONS[number]}
    return dict(knobs)
