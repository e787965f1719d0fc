"""Each strategy's kernels, run on the CPU, against ONNX Runtime."""

import numpy as np
import pytest

from hwparams.matrix import instructions_of
from hwparams.products import find_product
from tests import models
from tests.kernels import FAMILIES, run_model

TOLERANCES = {None: 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def agrees(model, target, dtype=None, **choice):
    inputs = models.random_inputs(model)
    results = run_model(model, inputs, target, dtype, **choice)
    models.assert_close(results, models.onnx_runtime(model, inputs), TOLERANCES[dtype])


def random_convolution(random, strategy):
    def draw(*choices):
        return [int(value) for value in random.choice(choices, 2)]

    taps, strides, dilations = draw(1, 2, 3, 5), draw(1, 1, 2, 3), draw(1, 1, 2)
    groups, (inputs, outputs) = draw(1, 1, 2, 3)[0], draw(3, 8, 16, 20, 33)
    if strategy == "winograd":
        taps, strides, dilations, groups, inputs = [3, 3], [1, 1], [1, 1], 1, max(inputs, 9)
    elif strategy == "stem":
        taps, dilations, groups, inputs = draw(3, 4, 7), [1, 1], 1, draw(1, 3, 4)[0]
    elif strategy in ("window", "loop-nest"):
        groups, (inputs, outputs) = draw(4, 6, 16)[0], draw(1, 1, 2)
    image = [draw(1, 2, 3)[0], inputs * groups, *draw(11, 12, 14, 17)]
    kernel, pads = [outputs * groups, inputs, *taps], draw(0, 1, 2) + draw(0, 1, 2)
    return models.conv(image, kernel, strides=strides, dilations=dilations, pads=pads, group=groups)


def random_model(random, strategy):
    if strategy == "attention":
        return models.attention(
            *(int(random.choice(c)) for c in ([1, 3], [5, 16, 40], [7, 64, 70], [8, 24, 64]))
        )
    if strategy == "matvec":
        return models.gemm(
            *(int(random.choice(c)) for c in ([1, 2, 3], [30, 256, 1000], [1, 10, 67]))
        )
    return random_convolution(random, strategy)


def dtypes_of(target, strategy):
    if strategy != "matrix":
        return list(TOLERANCES)
    return sorted({row.operand_type.name for row in instructions_of(find_product(target).arch)})


STRATEGIES = "tiled", "matrix", "winograd", "stem", "window", "loop-nest", "matvec", "attention"


@pytest.mark.parametrize(
    ("strategy", "target", "dtype"),
    [
        (s, target, dtype)
        for s in STRATEGIES
        for target in FAMILIES
        for dtype in dtypes_of(target, s)
    ],
)
def test_a_random_schedule_on_a_random_shape(strategy, target, dtype):
    random = np.random.default_rng(list(f"{strategy}{target}{dtype}".encode()))
    dtype = None if dtype == "float32" else dtype
    agrees(random_model(random, strategy), target, dtype, strategy=strategy, random=random)


@pytest.mark.parametrize("strategy", ["tiled", "matrix"])
@pytest.mark.parametrize(
    "knobs", [{"splits": 3}, {"groups": 4}, {"splits": 2, "groups": 2, "buffers": 2}]
)
def test_the_sum_split_across_and_inside_workgroups(strategy, knobs):
    agrees(models.gemm(37, 1100, 50), "gfx942", strategy=strategy, **knobs)


@pytest.mark.parametrize("variant", [{"tile": 2, "fused": 0}, {"tile": 2, "fused": 1}, {"tile": 4}])
@pytest.mark.parametrize("target", ["gfx906", "gfx90a"])
def test_winograd_with_a_residual_on_an_odd_image(target, variant):
    net = models.Builder()
    x = net.conv(net.input("x", [2, 4, 7, 9]), [16, 4, 1, 1])
    model = net.model(y=net("Relu", net("Add", net.conv(x, [16, 16, 3, 3], pads=[1] * 4), x)))
    agrees(model, target, strategy="winograd", **variant)


@pytest.mark.parametrize("strategy", ["tiled", "matrix"])
def test_batched_matmul_with_broadcast_and_transposed_operands(strategy):
    net = models.Builder()
    left = net("Transpose", net.input("a", [2, 1, 24, 19]), perm=[0, 1, 3, 2])
    agrees(
        net.model(y=net("MatMul", left, net.input("b", [3, 24, 20]))), "gfx90a", strategy=strategy
    )


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("strategy", ["window", "loop-nest"])
def test_pooling(operator, strategy):
    net = models.Builder()
    x = net.conv(net.input("x", [2, 4, 12, 13]), [12, 4, 1, 1])
    x = net(operator, x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 0, 1])
    model = net.model(y=net("Transpose", x, perm=[0, 2, 3, 1]))
    agrees(model, "gfx1100", strategy=strategy, random=np.random.default_rng(3))


@pytest.mark.parametrize("target", ["gfx90a", "gfx1100"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("operator", ["Softmax", "LayerNorm", "RMSNorm", "written out"])
def test_a_normalisation_is_one_kernel(operator, seed, target):
    net, size = models.Builder(), (96, 300, 2500)[seed]
    x = net.input("x", [5, size])
    if operator == "Softmax":
        y = net("Softmax", x, axis=seed - 2 if seed < 2 else 1)
    elif operator == "LayerNorm":
        y = net("LayerNormalization", x, net.weight([size]), net.weight([size]))
    else:
        centred = x if operator == "RMSNorm" else net("Sub", x, net("ReduceMean", x, axes=[-1]))
        square = net("ReduceMean", net("Pow", centred, net.constant(np.float32(2))), axes=[-1])
        deviation = net("Sqrt", net("Add", square, net.constant(np.float32(1e-5))))
        y = net("Mul", net("Div", centred, deviation), net.weight([size]))
    model = net.model(y=y)
    assert len(models.graph_of(model).steps) == 1
    agrees(model, target, random=np.random.default_rng(seed))


def test_results_repeat_bit_for_bit():
    model = models.gemm(37, 1100, 50)
    first, second = (
        run_model(model, models.random_inputs(model), splits=4, strategy="tiled") for _ in "ab"
    )
    assert first["y"].tobytes() == second["y"].tobytes()
