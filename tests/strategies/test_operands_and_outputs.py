"""Every strategy takes operands that are expressions, and stores to several outputs."""

import numpy as np
import pytest
from onnx.helper import make_tensor_value_info

from strategies.tasks.expression import Const, Load, apply, cast
from tests import models
from tests.kernels import run_graph
from tuner.frontend.builder import GraphBuilder
from tuner.frontend.contractions import ConvolutionAttributes
from tuner.frontend.precision import lowered
from tuner.frontend.tensors import Storage

TOLERANCES = {"float32": 1e-4, "float16": 5e-3}
PRODUCTS = [
    ("tiled", 37, "float32"),
    ("matrix", 37, "float16"),
    ("matvec", 1, "float16"),
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def shifted(builder, x):
    """Not zero where `x` is, so that padding which is computed rather than masked shows."""
    return builder.compute(
        x.shape,
        lambda *at: apply("add", apply("max", x.read(at), Const(0.0)), Const(0.5)),
        storage=Storage.IN_EACH_READER,
    )


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize(("strategy", "rows", "dtype"), PRODUCTS)
def test_a_matmul_computes_both_operands(strategy, rows, dtype, target):
    codes = np.random.default_rng(1).integers(-128, 128, (72, 40), np.int8)
    inputs = {"x": normal(rows, 72), "codes": codes, "scales": normal(40) / 512}
    builder = GraphBuilder()
    x, table, scales = (builder.input(n, a.shape, a.dtype.name) for n, a in inputs.items())
    weights = builder.compute(
        table.shape,
        lambda k, n: apply("mul", cast(table.read([k, n]), "float32"), scales.read([n])),
        storage=Storage.IN_EACH_READER,
    )
    builder.output("y", builder.matmul(shifted(builder, x), weights))
    graph = lowered(builder.graph(), dtype)

    (step,) = graph.steps
    assert not any(isinstance(side, Load) for side in (step.task.body.left, step.task.body.right))
    wanted = (np.maximum(inputs["x"], 0) + 0.5) @ (codes * inputs["scales"])
    results = run_graph(graph, inputs, target, strategy=strategy)
    models.assert_close(results, {"y": wanted}, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("strategy", "channels", "groups", "dtype"),
    [
        ("tiled", 16, 1, "float32"),
        ("matrix", 16, 1, "float16"),
        ("winograd", 16, 1, "float32"),
        ("window", 16, 16, "float32"),
        ("stem", 3, 1, "float16"),
    ],
)
def test_a_convolution_computes_its_image_and_pads_it_with_zeros(strategy, channels, groups, dtype):
    image, weights = normal(1, 11, 13, channels), normal(16, channels // groups, 3, 3, seed=1) / 8
    builder = GraphBuilder()
    x = builder.input("x", image.shape)
    nchw = builder.compute((1, channels, 11, 13), lambda n, c, h, w: x.read([n, h, w, c]))
    attributes = ConvolutionAttributes([1, 1], [1, 1], [1, 1], groups)
    y = builder.convolution(
        shifted(builder, nchw), builder.constant(weights), (1, 16, 11, 13), attributes
    )
    builder.output("y", y)
    graph = lowered(builder.graph(), dtype)

    (step,) = graph.steps
    assert not isinstance(step.task.body.left, Load)
    net = models.Builder()
    pixels = np.maximum(image, 0).transpose(0, 3, 1, 2) + 0.5
    y = net("Conv", net.input("x", pixels.shape), net.constant(weights), pads=[1] * 4, group=groups)
    wanted = models.onnx_runtime(net.model(y=y), {"x": pixels})
    results = run_graph(graph, {"x": image}, strategy=strategy)
    models.assert_close(results, wanted, TOLERANCES[dtype])


def with_more_outputs(model):
    """Also returns the result transposed, and without the start of its last axis."""
    nodes = """
        flipped = Transpose(y)
        start = Constant <value_ints = [3]> ()
        end = Constant <value_ints = [1000]> ()
        axis = Constant <value_ints = [-1]> ()
        part = Slice(y, start, end, axis)
    """
    model.graph.node.extend(models.parsed(nodes, {}).graph.node)
    code = model.graph.output[0].type.tensor_type.elem_type
    model.graph.output.extend(make_tensor_value_info(n, code, None) for n in ("flipped", "part"))
    return model


def softmax():
    net = models.Builder()
    return net.model(y=net("Softmax", net.input("x", [5, 300])))


@pytest.mark.parametrize(
    ("strategy", "model", "knobs"),
    [
        ("loop-nest", softmax, {}),
        ("tiled", lambda: models.gemm(37, 72, 40), {}),
        ("tiled", lambda: models.gemm(8, 2048, 40), {"splits": 2}),
        ("matrix", lambda: models.gemm(37, 72, 40, "float16"), {}),
        ("matvec", lambda: models.gemm(1, 256, 40), {}),
        ("winograd", lambda: models.conv([1, 16, 9, 10], [16, 16, 3, 3], pads=[1] * 4), {}),
        ("window", lambda: models.conv([1, 16, 9, 10], [16, 1, 3, 3], group=16), {}),
        ("stem", lambda: models.conv([1, 3, 17, 18], [16, 3, 3, 3], "float16"), {}),
        ("attention", lambda: models.attention(2, 40, 50, 32, "float16"), {}),
    ],
)
def test_one_task_stores_every_output(strategy, model, knobs):
    model = with_more_outputs(model())
    graph, inputs = models.graph_of(model), models.random_inputs(model)
    assert len(graph.steps[-1].outputs) == 3
    results = run_graph(graph, inputs, strategy=strategy, **knobs)
    models.assert_close(results, models.onnx_runtime(model, inputs), TOLERANCES[graph.precision])
