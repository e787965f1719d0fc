"""A NaN or an infinity reaches the outputs that depend on it, and no others."""

import numpy as np
import pytest

from tests import models
from tests.kernels import run_model

LOWEST = np.finfo("f").min
TOLERANCES = {None: 1e-4, "float16": 4e-3}


def assert_same(result, wanted, tolerance=1e-4):
    """NaNs and infinities must be in the same places."""
    slack = tolerance * np.sqrt(np.mean(wanted[np.isfinite(wanted)].astype("d") ** 2))
    np.testing.assert_allclose(result, wanted, tolerance, slack)


def assert_contained(model, target, dtype=None, **choice):
    inputs = models.random_inputs(model)
    first = inputs["x"].reshape(-1)
    first[[0, first.size // 2 + 5, -1]] = np.inf, np.nan, -np.inf
    first[first.size // 4] = np.nan  # In a column of the other parity, for a stride of two.
    wanted = models.onnx_runtime(model, inputs)["y"]
    assert np.isfinite(wanted).any() and np.isnan(wanted).any()
    assert_same(models.graph_of(model).evaluate(inputs)["y"], wanted)
    result = run_model(model, inputs, target, dtype, **choice)["y"]
    assert_same(result, wanted, TOLERANCES[dtype])


def convolution(image, kernel, operator="Conv", **attributes):
    net = models.Builder()
    return net.model(y=net(operator, net.input("x", image), net.weight(kernel), **attributes))


@pytest.mark.parametrize(
    ("target", "dtype", "channels"),
    [("gfx906", None, 3), ("gfx942", None, 4), ("gfx942", "float16", 4), ("gfx1030", "float16", 4)],
)
@pytest.mark.parametrize(("taps", "stride"), [(7, 2), (3, 1)])
def test_stem(target, dtype, channels, taps, stride):
    model = convolution([1, 3, 23, 24], [16, 3, taps, taps], pads=[1] * 4, strides=[stride] * 2)
    random = np.random.default_rng(taps)
    assert_contained(model, target, dtype, strategy="stem", channels=channels, random=random)


@pytest.mark.parametrize(
    ("target", "dtype", "tile", "fused"),
    [
        ("gfx906", None, 4, 0),
        ("gfx942", None, 4, 0),
        ("gfx90a", None, 2, 1),
        ("gfx1100", "float16", 2, 0),
    ],
)
def test_winograd(target, dtype, tile, fused):
    model = convolution([1, 20, 11, 13], [12, 20, 3, 3], pads=[1] * 4)
    assert_contained(model, target, dtype, strategy="winograd", tile=tile, fused=fused)


def test_winograds_transform_may_overflow_where_the_convolution_does_not():
    model = convolution([1, 8, 6, 6], [8, 8, 3, 3])
    inputs = {"x": np.random.default_rng(0).uniform(2e4, 6e4, [1, 8, 6, 6]).astype("f")}
    results = run_model(model, inputs, "gfx942", "float16", strategy="winograd")
    models.assert_close(results, models.onnx_runtime(model, inputs), TOLERANCES["float16"])


@pytest.mark.parametrize("strategy", ["tiled", "matrix", "window", "loop-nest"])
def test_a_sum_that_is_padded_to_whole_tiles(strategy):
    model = convolution([1, 10, 9, 9], [6, 5, 3, 3], group=2, pads=[1] * 4)
    assert_contained(model, "gfx90a", strategy=strategy, random=np.random.default_rng(0))


def test_matvec():
    net = models.Builder()
    model = net.model(y=net("MatMul", net.input("x", [2, 3, 37]), net.weight([2, 37, 10])))
    assert_contained(model, "gfx90a", strategy="matvec")


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        ([3, 3], {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
        ([4, 4], {"strides": [2, 2]}),
        ([1, 5], {"strides": [2, 3], "group": 2}),
        ([2, 3], {"dilations": [2, 3]}),
    ],
)
def test_transposed_convolution(taps, attributes):
    assert_contained(
        convolution([1, 6, 7, 8], [6, 12, *taps], "ConvTranspose", **attributes), "gfx942"
    )


def attention(is_guarded, is_fused, keys):
    net = models.Builder()
    q, k, v = (
        net.input("q", [2, 12, 16]),
        net.input("k", [2, 16, keys]),
        net.input("v", [2, keys, 16]),
    )
    weights = net("Softmax", net("Add", net("MatMul", q, k), net.input("mask", [2, 12, keys])))
    if is_guarded:
        weights = net("Where", net("IsNaN", weights), net.constant(np.float32(0)), weights)
    model = net.model(y=net("MatMul", weights, v), **({} if is_fused else {"weights": weights}))
    assert (len(models.graph_of(model).steps) == 1) == is_fused
    return model


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize(
    ("target", "is_fused", "keys"),
    [("gfx942", True, 70), ("gfx906", True, 41), ("gfx1100", True, 13), ("gfx942", False, 13)],
)
def test_attention_gives_what_the_model_does_for_any_scores(is_guarded, target, is_fused, keys):
    model = attention(is_guarded, is_fused, keys)
    inputs = models.random_inputs(model)
    mask = inputs["mask"]
    mask[:, 0], mask[:, 1] = -np.inf, LOWEST
    mask[:, 2, :-1], mask[:, 3, 1:], mask[:, 4, :-2] = -np.inf, -np.inf, LOWEST
    mask[:, 5, 0], mask[:, 6, -1] = np.inf, np.inf
    mask[:, 7, 0], mask[:, 8, -1] = np.nan, np.nan
    inputs["q"][0, 9, 3] = np.nan
    if not (is_guarded and is_fused):  # Fused, a guarded row is zero whatever the values.
        inputs["v"][1, -1, 2] = np.nan
    wanted = models.onnx_runtime(model, inputs)["y"]
    assert np.isnan(wanted[0, [0, 5, 6, 7, 8, 9]]).all() != is_guarded
    assert_same(models.graph_of(model).evaluate(inputs)["y"], wanted)
    knobs = {"strategy": "attention", "keys": 32} if is_fused else {}
    assert_same(run_model(model, inputs, target, **knobs)["y"], wanted)
