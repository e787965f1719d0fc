"""Files as exporters and graph editors write them, and the indices that a call can get wrong."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests import models
from tests.models import normal, parsed
from tuner.errors import InputError
from tuner.frontend.example import example_inputs, failed_index_check
from tuner.frontend.verification import verified_graph

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_right(model, inputs):
    graph = verified_graph(model)
    models.assert_close(graph.evaluate(inputs), models.onnx_runtime(model, inputs))
    return graph


@pytest.mark.parametrize("seed", range(3))
def test_nodes_may_come_in_any_order(seed):
    model = models.small_network()
    nodes = [
        model.graph.node[n] for n in np.random.default_rng(seed).permutation(len(model.graph.node))
    ]
    graph = helper.make_graph(
        nodes, "g", model.graph.input, model.graph.output, model.graph.initializer
    )
    shuffled = helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)
    assert assert_right(shuffled, models.random_inputs(model)).tasks == models.graph_of(model).tasks


@pytest.mark.parametrize(
    ("body", "message"),
    [("a = Add(x, y) y = Relu(a)", "has a cycle"), ("y = Add(x, b)", "'b', which nothing gives")],
)
def test_a_graph_that_cannot_run_is_refused(body, message):
    model = parsed(body, {"x": normal(4)})
    model.graph.output[0].type.tensor_type.elem_type = 1
    with pytest.raises(InputError, match=message):
        verified_graph(model)


@pytest.mark.parametrize(
    "body",
    [
        "c = CumSum(large, one) y = Add(x, c)",
        "s = Shape(x) z = ConstantOfShape(s) e = Exp(z) c = CumSum(e, one) y = Add(x, c)",
        "h = Mul(large, large) c = ScatterND(h, rows, patch) y = Add(x, c)",
        "i = Cast<to=7>(large) m = Mod(i, two) c = Cast<to=1>(m) y = Add(x, c)",
    ],
)
def test_an_operator_on_constants_takes_large_ones(body):
    weights = {"large": normal(80, 80, scale=9), "one": 1, "two": 2, "rows": [[3], [70]]}
    inputs = {"x": normal(80, 80, seed=1)}
    graph = assert_right(parsed(body, inputs, weights | {"patch": normal(2, 80)}), inputs)
    assert len(graph.steps) == 1


def test_a_large_weight_may_be_a_constant_node():
    net = models.Builder(dtype="float16")
    weights = net("Constant", value=numpy_helper.from_array(normal(80, 80, dtype="float16")))
    graph = verified_graph(net.model(y=net("MatMul", net.input("x", [8, 80]), weights)))
    assert graph.weight_bytes == 80 * 80 * 2


def test_constants_that_overflow_or_divide_by_zero_give_no_warning():
    weights = {"large": np.full((80, 80), 1e30, "f"), "zero": np.zeros((80, 80), "f")}
    body = "a = Mul(large, large) b = Div(zero, zero) c = Min(a, x) d = IsNaN(b) y = Where(d, c, b)"
    inputs = {"x": normal(80, 80)}
    assert_right(parsed(body, inputs, weights), inputs)


def test_a_failed_import_leaves_no_message_of_tvms(gfxtune):
    net = models.Builder()
    models.saved(
        net.model(y=net("MatMul", net.input("x", [2, 3]), net.weight([5, 4]))), gfxtune.folder
    )
    (line,) = gfxtune("tune", "model.onnx", "--target", "mi210", status=2).stderr.splitlines()
    assert "cannot import the operator MatMul" in line


INDEXED = {
    "an input": ("y = Gather(table, ids)", 0),
    "reshaped and cast": ("r = Transpose(ids) c = Cast<to=6>(r) y = Gather<axis=1>(table, c)", 0),
    "two tables": ("a = Gather(table, ids) b = Gather(short, ids) y = Add(a, b)", 0),
    "a table of one row": ("y = Gather(row, ids)", 0),
    "elements": ("y = GatherElements<axis=1>(table, ids)", 0),
    "shifted": ("s = Add(ids, shift) y = Gather(table, s)", 1),
    "partly used": ("s = Gather<axis=1>(ids, first) y = Gather(table, s)", 1),
    "pairs": ("y = GatherND(table, ids)", 1),
    "looked up": ("s = Gather(places, ids) y = Gather(table, s)", 1),
}


@pytest.mark.parametrize("case", INDEXED)
def test_an_index_fails_its_check_just_where_onnx_runtime_refuses_it(case):
    body, flags = INDEXED[case]
    weights = {"table": normal(9, 6), "short": normal(4, 6), "row": normal(1, 6)}
    weights |= {"shift": 3, "first": 0, "places": np.array([0, 8, 9, -9, -10, 1])}
    model = parsed(body, {"ids": np.zeros((3, 2), np.int64)}, weights)
    graph = verified_graph(model)
    assert sum(check.buffer != graph.inputs["ids"].buffer for check in graph.index_checks) == flags
    assert failed_index_check(graph, example_inputs(graph)) is None
    refusals = 0
    for column, value in np.ndindex(2, 28):
        inputs = {"ids": np.zeros((3, 2), np.int64)}
        inputs["ids"][1, column] = value - 14
        if check := failed_index_check(graph, inputs):
            assert check.inputs == ("ids",)
            with pytest.raises(Exception, match=r"(?i)bounds|invalid index|out of range"):
                models.onnx_runtime(model, inputs)
            refusals += 1
        else:
            models.assert_close(graph.evaluate(inputs), models.onnx_runtime(model, inputs))
    assert refusals


def test_a_constant_index_outside_its_table_is_refused():
    with pytest.raises(InputError, match="Gather at 'y' has the index 4, outside its table"):
        verified_graph(parsed("y = Gather(x, i)", {"x": normal(4, 2)}, {"i": [0, 4]}))
