"""Random data that suits what a buffer is used for."""

from collections.abc import Collection

import numpy as np

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array, kind_of
from tuner.checking.uses import Role, Use

MAX_PLAIN_INTEGER = 99
_ONES_IN_A_MASK = 0.75
_COMPARED_SHARE = 0.25


def _whole_numbers(random: np.random.Generator, low: int, high: int, size: int) -> Array:
    """Both ends of the range are among them, since that is where faults are."""
    values = random.integers(low, max(high, low), size, endpoint=True)
    ends = [high, low, 0 if low <= 0 <= high else low][: size // 2]
    values[random.choice(size, len(ends), replace=False)] = ends
    return values


def _mask(random: np.random.Generator, size: int) -> Array:
    return random.random(size) < _ONES_IN_A_MASK


def _shared_range(uses: Collection[Use], role: Role) -> tuple[int, int]:
    having = [use for use in uses if use.role is role]
    return max(use.low for use in having), min(use.high for use in having)


def _plant_compared(
    random: np.random.Generator, uses: Collection[Use], values: Array, share: float
) -> None:
    """Puts in the numbers that the values are compared with."""
    for use in sorted((use for use in uses if use.role is Role.COMPARED), key=repr):
        chosen = random.random(values.size) < share
        values[chosen] = _whole_numbers(random, use.low, use.high, int(chosen.sum()))


def _floats(random: np.random.Generator, uses: Collection[Use], size: int, scale: float) -> Array:
    roles = {use.role for use in uses}
    if Role.INDEX in roles:
        low, high = _shared_range(uses, Role.INDEX)
        return random.uniform(max(low, 0), max(high, 1), size)
    if Role.MASK in roles:
        return _mask(random, size)
    if Role.FRACTION in roles:
        return random.uniform(0.1, 0.9, size)
    if Role.POSITIVE in roles:
        return random.uniform(1, 2, size)
    values = random.standard_normal(size, np.float32) * np.float32(scale)
    if roles == {Role.COMPARED}:
        _plant_compared(random, uses, values, 1 - _COMPARED_SHARE)
    return values


def _integers(
    random: np.random.Generator, uses: Collection[Use], size: int, dtype: str, max_position: int
) -> Array:
    roles, limits = {use.role for use in uses}, np.iinfo(DTYPES[dtype].numpy)
    if Role.INDEX in roles:
        low, high = _shared_range(uses, Role.INDEX)
    elif all(use.role is Role.COMPARED for use in uses) and uses:
        low, high = min(use.low for use in uses), max(use.high for use in uses)
    elif roles & {Role.MASK, Role.EXPONENT}:
        low, high = 0, 1
    elif Role.POSITIVE in roles:
        low, high = 1, MAX_PLAIN_INTEGER
    elif limits.bits == 8:
        low, high = limits.min, limits.max
    else:
        low, high = 0, max_position if Role.ANGLE in roles else MAX_PLAIN_INTEGER
    if (low, high) == (0, 1):
        return _mask(random, size)
    values = _whole_numbers(random, max(low, limits.min), min(high, limits.max), size)
    # Such as the padding token, which would never come up among 30,000.
    possible = [use for use in uses if low <= use.low and use.high <= high]
    _plant_compared(random, possible, values, _COMPARED_SHARE)
    return values


def draw(
    random: np.random.Generator,
    uses: Collection[Use],
    dtype: str,
    size: int,
    scale: float = 1,
    max_position: int = MAX_PLAIN_INTEGER,
) -> Array:
    """`scale` is for plain floats, and `max_position` for integers that become angles."""
    if dtype == "bool":
        return _mask(random, size)
    if kind_of(dtype) == "float32":
        return _floats(random, uses, size, scale).astype(DTYPES[dtype].numpy, copy=False)
    return _integers(random, uses, size, dtype, max_position).astype(DTYPES[dtype].numpy)
