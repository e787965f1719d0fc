"""Masks that are bands take no memory, and scores that are fused away count against no limit."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategies.tasks import reference
from strategies.tasks.expression import Within
from tests import models
from tests.models import normal, parsed
from tuner.errors import InputError
from tuner.frontend import score_slices
from tuner.frontend.source import source_of
from tuner.frontend.yardstick import with_scores_in_slices

LOWEST = np.finfo("f").min
MASKINGS = {
    "as SDPA": "e = Expand(one, square) l = Trilu<upper=0>(e) z = Equal(l, zero)"
    " b = Where(z, low, zero) t = Add(s, b)",
    "by positions": "r = Range(start, length, step) c = Unsqueeze(r, last) w = LessOrEqual(r, c)"
    " t = Where(w, s, low)",
    "with padding": "r = Range(start, length, step) c = Unsqueeze(r, last) w = LessOrEqual(r, c)"
    " a = And(w, m) b = Where(a, zero, low) h = Shape(b) e = Expand(b, h) t = Add(s, e)",
}


def two_layers(masking, length, rest="y = MatMul(p2, x)"):
    """They share their mask."""
    again = MASKINGS[masking].rpartition(" t = ")[2].replace("(s,", "(s2,").replace(" s,", " s2,")
    body = f"""k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) {MASKINGS[masking]}
        p = Softmax<axis=-1>(t) o = MatMul(p, x)
        s2 = MatMul(o, k) t2 = {again} p2 = Softmax<axis=-1>(t2) {rest}"""
    numbers = {"one": 1, "zero": 0, "low": LOWEST}
    weights = {name: np.float32(value) for name, value in numbers.items()}
    weights |= {"square": [length] * 2, "start": 0, "length": length, "step": 1, "last": [-1]}
    inputs = {"x": normal(1, 2, length, 8), "m": (np.arange(length) > 5).reshape(1, 1, 1, -1)}
    return parsed(body, inputs, weights), inputs


@pytest.mark.parametrize("masking", ["as SDPA", "with padding"])
def test_nothing_grows_with_the_square_of_the_length(masking):
    tracemalloc.start()
    graph = models.graph_of(two_layers(masking, 32768)[0])
    _, most_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most_bytes < 32768**2 / 4
    assert max(b.size for task in graph.tasks for b in task.buffers.values()) == 2 * 32768 * 8
    assert all(step.task.body.scores.values[0].find(Within) for step in graph.steps)


def test_scores_that_reach_memory_are_still_refused():
    with pytest.raises(InputError, match="too many elements"):
        models.graph_of(two_layers("as SDPA", 32768, rest="y = ReduceMax(p2)")[0])


@pytest.mark.parametrize("masking", MASKINGS)
def test_slices_of_the_queries_give_what_the_whole_does(masking, monkeypatch):
    monkeypatch.setattr(score_slices, "MAX_WHOLE_ELEMENTS", 8000)
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 3000)
    model, inputs = two_layers(masking, 101)
    wanted = models.onnx_runtime(model, inputs)
    sliced = with_scores_in_slices(source_of(model), inputs).model
    whole = {name for node in model.graph.node for name in node.output} - {"k", "r", "c", "o", "y"}
    assert {name for node in sliced.graph.node for name in node.output} & whole <= {"h"}
    models.assert_close(models.onnx_runtime(sliced, inputs), wanted)
    models.assert_close(models.graph_of(model).evaluate(inputs), wanted)


@given(
    sides=st.tuples(st.integers(65, 80), st.integers(65, 80)),
    edges=st.lists(st.integers(-90, 90), min_size=1, max_size=3),
    flaw=st.booleans(),
    dtype=st.sampled_from(["bool", "float32", "int64"]),
)
@settings(max_examples=25, deadline=None, derandomize=True)
def test_a_constant_keeps_its_values_whether_or_not_it_is_a_band(sides, edges, flaw, dtype):
    ahead = np.arange(sides[1]) - np.arange(sides[0])[:, None]
    constant = sum(ahead > edge for edge in edges) % 2
    constant[40, 50] ^= flaw
    inputs = {"x": normal(*sides)}
    model = parsed("f = Cast<to=1>(c) y = Mul(x, f)", inputs, {"c": constant.astype(dtype)})
    graph = models.graph_of(model)
    np.testing.assert_array_equal(graph.evaluate(inputs)["y"], inputs["x"] * constant)
    if len(edges) == 1 and abs(edges[0]) < 60:
        assert bool(graph.weight_bytes) == flaw
