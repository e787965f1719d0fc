"""Element-wise functions in TIR.

AMD's device libraries are not at hand, and TVM's own `pow` is NaN for a negative base, so
everything is built from exp2, log2, sqrt and arithmetic. Errors stay near 1e-6.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from strategies.kernels.builder import Value, multiply_add

select = tirx.Select

_LARGE_ANGLE = 65536.0
_LARGEST_EXPONENT = 254
"""As stored. The last bit of such a float is worth 2^104."""
_INVERSE_TURN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F
"""2^104 / (2 pi), with 64 bits after the point."""


def number(value: float) -> Value:
    return tirx.FloatImm("float32", value)


def constant(value: float, dtype: str) -> Value:
    """TVM's simplifier overflows on a large integer, so that is hidden from it, not from LLVM."""
    literal = tirx.const(value, dtype)
    if dtype == "int64" and abs(value) >= 2**31:
        return T.Bind(tirx.call_llvm_pure_intrin(dtype, "llvm.smax", literal, literal))
    return literal


def _is_float(value: Value) -> bool:
    return "float" in str(value.ty.dtype)


def _llvm(name: str) -> Callable[..., Value]:
    return lambda *args: T.Bind(tirx.call_llvm_pure_intrin("float32", f"llvm.{name}", *args))


def _device(name: str) -> Callable[[Value], Value]:
    return lambda x: T.Bind(tirx.call_pure_extern("float32", f"gfx_{name}", x))


def _by_kind(floats: Callable[..., Value], integers: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: (floats if _is_float(args[0]) else integers)(*args)


sqrt, fabs, copysign, rint = (_llvm(name) for name in ("sqrt", "fabs", "copysign", "rint"))
floor, trunc = _llvm("floor"), _llvm("trunc")
exp2, log2 = _device("exp2"), _device("log2")
fast_exp2 = _device("fast_exp2")
"""One instruction in place of six. A result that would be subnormal is zero."""
fast_reciprocal = _device("fast_reciprocal")
"""One instruction in place of ten, right to the last bit but one. Subnormals count as zero."""
max_dropping_nan = _llvm("maxnum")
"""One instruction, where the maximum that keeps a NaN takes three."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    x, result = T.Bind(x), number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, number(coefficient))
    return T.Bind(result)


def _odd_series(x: Value, terms: int, coefficient: Callable[[int], float]) -> Value:
    """The sum of coefficient(n) * x^(2n + 1)."""
    return x * _polynomial(x * x, [coefficient(n) for n in range(terms)])


def exp(x: Value) -> Value:
    return exp2(x * math.log2(math.e))


def log(x: Value) -> Value:
    return log2(x) * math.log(2)


def log1p(x: Value) -> Value:
    series = x * _polynomial(x, [(-1) ** n / (n + 1) for n in range(7)])
    return select(fabs(x) < 0.1, series, log(x + 1.0))


def _half_exp(x: Value) -> Value:
    """exp(x) / 2, which is finite for a little longer than exp(x)."""
    return exp2(x * math.log2(math.e) - 1.0)


def sinh(x: Value) -> Value:
    series = _odd_series(x, 4, lambda n: 1 / math.factorial(2 * n + 1))
    return select(fabs(x) < 0.5, series, _half_exp(x) - _half_exp(-x))


def sigmoid(x: Value) -> Value:
    return fast_reciprocal(fast_exp2(x * -math.log2(math.e)) + 1.0)


def tanh(x: Value) -> Value:
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315])
    return select(fabs(x) < 0.2, series, copysign(1.0 - 2.0 * sigmoid(fabs(x) * -2.0), x))


def _erf_tail(x: Value) -> Value:
    """1 - erf(|x|), by Abramowitz and Stegun 7.1.26."""
    factor = _polynomial(
        fast_reciprocal(multiply_add(fabs(x), number(0.3275911), number(1))),
        [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429],
    )
    return T.Bind(factor * fast_exp2(x * x * -math.log2(math.e)))


def erf(x: Value) -> Value:
    """With Taylor's series near zero."""
    series = _odd_series(
        x, 5, lambda n: 2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1))
    )
    return select(fabs(x) < 0.4, series, copysign(1.0 - _erf_tail(x), x))


def one_plus_erf(x: Value) -> Value:
    tail = _erf_tail(x)
    return select(x < 0.0, tail, 2.0 - tail)


def _is_odd(whole: Value) -> Value:
    return tirx.NE(floor(whole * 0.5) * 2.0, whole)


def _folded_large_angle(x: Value, quarter_turns: int) -> Value:
    """Payne and Hanek's reduction: the angle as a 64-bit fraction of a turn, from just those
    digits of 1 / (2 pi) that give no whole turns. It binds nothing, so it can stay in a branch."""
    bits = tirx.reinterpret("uint32", x)
    mantissa = tirx.Cast("uint64", (bits & 0x7FFFFF) | 0x800000)
    skipped = tirx.Cast("uint64", tirx.const(_LARGEST_EXPONENT, "uint32") - ((bits >> 23) & 0xFF))
    words = [
        tirx.reinterpret("uint64", tirx.const(word, "int64"))
        for word in struct.unpack("<3q", _INVERSE_TURN.to_bytes(24, "little"))
    ]
    low, high = (select(skipped < 64, words[n], words[n + 1]) for n in range(2))
    shift = skipped & 63
    digits = (low >> shift) | (high << 1 << (shift ^ 63))
    size = tirx.reinterpret("int64", mantissa * digits)
    turns = select(x < 0.0, -size, size) + tirx.const(quarter_turns << 62, "int64")
    half_turns = turns << 1
    angle = tirx.Cast("float32", half_turns) * (math.pi / 2**64)
    return select((turns ^ half_turns) < 0, -angle, angle)


def _folded_angle(x: Value, quarter_turns: int) -> Value:
    """The angle within pi / 2 of zero that has the sine of x + quarter_turns * pi / 2."""
    half_turns = rint(x * (1 / math.pi) + quarter_turns / 2)
    # As an explicit sum it is never -0.0, and so a zero angle keeps its sign.
    whole = T.Bind(tirx.Add(half_turns, number(-quarter_turns / 2)))
    rest = x
    # Pi in three parts keeps the products exact.
    for part in (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7):
        rest = T.Bind(multiply_add(whole, number(-part), rest))
    ordinary = T.Bind(select(_is_odd(half_turns), -rest, rest))
    is_large = tirx.And(fabs(x) > _LARGE_ANGLE, fabs(x) < number(math.inf))
    return T.Bind(tirx.if_then_else(is_large, _folded_large_angle(x, quarter_turns), ordinary))


def _sine(x: Value, quarter_turns: int) -> Value:
    angle = _folded_angle(x, quarter_turns)
    return T.Bind(_odd_series(angle, 7, lambda n: (-1) ** n / math.factorial(2 * n + 1)))


def atan(x: Value) -> Value:
    size = fabs(x)
    small = T.Bind(select(size > 1.0, 1.0 / size, size))
    halved = T.Bind(small / (sqrt(small * small + 1.0) + 1.0))
    angle = T.Bind(_odd_series(halved, 8, lambda n: 2 * (-1) ** n / (2 * n + 1)))
    return copysign(select(size > 1.0, math.pi / 2 - angle, angle), x)


def asinh(x: Value) -> Value:
    size = fabs(x)
    near = log1p(T.Bind(size + size * size / (sqrt(size * size + 1.0) + 1.0)))
    return copysign(select(size > 1e9, log(size) + math.log(2), near), x)


def power(base: Value, exponent: Value) -> Value:
    if isinstance(exponent, tirx.FloatImm) and exponent.value in range(1, 9):
        return math.prod([base] * (int(exponent.value) - 1), start=base)
    size = exp2(exponent * log2(fabs(base)))
    is_whole = tirx.EQ(floor(exponent), exponent)
    signed = select(tirx.And(is_whole, _is_odd(exponent)), copysign(size, base), size)
    has_no_root = tirx.And(tirx.And(base < 0.0, base > number(-math.inf)), tirx.Not(is_whole))
    unit = tirx.And(tirx.EQ(fabs(base), number(1)), tirx.EQ(fabs(exponent), number(math.inf)))
    is_one = tirx.Or(tirx.Or(tirx.EQ(exponent, number(0)), tirx.EQ(base, number(1))), unit)
    return select(is_one, number(1), select(has_no_root, number(math.nan), signed))


def to_integer(x: Value) -> Value:
    """LLVM gives no value to a float out of range, not even one that could be clamped."""
    return tirx.Cast("int64", select(fabs(x) < 2.0**63, x, number(-(2.0**63))))


def _equal(a: Value, b: Value) -> Value:
    """TVM would compare booleans as floats."""
    return select(a, b, tirx.Not(b)) if str(a.ty.dtype) == "bool" else tirx.EQ(a, b)


def _divisor(value: Value) -> Value:
    """Integer division by 0 is undefined, and by -1 it can overflow, so both become 1. Lanes whose
    result is dropped may do either."""
    return select(tirx.Or(value == 0, value == -1), tirx.const(1, "int64"), value)


def _divide(a: Value, b: Value) -> Value:
    if _is_float(b):
        # TVM fails if it can tell that a divisor is zero. LLVM sees through this.
        return tirx.Div(a, copysign(b, b))
    return select(b == -1, tirx.Sub(tirx.const(0, "int64"), a), tirx.Div(a, _divisor(b)))


_remainder = _by_kind(lambda a, b: a - trunc(a / b) * b, lambda a, b: tirx.Mod(a, _divisor(b)))


def _floor_remainder(a: Value, b: Value) -> Value:
    rest = T.Bind(_remainder(a, b))
    return select(tirx.And(rest != 0, (rest ^ b) < 0), rest + b, rest)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": _divide,
    "mod": _remainder,
    "floormod": _floor_remainder,
    "floordiv": _by_kind(
        lambda a, b: floor(a / b), lambda a, b: _divide(a - _floor_remainder(a, b), b)
    ),
    # These keep a NaN, as ONNX Runtime does.
    "max": _by_kind(_llvm("maximum"), tirx.Max),
    "min": _by_kind(_llvm("minimum"), tirx.Min),
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": _equal,
    "ne": lambda a, b: tirx.Not(_equal(a, b)),
    "and": tirx.And,
    "or": tirx.Or,
    "not": tirx.Not,
    "select": select,
    "isnan": lambda x: tirx.Not(tirx.EQ(x, x)),
    "abs": _by_kind(fabs, lambda x: tirx.Max(x, -x)),
    "floor": floor,
    "ceil": _llvm("ceil"),
    "trunc": trunc,
    "round": rint,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1.0 / sqrt(x),
    "exp": exp,
    "log": log,
    "log1p": log1p,
    "pow": power,
    "sigmoid": sigmoid,
    "erf": erf,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: _sine(x, 0) / _sine(x, 1),
    "asin": lambda x: atan(T.Bind(x / sqrt((1.0 - x) * (1.0 + x)))),
    "acos": lambda x: atan(sqrt(_divide(1.0 - x, 1.0 + x))) * 2.0,
    "atan": atan,
    "sinh": sinh,
    "cosh": lambda x: _half_exp(x) + _half_exp(-x),
    "tanh": tanh,
    "asinh": asinh,
    "acosh": lambda x: asinh(T.Bind(sqrt(x - 1.0) * sqrt(x + 1.0))),
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
}
KERNEL_FUNCTIONS = FUNCTIONS | {"one_plus_erf": one_plus_erf}
"""With those that no task holds, and that only `activations.cheaper` brings in."""
