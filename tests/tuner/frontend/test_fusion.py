import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategies.tasks.expression import Reduce, find_in
from strategies.tasks.task import Attention, Contraction
from tests import models
from tests.kernels import run_model
from tuner.errors import InputError
from tuner.frontend.builtin import BUILTIN_MODELS
from tuner.frontend.example import example_inputs
from tuner.frontend.onnx_model import bind_shapes
from tuner.frontend.pipeline import build_graph
from tuner.frontend.source import source_of
from tuner.frontend.verification import Verifier, verified_graph


def steps_of(model):
    """The names of the kernels, once the graph has been compared with ONNX Runtime."""
    graph, inputs = models.graph_of(model), models.random_inputs(model)
    models.assert_close(graph.evaluate(inputs), models.onnx_runtime(model, inputs))
    return [step.task.name for step in graph.steps]


def test_resnet50_is_one_kernel_a_layer_and_nhwc_throughout():
    graph = verified_graph(BUILTIN_MODELS["resnet50"]())
    convolutions = [step.task.body for step in graph.steps if step.task.name.startswith("conv")]
    assert (len(graph.steps), len(convolutions), len(graph.tasks)) == (56, 53, 27)
    assert all(body.stores[0].index.step(body.column) == 1 for body in convolutions)
    assert all(body.left.index.step(body.depth[-1]) == 1 for body in convolutions[1:])
    assert sum(task.flops * weight for task, weight in graph.tasks.items()) == pytest.approx(
        8.18e9, rel=0.002
    )


def test_mobilenetv2_has_no_transposes():
    assert len(steps_of(BUILTIN_MODELS["mobilenetv2"]())) == 54


def test_a_bert_layer_is_seven_kernels():
    model = BUILTIN_MODELS["bert-base"]()
    graph = models.graph_of(model)
    inputs = example_inputs(graph) | {"input_ids": np.arange(-64, 64)[None] * 200}
    models.assert_close(graph.evaluate(inputs), models.onnx_runtime(model, inputs))
    assert len(graph.steps) == 2 + 12 * 7
    assert sum(isinstance(step.task.body, Attention) for step in graph.steps) == 12


def test_the_mistral_block_is_seven_matrix_vector_products():
    graph = models.graph_of(BUILTIN_MODELS["mistral-7b-decode"]())
    assert [step.task.body.sizes[1] for step in graph.steps] == [1] * 7
    assert graph.weight_bytes == 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)


def normalised(net, x, channels):
    variance = net.constant(net.random.uniform(0.5, 2, channels).astype("f"))
    return net("BatchNormalization", x, *(net.weight([channels]) for _ in range(3)), variance)


def test_batch_norm_sum_and_clip_fuse_into_the_convolution():
    net = models.Builder()
    x = net.conv(net.input("x", [1, 3, 8, 8]), [8, 3, 1, 1])
    y = net("Sum", normalised(net, net.conv(x, [8, 8, 3, 3], pads=[1] * 4), 8), x, x)
    y = net("Clip", y, net.constant(np.float32(0)), net.constant(np.float32(6)))
    assert len(steps_of(net.model(y=y))) == 2


def test_a_convolution_that_is_also_used_unnormalised_keeps_its_weights():
    net = models.Builder()
    x = net.conv(net.input("x", [1, 3, 8, 8]), [8, 3, 1, 1])
    assert len(steps_of(net.model(raw=x, normalised=normalised(net, x, 8)))) <= 3


def test_a_residual_is_not_taken_for_a_transposed_one():
    net = models.Builder()
    x = net("MatMul", net.input("x", [12, 12]), net.weight([12, 12]))
    assert len(steps_of(net.model(y=net("Add", x, net("Transpose", x))))) == 2


def test_a_value_used_twice_at_every_level_does_not_blow_up():
    net = models.Builder()
    x = net.input("x", [4, 8])
    for _ in range(60):
        x = net("Mul", net("Sigmoid", x), net("Cos", x))
    assert len(steps_of(net.model(y=x))) < 30


def test_scaled_queries_and_keys_still_reach_fused_attention():
    net = models.Builder()
    q, k, v = (net.input(name, [2, 8, 16]) for name in "qkv")
    q, k = (
        net("Mul", x, net.constant(np.float32(0.5)))
        for x in (q, net("Transpose", k, perm=[0, 2, 1]))
    )
    model = net.model(y=net("MatMul", net("Softmax", net("MatMul", q, k)), v))
    assert steps_of(model) == ["attention_2x8x8x16"]


def grow(net, operator, values, draw):
    """Adds an operator that keeps the shape 2x4x6x6."""
    x, other = draw(st.sampled_from(values)), draw(st.sampled_from(values))
    axis = draw(st.integers(0, 3))

    def integers(*numbers):
        return net.constant(np.array(numbers))

    match operator:
        case "conv":
            return net.conv(x, [4, 2, 3, 3], pads=[1] * 4, group=2)
        case "matmul":
            return net("MatMul", x, net("Tanh", other))
        case "pool":
            return net(
                draw(st.sampled_from(["MaxPool", "AveragePool"])),
                x,
                kernel_shape=[3, 3],
                pads=[1] * 4,
            )
        case "shuffle":
            shuffled = net("Transpose", net("Reshape", x, integers(2, 2, 2, 36)), perm=[0, 2, 1, 3])
            return net("Reshape", shuffled, integers(2, 4, 6, 6))
        case "transpose":
            return net(
                "Reshape",
                net("Transpose", x, perm=draw(st.permutations(range(4)))),
                integers(2, 4, 6, 6),
            )
        case "shift":
            joined = net("Concat", x, other, axis=axis)
            return net(
                "Slice", joined, integers(1), integers(1 + (2, 4, 6, 6)[axis]), integers(axis)
            )
        case "pad":
            padded = net("Pad", x, integers(0, 0, 1, 0, 0, 0, 0, 2))
            return net("Slice", padded, integers(0, 2), integers(6, 8), integers(2, 3))
        case "centre":
            return net(
                "Sub",
                other,
                net(draw(st.sampled_from(["ReduceMean", "ReduceMax"])), x, axes=[axis]),
            )
        case "Softmax":
            return net("Softmax", x, axis=axis)
    return net(operator, x, *[other] * (operator != "Tanh"))


OPERATORS = [
    "conv",
    "matmul",
    "pool",
    "shuffle",
    "transpose",
    "shift",
    "pad",
    "centre",
    "Softmax",
    "Add",
    "Tanh",
]


def random_graph(draw):
    net = models.Builder()
    values = [net.input("x", [2, 4, 6, 6])]
    for operator in draw(st.lists(st.sampled_from(OPERATORS), min_size=2, max_size=8)):
        values = [grow(net, operator, values, draw), *values][:3]
    return net.model(y=values[0], z=net("Neg", values[draw(st.integers(0, 1))]))


@settings(max_examples=150)
@given(st.data())
def test_fusion_keeps_the_result_of_any_graph(data):
    model = random_graph(data.draw)
    assert steps_of(model)
    for task in models.graph_of(model).tasks:
        assert not (isinstance(task.body, Contraction) and find_in(task.body.values, Reduce))


@settings(max_examples=25)
@given(st.data())
def test_any_graph_compiles_to_kernels_that_are_right(data):
    model = random_graph(data.draw)
    inputs, random = (
        models.random_inputs(model),
        np.random.default_rng(data.draw(st.integers(0, 99))),
    )
    models.assert_close(
        run_model(model, inputs, "gfx1100", random=random), models.onnx_runtime(model, inputs)
    )


def test_an_index_outside_its_table_reads_nothing_outside_it():
    net = models.Builder()
    table = net.random.normal(size=(5, 8)).astype("f")
    model = net.model(y=net("Gather", net.constant(table), net.input("ids", [4], "int64")))
    result = run_model(model, {"ids": np.array([2, -1, 2**40, -99])})
    np.testing.assert_array_equal(result["y"], table[[2, 4, 4, 0]])


def test_lowering_keeps_the_models_own_inputs_and_outputs():
    model = models.small_network()
    graph, inputs = models.graph_of(model, "bfloat16"), models.random_inputs(model)
    assert {c.dtype for task in graph.tasks for c in task.contractions} == {"bfloat16"}
    models.assert_close(graph.evaluate(inputs), models.onnx_runtime(model, inputs), 3e-2)


def verify(model, imported_from):
    graph = build_graph(source_of(imported_from), bind_shapes(model, {})[0])
    Verifier(source_of(model)).check(graph)


def test_a_model_that_imports_wrongly_is_refused():
    with pytest.raises(InputError, match="'logits' differs from that of ONNX Runtime"):
        verify(models.small_network(seed=0), models.small_network(seed=1))


def test_what_onnx_runtime_cannot_run_is_checked_all_the_same():
    model = models.conv([1, 4, 9, 9], [6, 4, 3, 3], dilations=[2, 2], auto_pad="SAME_UPPER")
    verify(model, model)
    other = models.conv([1, 4, 9, 9], [6, 4, 3, 3], pads=[1] * 4)
    with pytest.raises(InputError, match="differs from that of ONNX's reference"):
        verify(model, other)


@settings(max_examples=25)
@given(st.data())
def test_transposed_convolution_of_any_geometry(data):
    def some(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    rank, groups = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 3))
    strides, net = some(1, 3), models.Builder()
    y = net(
        "ConvTranspose",
        net.input("x", [2, 4 * groups, *some(5, 7)]),
        net.weight([4 * groups, 3, *some(1, 4)], 8),
        net.weight([3 * groups]),
        strides=strides,
        dilations=some(1, 2),
        pads=some(0, 2) + some(0, 2),
        output_padding=[extra % stride for extra, stride in zip(some(0, 2), strides, strict=True)],
        group=groups,
    )
    model = net.model(y=net("Relu", y))
    inputs = models.random_inputs(model)
    models.assert_close(run_model(model, inputs), models.onnx_runtime(model, inputs))


def test_a_slice_by_computed_sizes_costs_no_kernel():
    net = models.Builder()
    x, one = net.input("x", [1, 16, 6, 6]), net("Constant", value_ints=[1])
    half = net("Div", net("Gather", net("Shape", x), one), net("Add", one, one))
    y = net("MaxPool", net("Slice", x, half, net("Add", half, half), one), kernel_shape=[2, 2])
    (step,) = steps_of(net.model(y=y))
    assert step.startswith("max_pool")


def test_attention_with_a_batch_and_an_old_softmax_is_fused():
    net = models.Builder()
    q, k, v = (net.input(name, [2, 3, 16, 16]) for name in "qkv")
    weights = net("Softmax", net("MatMul", q, k), axis=3)
    (step,) = steps_of(net.model(opset=11, y=net("MatMul", weights, v)))
    assert step.startswith("attention")


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_pytorchs_guard_against_fully_masked_rows_stays_in_fused_attention(target):
    net = models.Builder()
    q, k, v, mask = (net.input(name, [2, 3, 16, 16]) for name in "qkvm")
    weights = net("Softmax", net("Add", net("MatMul", q, k), mask))
    safe = net("Where", net("IsNaN", weights), net.constant(np.float32(0)), weights)
    model = net.model(y=net("MatMul", safe, v))
    (step,) = steps_of(model)
    inputs = models.random_inputs(model)
    inputs["m"][1, :, 5] = inputs["m"][0, 0, :, 3:] = -np.inf
    results = run_model(model, inputs, target)
    assert step.startswith("attention") and not results["y"][1, :, 5].any()
    models.assert_close(results, models.onnx_runtime(model, inputs))
