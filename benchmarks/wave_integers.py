"""Follows the integers in one wave's registers through its assembly, to learn its LDS addresses.

The wave is the first of the first workgroup. No branch is taken and no lane is masked. Whatever
comes from memory, or from an instruction that is not listed here, is unknown.
"""

import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

Lanes = Any
"""An array with an integer for each lane, or None if that is unknown."""
_WORD = 0xFFFFFFFF


def _bit_field(value: Lanes, offset: Lanes, width: Lanes) -> Lanes:
    return value >> (offset & 31) & (1 << (width & 31)) - 1


def _signed(value: Lanes, bits: Lanes = 32) -> Lanes:
    return value - ((value >> (bits - 1) & 1) << bits)


def _by_table(a: Lanes, b: Lanes, c: Lanes, table: Lanes) -> Lanes:
    """Any function of three bits: gfx950's `v_bitop3`."""
    cases = (
        (a if case & 4 else ~a) & (b if case & 2 else ~b) & (c if case & 1 else ~c)
        for case in range(8)
    )
    return sum(bits * (table >> case & 1) for case, bits in enumerate(cases))


_OPERATIONS: dict[str, Callable[..., Lanes]] = {
    "mov": lambda a: a,
    "movk": lambda a: _signed(a & 0xFFFF, 16),
    "accvgpr_read": lambda a: a,
    "accvgpr_write": lambda a: a,
    "readfirstlane": lambda a: np.full_like(a, a[0]),
    "add": operator.add,
    "sub": operator.sub,
    "subrev": lambda a, b: b - a,
    "mul": operator.mul,
    "mul_lo": operator.mul,
    "mul_hi": lambda a, b: (a.astype(np.uint64) * b.astype(np.uint64) >> 32).astype(np.int64),
    "mad": lambda a, b, c: a * b + c,
    "min": np.minimum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "lshl": lambda a, b: a << (b & 31),
    "lshr": lambda a, b: a >> (b & 31),
    "lshlrev": lambda a, b: b << (a & 31),
    "lshrrev": lambda a, b: b >> (a & 31),
    "add3": lambda a, b, c: a + b + c,
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "and_or": lambda a, b, c: a & b | c,
    "lshl_or": lambda a, b, c: a << (b & 31) | c,
    "lshl_add": lambda a, b, c: (a << (b & 31)) + c,
    "add_lshl": lambda a, b, c: a + b << (c & 31),
    "bitop3": _by_table,
    "cndmask": lambda a, b, mask: np.where(mask, b, a),
    "cselect": lambda a, b, condition: np.where(condition, a, b),
    "bitcmp0": lambda a, b: 1 - (a >> b & 1),
    "bitcmp1": lambda a, b: a >> b & 1,
    "cmp_lg": operator.ne,
    **{f"cmp_{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
_NAME = re.compile(r"([sv])_(?:dual_)?(\w+?)(?:_nc|_co)?_([biu])(16|32|64)(_[iu]24)?(?:_e\d\d)?")
_WRITES_FIRST_OPERAND = re.compile(r"[sv]_|\w+_(load|read)|ds_(bpermute|swizzle)")
_WRITES_NOTHING = re.compile(r"s_(wait|c?branch|barrier|nop|delay|clause|set)|.* lds$")


def _registers(operand: str) -> list[str]:
    if span := re.fullmatch(r"([a-z]+)\[(\d+):(\d+)]", operand):
        return [f"{span[1]}{number}" for number in range(int(span[2]), int(span[3]) + 1)]
    return [operand.removesuffix("_lo").partition(".")[0]]


class WaveIntegers:
    def __init__(self, wave_size: int) -> None:
        self._zeros = np.zeros(wave_size, np.int64)
        self._values: dict[str, Lanes] = {"v0": np.arange(wave_size)}

    def value(self, operand: str) -> Lanes:
        if re.fullmatch(r"-?(0x\w+|\d+)", operand):
            return self._zeros + (int(operand, 0) & _WORD)
        # A scalar register that nothing wrote holds the workgroup's number, or a pointer.
        initial = self._zeros if operand.startswith(("s", "ttmp")) else None
        return self._values.get(_registers(operand)[0], initial)

    def execute(self, instruction: str) -> None:
        """Both halves of a dual instruction read before either writes."""
        for results in [self._results(half) for half in instruction.split(" :: ")]:
            self._values |= results

    def _results(self, instruction: str) -> dict[str, Lanes]:
        name, *operands = re.split(r",? +", instruction.replace("bitop3:", ""))
        writes = _WRITES_FIRST_OPERAND.match(name) and not _WRITES_NOTHING.match(instruction)
        if not (operands and writes):
            return {}
        if name.startswith(("s_cmp", "s_bitcmp")):
            operands.insert(0, "scc")
        elif name.startswith(("s_addk", "s_mulk")):
            operands[1:] = operands[0], str(_signed(int(operands[1], 0) & 0xFFFF, 16))
        elif name.startswith("s_cselect"):
            operands.append("scc")
        elif name.startswith("v_dual_cndmask"):
            operands.append("vcc")
        target, *sources = operands
        result = self._computed(re.sub(r"(add|mul|cmp)k", r"\1", name), sources)
        first, *others = _registers(target)
        return dict.fromkeys(others) | {first: result}

    def _computed(self, name: str, sources: list[str]) -> Lanes:
        values = [self.value(source) for source in sources]
        if not (parts := _NAME.fullmatch(name)) or any(value is None for value in values):
            return None
        unit, operation, kind, bits, narrow_factors = parts.groups()
        if narrow_factors:
            values[:2] = (value & 0xFFFFFF for value in values[:2])
        if operation == "bfe":
            value, offset, width = values if unit == "v" else (*values, values[1] >> 16)
            field = _bit_field(value, offset, width)
            return (_signed(field, width & 31) if kind == "i" else field) & _WORD
        if operation not in _OPERATIONS or (bits == "64" and operation != "cselect"):
            return None
        if kind == "i" and operation.startswith(("cmp", "min")):
            values = [_signed(value) for value in values]
        mask = 0xFFFF if (unit, bits) == ("v", "16") else _WORD
        if mask != _WORD:
            values = [value & mask for value in values]
        try:
            return _OPERATIONS[operation](*values).astype(np.int64) & mask
        except TypeError:
            return None  # A form with a carry or a modifier.
