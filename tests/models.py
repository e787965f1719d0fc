"""Small ONNX models with random weights, and ONNX Runtime as their reference."""

import math

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from tuner.frontend.onnx_model import bind_shapes
from tuner.frontend.pipeline import default_graph


class Builder:
    def __init__(self, seed=0, dtype="float32"):
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.nodes, self.weights, self.inputs = [], [], []

    def input(self, name, shape, dtype=None):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, shape, fan_in=1):
        return self.constant(
            (self.random.normal(size=shape) / math.sqrt(fan_in)).astype(self.dtype)
        )

    def __call__(self, operator, *inputs, **attributes):
        self.nodes.append(helper.make_node(operator, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x, kernel, bias=True, **attributes):
        weights = [self.weight(kernel, math.prod(kernel[1:])), *[self.weight(kernel[:1])] * bias]
        return self("Conv", x, *weights, **attributes)

    def model(self, opset=17, **outputs):
        self.nodes += [helper.make_node("Identity", [v], [name]) for name, v in outputs.items()]
        code = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        results = [helper.make_tensor_value_info(name, code, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.weights)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8
        )


def conv(image, kernel, dtype="float32", **attributes):
    """Between two additions, so that both its image and its result are NHWC."""
    net = Builder(dtype=dtype)
    y = net("Relu", net.conv(net.input("x", image), kernel, **attributes))
    return net.model(y=net("Transpose", y, perm=[0, *range(2, len(image)), 1]))


def gemm(m, k, n, dtype="float32"):
    net = Builder(dtype=dtype)
    return net.model(y=net("Gemm", net.input("x", [m, k]), net.weight([k, n], k), net.weight([n])))


def attention(heads, queries, keys, size, dtype="float32"):
    net = Builder(dtype=dtype)
    q, k, v = (
        net.input(n, [1, s, heads, size]) for n, s in zip("qkv", (queries, keys, keys), strict=True)
    )
    q, v = (net("Transpose", x, perm=[0, 2, 1, 3]) for x in (q, v))
    scores = net("MatMul", q, net("Transpose", k, perm=[0, 2, 3, 1]))
    scores = net("Div", scores, net.constant(np.array(math.sqrt(size), dtype)))
    weights = net("Softmax", net("Add", scores, net.input("mask", [1, 1, 1, keys])), axis=-1)
    return net.model(y=net("Transpose", net("MatMul", weights, v), perm=[0, 2, 1, 3]))


def small_network(batch=1, seed=0):
    """ResNet in little: a stem, a pool, a residual block and a classifier."""
    net = Builder(seed)
    x = net("Relu", net.conv(net.input("image", [batch, 3, 16, 16]), [8, 3, 3, 3], pads=[1] * 4))
    x = net("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = net("Relu", net("Add", net.conv(x, [8, 8, 3, 3], pads=[1] * 4), x))
    x = net("Flatten", net("GlobalAveragePool", x))
    return net.model(logits=net("Gemm", x, net.weight([10, 8], 8), net.weight([10]), transB=1))


def graph_of(model, dtype=None):
    return default_graph(model, dtype)


def main_task(model, dtype=None):
    return max(graph_of(model, dtype).tasks, key=lambda task: (bool(task.contractions), task.flops))


def random_inputs(model, seed=1):
    random, shapes = np.random.default_rng(seed), bind_shapes(model, {})[0]
    dtypes = {
        v.name: helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type)
        for v in model.graph.input
    }
    return {name: random.normal(size=shape).astype(dtypes[name]) for name, shape in shapes.items()}


def onnx_runtime(model, inputs):
    runner = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in model.graph.output]
    return dict(zip(names, runner.run(None, inputs), strict=True))


def assert_close(results, references, tolerance=1e-4):
    """|error| <= tolerance * (|reference| + rms(reference)), element by element."""
    assert list(results) == list(references)
    for name, reference in references.items():
        assert (results[name].shape, results[name].dtype) == (reference.shape, reference.dtype)
        wide = reference.astype(np.float64)
        slack = tolerance * np.sqrt(np.mean(wide**2))
        np.testing.assert_allclose(results[name].astype(np.float64), wide, tolerance, slack)


def saved(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def from_text(body, inputs, weights, opsets, outputs="y"):
    """From ONNX's text syntax, with inputs like the given arrays. `opsets` are by domain."""
    imports = ", ".join(f'"{domain}": {version}' for domain, version in opsets.items())
    head = f"<ir_version: 10, opset_import: [{imports}]>"
    model = onnx.parser.parse_model(f"{head} g () => ({outputs}) {{ {body} }}")
    for name, array in inputs.items():
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, code, array.shape))
    for name, array in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def parsed(body, inputs, weights=None, opset=17):
    """The output is `y`, and its type is inferred."""
    return onnx.shape_inference.infer_shapes(from_text(body, inputs, weights, {"": opset}))


def normal(*shape, scale=1.0, mean=0.0, seed=0, dtype="float32"):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return (values * scale + mean).astype(dtype)
