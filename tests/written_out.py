"""Models in ONNX's text syntax, compared with ONNX Runtime output by output."""

import numpy as np
import onnxruntime

from tests import models
from tests.kernels import run_graph


def model_of(body, inputs, constants=None, opset=20, outputs="y"):
    model = models.from_text(body, inputs, constants, {"": opset, "com.microsoft": 1}, outputs)
    for value in model.graph.output:
        value.ClearField("type")
    return model


def unoptimised(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
    return dict(zip((value.name for value in model.graph.output), results, strict=True))


def assert_same(results, wanted, tolerance=1e-4):
    assert list(results) == list(wanted)
    for name, reference in wanted.items():
        if reference.dtype.kind == "f":
            np.testing.assert_allclose(results[name], reference, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(results[name], reference, strict=True)


def compare(body, inputs, constants=None, opset=20, outputs="y", kernels=False):
    """Gives the graph. With `kernels`, those run too, and not only their NumPy reference."""
    model = model_of(body, inputs, constants, opset, outputs)
    graph, wanted = models.graph_of(model), unoptimised(model, inputs)
    assert_same(graph.evaluate(inputs), wanted)
    if kernels:
        assert_same(run_graph(graph, inputs), wanted)
    return graph


def whole(low, high, *shape, dtype="int64"):
    """Random, from low up to but without high."""
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def kinds_of_task(graph):
    return [type(step.task.body).__name__ for step in graph.steps]
