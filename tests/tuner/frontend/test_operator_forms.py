"""Supported operators in their rarer forms, types and ranges, against ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from tests import models
from tests.kernels import run_model
from tuner.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

RANDOM = np.random.default_rng(0)
LONG = np.iinfo(np.int64)


def normal(*shape):
    return np.array(RANDOM.normal(size=shape), "f")


def positive(*shape):
    return np.abs(normal(*shape)) + np.float32(0.1)


X, IMAGE = normal(2, 3, 4), normal(2, 4, 3, 5)
ODD = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-40, -2.5, 1, 3e38, -3e38])
WHOLE = RANDOM.integers(-9, 10, (3, 4))
ZERO, ONE = np.float32(0), np.float32(1)


def model_of(body, opset, inputs, constants):
    """The output is `y`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} g () => (y) {{ {body} }}")
    for name, array in inputs.items():
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, code, array.shape))
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return model


def compare(body, opset, inputs, constants, kernels=False):
    model, plain = model_of(body, opset, inputs, constants), onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (wanted,) = onnxruntime.InferenceSession(model.SerializeToString(), plain).run(None, inputs)
    model.graph.output[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(wanted.dtype)
    results = [models.graph_of(model).evaluate(inputs)["y"]]
    if kernels:
        results.append(run_model(model, inputs)["y"])
    for result in results:
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, 1e-4, 0 if kernels else 1e-5, strict=True)
        else:
            np.testing.assert_array_equal(result, wanted, strict=True)


FORMS = [
    ("y = Unsqueeze(x, a)", 17, X, {"a": 2}),
    ("y = Gather<axis=-2>(x, i)", 13, X, {"i": -1}),
    ("y = Slice<axes=[2], starts=[0], ends=[2]>(x)", 9, X, {}),
    ("y = Slice<starts=[1, -2], ends=[9, 9]>(x)", 7, X, {}),
    ("y = Slice(x, s, e, a, t)", 10, X, {"s": [0], "e": [4], "a": [-1], "t": [LONG.max]}),
    ("z, w, y = Split<axis=2>(x, s)", 13, X, {"s": [1, 0, 3]}),
    ("z, y = Split<axis=-1, split=[0, 4]>(x)", 11, X, {}),
    ("c = ReduceMax<keepdims=0>(x)  y = Pad(x, p, c)", 13, X, {"p": [0, 1, 2, 0, 2, -1]}),
    ("y = ReduceLogSum<axes=[0, -1], keepdims=0>(x)", 11, positive(2, 3, 4), {}),
    ("y = ReduceLogSum(x)", 13, positive(2, 3), {}),
    ("y = ReduceLogSum(x, a)", 18, positive(2, 3), {"a": [1]}),
    ("y = ReduceL1<noop_with_empty_axes=1>(x)", 18, X, {}),
    ("y = ReduceL2<noop_with_empty_axes=1>(x)", 18, X, {}),
    ("y = ReduceSumSquare<noop_with_empty_axes=1>(x)", 18, X, {}),
    ("y = ReduceSumSquare(x)", 18, WHOLE.astype("i"), {}),
    ("y = Softmax<axis=1>(x)", 11, X, {}),
    ("y = LogSoftmax(x)", 7, X, {}),
    ('y = MaxPool<auto_pad="SAME_LOWER", strides=[2, 3], kernel_shape=[2, 3]>(x)', 19, IMAGE, {}),
    ("y = ThresholdedRelu<alpha=-0.5>(x)", 10, X, {}),
    ("y = Celu<alpha=-2.0>(x)", 12, X, {}),
    ("y = Celu(x)", 12, np.array(-1, "f"), {}),
    ("y = PRelu(x, s)", 16, np.array(-1, "f"), {"s": normal()}),
    ("y = BatchNormalization(x, g, g, g, g)", 9, X, {"g": positive(3)}),
    ("y = BatchNormalization(x, g, g, g, g)", 9, normal(5), {"g": positive(1)}),
    ("y = BatchNormalization<spatial=0>(x, g, g, g, g)", 7, X, {"g": positive(3, 4)}),
    ("y = LayerNormalization(x, g)", 17, X, {"g": normal(1, 1, 4)}),
    ("y = LayerNormalization<axis=1>(x, g, b)", 17, X, {"g": normal(3, 1), "b": normal(4)}),
    ("z, m, y = LayerNormalization<axis=1>(x, g)", 17, X, {"g": normal(3, 4)}),
    ("y = GroupNormalization<num_groups=2>(x, g, g)", 18, IMAGE, {"g": normal(2)}),
    ("y = GroupNormalization<num_groups=2>(x, g, g)", 21, IMAGE, {"g": normal(4)}),
    ("y = MeanVarianceNormalization<axes=[-1, 0]>(x)", 9, IMAGE, {}),
]


@pytest.mark.parametrize(("body", "opset", "x", "constants"), FORMS, ids=[f[0] for f in FORMS])
def test_a_form_on_an_input_and_on_a_constant(body, opset, x, constants):
    compare(body, opset, {"x": x}, constants)
    compare(body, opset, {}, constants | {"x": x})


VALUES = [
    ("y = ReduceMean(x, a)", np.int32([[2, 4], [-7, 2], [2**31 - 1, 2**31 - 3]]), {"a": [1]}),
    ("y = ReduceMax(x, a)", np.int64([[LONG.min] * 3, [1, 2, 3]]), {"a": [1]}),
    ("y = ReduceMax(x, a)", WHOLE > 5, {"a": [1]}),
    ("y = ReduceMin(x, a)", WHOLE > -7, {"a": [0]}),
    ("y = Sign(x)", np.uint8([0, 1, 200]), {}),
    ("y = Sign(x)", WHOLE.astype("b"), {}),
    ("y = Pow(x, e)", WHOLE, {"e": 3}),
    ("y = Pow(x, e)", WHOLE.astype("i"), {"e": ZERO}),
    ("y = MatMul(x, w)", WHOLE, {"w": RANDOM.integers(-9, 10, (2, 4, 5))}),
    ("y = MatMul(x, w)", WHOLE.astype("i"), {"w": np.int32([1, -2, 3, 4])}),
    ("y = MatMul(w, x)", WHOLE, {"w": [1, -2, 3]}),
    ("a = Mul(x, c)  b = Add(a, c)  y = Mul(b, c)", WHOLE, {"c": 6364136223846793005}),
    ("a = Add(x, c)  b = Add(a, c)  y = Less(b, c)", WHOLE, {"c": LONG.max - 3}),
    ("a = Mul(x, c)  b = Mul(a, c)  y = Mul(b, c)", WHOLE, {"c": 10**9 + 7}),
    ("y = AveragePool<kernel_shape=[3], pads=[1, 1]>(x)", X, {}),
    ("y = Cast<to=6>(x)", np.float32([-2.7, 0.4, 3.9, 1e6, -2e9]), {}),
    ("y = Cast<to=5>(x)", np.float32([-2.7, 0.4, 3e4]), {}),
    ("y = Cast<to=2>(x)", np.float16([0.9, 200.5, 255]), {}),
    ("y = CastLike(x, t)", np.float32([-128, -0.9, 127.5]), {"t": np.int8(0)}),
    ("y = Cast<to=9>(x)", ODD, {}),
    ("y = Sign(x)", ODD, {}),
    ("y = Mul(x, c)", ODD, {"c": ZERO}),
    ("y = Div(x, c)", ODD, {"c": -ZERO}),
    ("y = Div(c, x)", ODD, {"c": ZERO}),
    ("y = Add(x, c)", ODD, {"c": np.float32(np.nan)}),
    ("y = LeakyRelu<alpha=0.0>(x)", ODD, {}),
    ("y = Clip(x, c)", ODD, {"c": ZERO}),
    ('y = Clip(x, "", c)', ODD, {"c": ONE}),
    ("y = Pow(x, c)", np.float32([-np.inf, -1, 4, np.inf]), {"c": np.float32(0.5)}),
    ("y = Sin(x)", np.float32([1e7, 1e9, 1e10, -3e38]), {}),
    ("y = Tan(x)", np.float32([1e7, 1e9, 1e20, -3e38]), {}),
    ("y = Cosh(x)", np.float32([88.9, -89.1, 1, 90]), {}),
    ("y = Softplus(x)", np.float32([-80, -17, -12, 0, 100, 3e38]), {}),
    ("y = Mish(x)", np.float32([-80, -17, -12, 0, 100, 3e38]), {}),
]


@pytest.mark.parametrize(("body", "x", "constants"), VALUES, ids=[case[0] for case in VALUES])
def test_a_type_or_a_range_in_the_reference_and_in_kernels(body, x, constants):
    compare(body, 20, {"x": x}, constants, kernels=True)


def test_prelu_of_integers():
    """ONNX Runtime lacks it."""
    slopes = np.array([1, 2, 3, 4])
    model = model_of("y = PRelu(x, s)", 16, {"x": WHOLE}, {"s": slopes})
    result = run_model(onnx.shape_inference.infer_shapes(model), {"x": WHOLE})["y"]
    np.testing.assert_array_equal(result, np.where(WHOLE < 0, WHOLE * slopes, WHOLE))


def test_group_norm_bears_a_large_mean():
    """ONNX Runtime does not, so NumPy is the reference."""
    x = normal(2, 4, 64) + 300
    constants = {"g": np.ones(4, "f"), "b": np.zeros(4, "f")}
    model = model_of("y = GroupNormalization<num_groups=2>(x, g, b)", 21, {"x": x}, constants)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    rows = x.astype("d").reshape(4, -1)
    wanted = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(run_model(model, {"x": x})["y"].reshape(4, -1), wanted, atol=2e-4)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ReduceL2(x)", "ReduceL2 with integers"),
        ("y = Pow(x, x)", "Pow with an integer base"),
        ("d = Cast<to=12>(x)  y = Cast<to=7>(d)", "Cast with the type uint32"),
        ("d = Cast<to=11>(x)  y = Cast<to=7>(d)", "Cast with float64 to an integer"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(body, message):
    model = onnx.shape_inference.infer_shapes(model_of(body, 18, {"x": WHOLE}, {}))
    with pytest.raises(InputError, match=message):
        models.graph_of(model)
