"""ArgMax, TopK, CumSum, OneHot and the scatters, on each way that they are written out."""

import numpy as np
import pytest

from strategies.tasks.reference import working_bytes
from tests import models
from tests.kernels import run_graph
from tests.models import normal
from tests.written_out import compare, model_of, whole
from tuner.errors import InputError
from tuner.frontend import ranking, running_sums, scatters, sorting
from tuner.frontend.example import failed_index_check
from tuner.frontend.verification import verified_graph

TIED = whole(-3, 4, 3, 37, 2).astype("f")
LONG = np.iinfo(np.int64)


@pytest.fixture
def as_if_large(monkeypatch):
    """Small tensors then take the ways that are meant for large ones."""
    monkeypatch.setattr(ranking, "_FEW_PAIRS", 0)
    monkeypatch.setattr(running_sums, "_FEW_TERMS", 0)
    monkeypatch.setattr(scatters, "MAX_PAIRS", 0)
    monkeypatch.setattr(scatters, "_FEW_UPDATES", 0)
    monkeypatch.setattr(sorting, "MAX_PAIRS", 0)
    monkeypatch.setattr(sorting, "_SHORT_ROW", 8)


def largest_array(graph):
    """In elements, of all that any task goes through."""
    return max(working_bytes(task.body) for task in graph.tasks) // 16


@pytest.mark.parametrize(
    ("body", "opset", "x"),
    [
        ("y = ArgMax(x)", 7, TIED),
        ("y = ArgMin<axis=1, keepdims=0>(x)", 9, TIED.astype("i")),
        ("y = ArgMax<axis=-2, select_last_index=1>(x)", 13, TIED),
        ("y = ArgMax<keepdims=0>(x)", 13, np.float32([-np.inf] * 3)),
    ],
)
def test_the_place_of_an_extreme(body, opset, x):
    compare(body, {"x": x}, opset=opset, kernels=True)


def test_a_nan_is_the_extreme_as_in_numpy():
    x = np.float32([[1, np.nan, 5, np.nan], [2, 7, -1, 0]])
    model = model_of("y = ArgMax<axis=1>(x)  z = ArgMin<axis=1>(x)", {"x": x}, outputs="y, z")
    results = run_graph(models.graph_of(model), {"x": x})
    assert results["y"].ravel().tolist() == x.argmax(1).tolist()
    assert results["z"].ravel().tolist() == x.argmin(1).tolist()


def test_sixteen_bits_do_not_round_what_is_ranked():
    """In fp16 all these scores would be equal."""
    x = 1 + np.random.default_rng(0).permutation(2000).reshape(1, -1).astype("f") / 2**23
    model = model_of(
        "v, y = TopK(x, k)  z = ArgMax<axis=1>(x)", {"x": x}, {"k": [5]}, outputs="y, z"
    )
    results = models.graph_of(model, "float16").evaluate({"x": x})
    assert results["y"].tolist() == np.argsort(-x)[:, :5].tolist()
    assert results["z"].item() == x.argmax()


TOP = [
    ("y, i = TopK<k=3, axis=1>(x)", 7, TIED, 0),
    ("y, i = TopK<axis=1>(x, k)", 10, TIED, 1),
    ("y, i = TopK<axis=-2, largest=0>(x, k)", 11, TIED[:, :13], 13),
    ("y, i = TopK(x, k)", 11, np.float32([[-np.inf] * 20 + [np.inf, 0, -np.inf]]), 4),
    ("y, i = TopK<largest=0>(x, k)", 11, np.int64([LONG.max] * 20 + [LONG.min, 0, LONG.max]), 4),
]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("body", "opset", "x", "k"), TOP)
def test_top_k_breaks_ties_by_place(request, is_large, body, opset, x, k):
    if is_large:
        request.getfixturevalue("as_if_large")
    compare(body, {"x": x}, {"k": [k]}, opset, "y, i")


def test_scores_that_nearly_tie_do_not_get_a_model_refused():
    """Sums in another order differ in their last digits, which swaps some of these."""
    weights = {"w": normal(512, 1, seed=1) + normal(512, 1000, scale=1e-3), "k": [1000]}
    body = "s = MatMul(x, w)  v, y = TopK(s, k)"
    verified_graph(model_of(body, {"x": normal(1, 512)}, weights))


def test_top_k_of_nothing():
    compare("y, i = TopK(x, k)", {"x": TIED}, {"k": [0]}, outputs="y, i")


def test_top_k_of_a_vocabulary_takes_few_kernels_and_little_room():
    x = normal(1, 151936)
    graph = compare("y, i = TopK(x, k)", {"x": x}, {"k": [50]}, outputs="y, i")
    assert len(graph.steps) < 25
    assert largest_array(graph) < 2 * x.size


@pytest.mark.usefixtures("as_if_large")
def test_the_rounds_of_a_sort_are_one_task_and_run_as_kernels():
    graph = compare("v, y = TopK(x, k)", {"x": TIED[..., 0]}, {"k": [4]}, kernels=True)
    assert max(graph.tasks.values()) > 5


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("attributes", "x", "axis"),
    [
        ("", whole(-9, 9, 2, 300), 1),
        ("<exclusive=1>", whole(0, 2, 2, 33, 3, dtype="int32"), -2),
        ("<reverse=1>", normal(35, 2), 0),
        ("<reverse=1, exclusive=1>", np.float32([np.nan, 1, np.inf, *range(20)]), 0),
    ],
)
def test_running_sums(request, is_large, attributes, x, axis):
    if is_large:
        request.getfixturevalue("as_if_large")
    compare(f"y = CumSum{attributes}(x, a)", {"x": x}, {"a": axis}, 11, kernels=axis == 1)


def test_running_sums_of_a_long_row_take_little_room():
    x = whole(0, 9, 1, 50_000)
    assert largest_array(compare("y = CumSum(x, a)", {"x": x}, {"a": 1})) <= 16 * x.size


@pytest.mark.parametrize(("opset", "axis", "dtype"), [(9, -1, "q"), (11, 0, "f"), (11, 1, "q")])
def test_one_hot(opset, axis, dtype):
    indices = np.array([[0, 3, -1], [7, -4, -9]], dtype)
    constants = {"depth": np.array(4, dtype), "values": np.float32([-2, 5])}
    compare(f"y = OneHot<axis={axis}>(i, depth, values)", {"i": indices}, constants, opset)


@pytest.mark.parametrize(
    ("way", "reduction"),
    [
        *(("compared", reduction) for reduction in ("none", "add", "mul", "max", "min")),
        *((way, reduction) for way in ("known", "sorted") for reduction in ("none", "add")),
    ],
)
def test_scatters_that_name_an_element_twice(request, way, reduction):
    if way == "sorted":
        request.getfixturevalue("as_if_large")
    body = f"""y = ScatterND<reduction="{reduction}">(x, places, rows)
               z = ScatterElements<axis=-2, reduction="{reduction}">(x, indices, values)"""
    floats = {"x": normal(3, 5, 4), "rows": normal(2, 5, 4), "values": normal(2, 7, 3)}
    indices = {"places": whole(-3, 3, 2, 5, 2), "indices": whole(-5, 5, 2, 7, 3, dtype="int32")}
    inputs, constants = (floats, indices) if way == "known" else (floats | indices, {})
    compare(body, inputs, constants, 18, "y, z", kernels=(way, reduction) == ("compared", "none"))


def test_the_scatter_of_opset_9():
    inputs = {"x": whole(0, 9, 3, 4), "i": whole(0, 3, 2, 4), "u": whole(10, 20, 2, 4)}
    compare("y = Scatter(x, i, u)", inputs, opset=9)


def test_a_scatter_into_a_cache_takes_little_room():
    places = np.random.default_rng(0).permutation(2048)[:64].reshape(1, 1, 64, 1)
    inputs = {"x": normal(1, 2, 2048, 64), "i": places, "u": normal(1, 2, 64, 64)}
    body = "s = Shape(u)  e = Expand(i, s)  y = ScatterElements<axis=2>(x, e, u)"
    assert largest_array(compare(body, inputs)) <= 64 * inputs["x"].size


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ("y = ScatterND(x, i, u)", [[-2], [1]], [[2], [0]]),
        ("y = ScatterElements<axis=1>(x, i, u)", [[[-5], [4]]] * 2, [[[-6], [0]]] * 2),
        ("y = TensorScatter(x, u, i)", [0, 3], [0, 4]),
        ("y = TensorScatter(x, u, i)", [3, 0], [-1, 0]),
    ],
)
def test_an_index_outside_is_an_error(body, good, bad):
    floats = {"x": normal(2, 5, 1), "u": normal(2, 5 if "ND" in body else 2, 1)}
    graph = compare(body, floats | {"i": np.int64(good)}, opset=24)
    assert not failed_index_check(graph, floats | {"i": np.int64(good)})
    assert failed_index_check(graph, floats | {"i": np.int64(bad)}).inputs == ("i",)
    with pytest.raises(InputError, match="outside its table"):
        models.graph_of(model_of(body, floats, {"i": np.int64(bad)}, 24))


def test_a_circular_cache_wraps():
    inputs = {"x": normal(2, 3, 5, 4), "u": normal(2, 3, 3, 4), "i": np.int64([4, 11])}
    graph = compare('y = TensorScatter<mode="circular">(x, u, i)', inputs, opset=24, kernels=True)
    assert len(graph.steps) == 1
