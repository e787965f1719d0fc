"""Einsum, GridSample, the recurrent operators, If, and casts, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

from hwparams.dtypes import DTYPES
from tests import models
from tests.kernels import run_graph
from tests.models import normal
from tests.written_out import assert_same, compare, kinds_of_task, model_of, unoptimised, whole
from tuner.errors import InputError
from tuner.frontend.verification import verified_graph


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(3, 4), (4, 5)]),
        ("bqc, bchw -> bqhw", [(2, 3, 4), (2, 4, 5, 2)]),
        ("...ij,...jk->...ki", [(2, 1, 3, 4), (5, 4, 2)]),
        ("aB,B->", [(3, 4), (4,)]),
        ("i,j->ji", [(3,), (4,)]),
        ("iji->j", [(3, 2, 3)]),
        ("bA", [(3, 2)]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("bn,anm,bm->ba", [(2, 3), (4, 3, 5), (2, 5)]),
        (",i->i", [(), (4,)]),
    ],
)
def test_einsum_as_numpys(equation, shapes):
    inputs = {f"x{n}": np.asarray(normal(*shape, seed=n)) for n, shape in enumerate(shapes)}
    model = model_of(f'y = Einsum<equation="{equation}">({", ".join(inputs)})', inputs)
    wanted = np.asarray(np.einsum(equation, *inputs.values()))
    assert_same(models.graph_of(model).evaluate(inputs), {"y": wanted})


def test_attention_by_einsum_is_one_kernel():
    body = """s = Einsum<equation="bihd,bjhd->bhij">(q, k)  p = Softmax(s)
              y = Einsum<equation="bhij,bjhd->bihd">(p, v)"""
    inputs = {name: normal(2, 6, 3, 8, seed=n) for n, name in enumerate("qkv")}
    assert kinds_of_task(compare(body, inputs)) == ["Attention"]


@pytest.mark.parametrize("equation", ["ij,jk->il", "ijk,jk", "ij,ij", "i1,jk", "ij,jk->ii"])
def test_an_equation_that_does_not_fit_is_an_error(equation):
    inputs = {"a": normal(2, 3), "b": normal(3, 4)}
    with pytest.raises(InputError, match="Einsum at 'y' is invalid"):
        models.graph_of(model_of(f'y = Einsum<equation="{equation}">(a, b)', inputs))


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [
        ("nearest", "zeros", 1),
        ("nearest", "reflection", 0),
        ("bilinear", "zeros", 0),
        ("bilinear", "border", 1),
        ("bilinear", "reflection", 0),
        ("bicubic", "border", 0),
        ("bicubic", "reflection", 1),
    ],
)
def test_grid_sample_far_outside_too(mode, padding, corners):
    attributes = f'mode="{mode}", padding_mode="{padding}", align_corners={corners}'
    inputs = {"x": normal(2, 3, 4, 5), "grid": normal(2, 6, 7, 2, scale=2)}
    kernels = (mode, padding, corners) == ("bilinear", "reflection", 0)
    compare(f"y = GridSample<{attributes}>(x, grid)", inputs, opset=16, kernels=kernels)


def recurrence(operator, attributes, steps=3, directions=1, rest=""):
    """The arguments of `compare`."""
    width = 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    inputs = {"x": normal(steps, 3, 5), "n": np.int32([steps, 1, 0])}
    inputs |= {"h": normal(directions, 3, 4), "c": normal(directions, 3, 4, seed=1)}
    weights = {"w": normal(directions, width, 5), "r": normal(directions, width, 4, scale=0.5)}
    weights |= {"b": normal(directions, 2 * width), "p": normal(directions, 12)}
    outputs = "y, last, cell" if operator == "LSTM" else "y, last"
    body = f"{outputs} = {operator}<hidden_size=4{attributes}>(x, w, r{rest})"
    return body, inputs, weights, 7 if "clip" in attributes else 14, outputs


@pytest.mark.parametrize(
    "case",
    [
        ("LSTM", ', direction="bidirectional"', 3, 2, ", b, n, h, c, p"),
        ("LSTM", ", input_forget=1, clip=0.7", 3, 1, ', b, "", h, c'),
        (
            "LSTM",
            ', activations=["HardSigmoid", "Tanh", "Relu"], activation_alpha=[0.3]',
        ),
        ("GRU", ', direction="reverse", clip=0.7', 3, 1, ", b, n, h"),
        ("GRU", ", linear_before_reset=1", 1, 1, ', b, "", h'),
        ("RNN", ', direction="bidirectional", activations=["Relu", "Tanh"]', 3, 2, ", b, n"),
    ],
    ids=str,
)
def test_a_recurrent_operator(case):
    compare(*recurrence(*case))


def test_the_steps_of_a_sequence_share_their_tasks():
    graph = compare(*recurrence("LSTM", "", steps=19, rest=", b"))
    assert len(graph.tasks) <= 12


BRANCHES = """
    s = Shape(x)  d = Gather(s, last)  c = Equal(d, one)
    y = If(c) <
        then_branch = yes () => (a) { t = Relu(x)  a = Squeeze(t, last) },
        else_branch = no () => (b) <float[1] half = {0.5}> {
            t = Mul(x, half)
            b = If(always) <then_branch = p () => (u) { u = Add(t, x) },
                            else_branch = q () => (v) { v = Det(t) }> }>"""
BRANCH_CONSTANTS = {"last": [-1], "one": [1], "always": True}


@pytest.mark.parametrize("last", [1, 3])
def test_an_if_on_a_shape_is_its_branch(last):
    x = normal(2, 3, last)
    model = model_of(BRANCHES, {"x": x}, BRANCH_CONSTANTS)
    wanted = np.maximum(x, 0)[..., 0] if last == 1 else x * np.float32(1.5)
    assert_same(models.graph_of(model).evaluate({"x": x}), {"y": wanted})


def test_a_branch_in_sixteen_bits():
    body = """y = If(c) <then_branch = p () => (float16[4] u) { h = Cast<to=10>(x)  u = Abs(h) },
                         else_branch = q () => (float16[4] v) { v = Cast<to=10>(x) }>"""
    model = model_of(body, inputs := {"x": normal(4)}, {"c": True})
    assert_same(verified_graph(model).evaluate(inputs), unoptimised(model, inputs), 1e-3)


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("c = Det(a)", {"a": normal(70, 70, 2, 2)}),
        ("e = EyeLike(a)  c = Hardmax(e)", {"a": normal(70, 70)}),
        ("d = Cast<to=11>(a)  s = Sin(d)  c = Cast<to=1>(s)", {"a": whole(0, 2**40, 70, 70)}),
        ("u = Cast<to=12>(a)  c = Cast<to=1>(u)", {"a": whole(0, 2**32, 70, 70)}),
    ],
)
def test_any_operator_and_any_type_folds_on_large_constants(body, constants):
    compare(f"{body}  y = Add(x, c)", {"x": normal(70, 70)}, constants)


def test_float64_on_the_way_is_computed_in_fp32():
    body = "d = Cast<to=11>(x)  m = Mul(d, rates)  p = Pow(m, two)  s = Cos(p)  y = Cast<to=1>(s)"
    constants = {"rates": normal(8, dtype="float64"), "two": np.float64(2)}
    compare(body, {"x": whole(0, 3, 4, 1)}, constants, kernels=True)


@pytest.mark.parametrize("source", DTYPES)
def test_every_cast_among_the_supported_types(source):
    values = np.array([0, 1, 2.75, 100, 127] if source != "bool" else [0, 1])
    x = values.astype(DTYPES[source].numpy)
    codes = {name: helper.np_dtype_to_tensor_dtype(row.numpy) for name, row in DTYPES.items()}
    body = " ".join(f"to_{name} = Cast<to={code}>(x)" for name, code in codes.items())
    model = model_of(body, {"x": x}, outputs=", ".join(f"to_{name}" for name in codes))
    results = run_graph(models.graph_of(model), {"x": x})
    for name, row in DTYPES.items():
        np.testing.assert_array_equal(results[f"to_{name}"], x.astype(row.numpy), strict=True)
