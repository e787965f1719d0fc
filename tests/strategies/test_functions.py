import math

import numpy as np
import pytest

from hwparams.dtypes import DTYPES
from hwparams.products import find_product
from strategies.kernels.activations import cheaper
from strategies.kernels.functions import FUNCTIONS
from strategies.tasks import reference
from strategies.tasks.expression import Const, Load, apply
from strategies.tasks.index import Axis
from strategies.tasks.task import Buffer, LoopNest, Task
from tests.kernels import compiled_choice, execute

RANDOM = np.random.default_rng(0)
SPECIAL = [0, 1, -1, 2, -2, 3, 0.5, -0.5, 1.5, 2.5, 1e-20, 50, -50]
FLOATS = np.concatenate([SPECIAL, *(RANDOM.normal(size=81) * s for s in (1e-3, 1, 8))]).astype("f")
BINARY = {"add", "sub", "mul", "div", "max", "min", "lt", "le", "eq", "ne", "pow"}
INTEGER = {"div", "mod", "floordiv", "floormod"}
LOGICAL = {"and", "or", "not", "select"}


def on_the_chip(function, *arrays, dtype="float32", target="gfx906"):
    axis, gpu = Axis("i", arrays[0].size), find_product(target)
    buffers = [Buffer(f"x{n}", array.dtype.name, array.size) for n, array in enumerate(arrays)]
    value = function(*(Load(buffer.name, axis.index, buffer.dtype) for buffer in buffers))
    output = Buffer("out", "bool" if value.kind == "bool" else dtype, axis.extent)
    task = Task(LoopNest.filling(output, [axis], value), tuple(buffers), (output,), "function")
    inputs = {buffer.name: array for buffer, array in zip(buffers, arrays, strict=True)}
    return execute(task, gpu, *compiled_choice(task, gpu), inputs)["out"]


def test_kernels_and_the_reference_know_the_same_functions():
    assert set(FUNCTIONS) == set(reference.FUNCTIONS)


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - LOGICAL - (INTEGER - BINARY)))
def test_each_function_links_and_matches_numpy(name):
    """tan, atan, sinh and log1p do not link the way TVM lowers them."""
    arrays = [FLOATS, np.roll(np.round(FLOATS * 2) / 4, 3)][: 1 + (name in BINARY)]
    with np.errstate(all="ignore"):
        expected = reference.FUNCTIONS[name](*(array.astype("d") for array in arrays)).astype("f")
    result = on_the_chip(lambda *loads: apply(name, *loads), *arrays)
    np.testing.assert_allclose(
        result, expected, rtol=2e-5, atol=1e-6 * (name in ("sin", "cos")) + 1e-37
    )


def whole_range():
    """Of every size that fp32 has, densely where exp overflows, with both signs."""
    random = np.random.default_rng(0)
    ends = [0, 1e-45, 1 - 2**-24, 1, 1 + 2**-23, 2, 3, 0.5, 65536, 3.4e38, np.inf, np.nan]
    sizes = np.concatenate([ends, 2 ** random.uniform(-149, 128, 1000), random.uniform(87, 90, 40)])
    return np.concatenate([sizes, -sizes]).astype("f")


def assert_right_everywhere(name, *arrays, atol=1e-37):
    with np.errstate(all="ignore"):
        expected = reference.FUNCTIONS[name](*(array.astype("d") for array in arrays)).astype("f")
    result = on_the_chip(lambda *loads: apply(name, *loads), *arrays)
    np.testing.assert_allclose(result, expected, rtol=3e-5, atol=atol)
    zeros = (expected == 0) & (arrays[0] == 0)
    np.testing.assert_array_equal(np.signbit(result[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - LOGICAL - INTEGER - BINARY))
def test_each_function_over_the_whole_range(name):
    assert_right_everywhere(name, whole_range(), atol=1e-9 if name in ("sin", "cos") else 1e-37)


def test_powers_over_the_whole_range():
    ends = np.concatenate([whole_range()[:40], -whole_range()[:40]])
    assert_right_everywhere("pow", *(grid.ravel() for grid in np.meshgrid(ends, ends)))


def test_integers_wrap_and_no_division_traps():
    lowest = np.iinfo(np.int64).min
    a, b = np.array([lowest, -5, 7, lowest]), np.array([-1, 1, -1, 2])
    total = on_the_chip(lambda x: apply("add", x, Const(lowest, "int64")), a, dtype="int64")
    np.testing.assert_array_equal(total, a + lowest)
    quotients = on_the_chip(lambda *loads: apply("div", *loads), a, b, dtype="int64")
    np.testing.assert_array_equal(quotients, [lowest, -5, -7, lowest // 2])


@pytest.mark.parametrize("name", sorted(INTEGER))
def test_integer_division_rounds_as_it_should(name):
    a, b = RANDOM.integers(-50, 50, 64), RANDOM.choice([-7, -2, -1, 1, 3, 5], 64)
    expected = {"div": np.trunc(a / b), "mod": np.fmod(a, b), "floordiv": a // b, "floormod": a % b}
    result = on_the_chip(lambda *loads: apply(name, *loads), a, b, dtype="int64")
    np.testing.assert_array_equal(result, expected[name])


def test_the_cube_of_a_negative_number_is_not_nan():
    result = on_the_chip(lambda x: apply("pow", x, Const(3.0)), FLOATS)
    np.testing.assert_allclose(result, FLOATS.astype("d") ** 3, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_results_round_to_nearest_even(dtype):
    ties = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, np.nan, np.inf, -np.inf, 65519, 1e-6])
    values = np.concatenate([FLOATS, ties])
    result = on_the_chip(lambda x: x, values, dtype=dtype)
    np.testing.assert_array_equal(
        result.astype("f"), values.astype(DTYPES[dtype].numpy).astype("f")
    )


ONE, HALF = Const(1), Const(0.5)
GELU_FACTORS = {
    "erf, divided": lambda x: apply("add", apply("erf", apply("div", x, Const(2**0.5))), ONE),
    "erf, halved": lambda x: apply("add", HALF, apply("mul", apply("erf", x), HALF)),
    "tanh": lambda x: apply("add", ONE, apply("tanh", x)),
}


@pytest.mark.parametrize(
    ("form", "exact"),
    [
        ("erf, divided", lambda x: math.erfc(-x / 2**0.5)),
        ("erf, halved", lambda x: math.erfc(-x) / 2),
        ("tanh", lambda x: 1 + math.tanh(x)),
    ],
)
def test_the_cheaper_forms_of_gelu_are_as_right(form, exact):
    written = GELU_FACTORS[form](Const(3.0))
    assert cheaper(written) != written
    values = np.concatenate([whole_range(), np.linspace(-6, 6, 1001, dtype="f")])
    expected = [exact(float(value)) for value in values]
    np.testing.assert_allclose(on_the_chip(GELU_FACTORS[form], values), expected, 3e-7, 5e-7)
