"""A light element-wise layer is computed inside the product that reads it."""

import numpy as np
import pytest

from tests import models
from tests.kernels import run_model


def activated(net, x, channels):
    statistics = [net.weight([channels]) for _ in range(3)]
    variance = net.constant(net.random.uniform(0.5, 2, channels).astype(np.float32))
    return net("Relu", net("BatchNormalization", x, *statistics, variance))


def dense_block(growth):
    net = models.Builder()
    parts, channels = [net.conv(net.input("x", [2, 8, 7, 9]), [24, 8, 1, 1])], 24
    for _ in range(2):
        whole = activated(net, net("Concat", *parts, axis=1), channels)
        narrow = activated(net, net.conv(whole, [32, channels, 1, 1]), 32)
        parts.append(net.conv(narrow, [growth, 32, 3, 3], pads=[1] * 4))
        channels += growth
    whole = activated(net, net("Concat", *parts, axis=1), channels)
    return net.model(y=net.conv(whole, [16, channels, 1, 1], strides=[2, 2]))


@pytest.mark.parametrize(
    ("growth", "dtype", "target", "tolerance"),
    [
        (8, "float32", "gfx906", 1e-4),
        (5, "float16", "gfx942", 1e-2),
        (8, "float16", "gfx1201", 1e-2),
    ],
)
def test_a_dense_block_is_its_convolutions_alone(growth, dtype, target, tolerance):
    model = dense_block(growth)
    _, *steps = models.graph_of(model, dtype).steps
    assert [step.task.name[:4] for step in steps] == ["conv"] * 6
    inputs = models.random_inputs(model)
    results = run_model(model, inputs, target, dtype, random=np.random.default_rng(0))
    models.assert_close(results, models.onnx_runtime(model, inputs), tolerance)


@pytest.mark.parametrize(
    ("kernels", "attributes"),
    [
        ([[8, 8, 3, 3]], {}),
        ([[8, 8, 1, 1]], {"pads": [1] * 4}),
        ([[1024, 8, 1, 1]], {}),
        ([[8, 8, 1, 1], [8, 8, 3, 3]], {}),
    ],
)
def test_it_keeps_its_kernel_where_it_would_be_repeated_or_padded(kernels, attributes):
    net = models.Builder()
    x = net.conv(net.input("x", [1, 8, 7, 9]), [8, 8, 1, 1])
    shared = activated(net, x, 8)
    readers = {f"y{n}": net.conv(shared, shape, **attributes) for n, shape in enumerate(kernels)}
    model = net.model(**readers, z=net.conv(x, [4, 8, 3, 3]))
    graph, inputs = models.graph_of(model), models.random_inputs(model)
    assert any(task.name.startswith("batch_norm") for task in graph.tasks)
    models.assert_close(graph.evaluate(inputs), models.onnx_runtime(model, inputs))
