"""Sixteen bits where they do not suffice. The kernels run on the CPU, beside ONNX Runtime."""

import re

import numpy as np
import pytest

from tests import models
from tests.kernels import run_graph
from tests.models import normal, parsed
from tuner.errors import InputError
from tuner.frontend import expansions, verification, yardstick
from tuner.frontend.builtin import BUILTIN_MODELS
from tuner.frontend.pipeline import build_graph
from tuner.frontend.precision import lowered
from tuner.frontend.source import source_of
from tuner.frontend.verification import Verifier, verified_graph

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LOWEST = np.finfo("f").min
TOLERANCES = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}
FORMS = "float16", "bfloat16", "an fp16 file"


def assert_right(body, inputs, weights, form, sample=False):
    """Returns the graph that ships, and the notes."""
    dtype, notes = form, []
    if form == "an fp16 file":
        body, dtype = body.replace("to=1>", "to=10>"), None
        inputs, weights = (
            {n: x.clip(-65504).astype("e") if x.dtype == "f" else x for n, x in arrays.items()}
            for arrays in (inputs, {name: np.asarray(array) for name, array in weights.items()})
        )
    model = parsed(body, inputs, weights)
    graph = verified_graph(model, dtype, inputs if sample else None, notes.append)
    references = models.onnx_runtime(model, inputs)
    assert np.isfinite(references["y"]).all()
    models.assert_close(
        run_graph(graph, inputs, "gfx90a"), references, TOLERANCES[dtype or "float16"]
    )
    return graph, notes


def group_norm():
    body = "r = Reshape(x, rows) n = InstanceNormalization(r, g, b) y = Reshape(n, image)"
    weights = {"rows": [1, 2, -1], "image": [1, 16, 64, 64], "g": normal(2), "b": normal(2, seed=1)}
    return body, {"x": normal(1, 16, 64, 64, scale=300)}, weights


def mean_of_65536():
    return "y = ReduceMean<axes=[2,3]>(x)", {"x": normal(1, 2, 256, 256, mean=2)}, {}


def response_norm():
    body = """c = MatMul(x, w) p = Mul(c, c) s = ReduceSum(p, image) g = Sqrt(s)
              m = ReduceMean<axes=[-1]>(g) e = Add(m, eps) n = Div(g, e) y = Mul(c, n)"""
    weights = {"w": normal(16, 16, scale=0.25), "image": [1, 2], "eps": np.float32(1e-6)}
    return body, {"x": normal(1, 28, 28, 16, scale=200)}, weights


def squares_that_two_sums_share():
    body = """p = Mul(x, x) a = ReduceMean<axes=[0]>(p) b = ReduceMean<axes=[1]>(p)
              s = Add(a, b) g = Sqrt(s) y = Div(x, g)"""
    return body, {"x": normal(32, 32, scale=400)}, {}


def rotary_positions():
    body = """f = Cast<to=1>(positions) a = MatMul(rates, f) t = Transpose<perm=[0,2,1]>(a)
              c = Cos(t) s = Sin(t) u = Mul(x, c) y = Add(u, s)"""
    inputs = {"x": normal(1, 8, 16), "positions": np.arange(4171, 4179).reshape(1, 1, 8)}
    return body, inputs, {"rates": np.float32(10000 ** -(np.arange(16) / 16)).reshape(1, 16, 1)}


def timestep_embedding():
    body = """a = Mul(t, rates) c = Cos(a) s = Sin(a) e = Concat<axis=1>(c, s) y = MatMul(e, w)"""
    weights = {"rates": np.float32(10000 ** -(np.arange(16) / 16)), "w": normal(32, 8)}
    return body, {"t": np.float32([[981], [501]])}, weights


def causal_layers(bias, mask, heads=16):
    body = bias
    for i, (x, y) in enumerate([("e", "h"), ("h", "y")]):
        body += f" k{i} = Transpose<perm=[0,2,1]>({x}) s{i} = MatMul({x}, k{i})"
        body += f" t{i} = Add(s{i}, bias) p{i} = Softmax(t{i}) {y} = MatMul(p{i}, {x})"
    causal = np.tril(np.ones((8, 8), bool))
    weights = {"zero": np.float32(0), "low": LOWEST, "causal": causal}
    weights |= {
        "w": normal(16, heads, scale=0.25 * heads**-0.25),
        "lower": np.where(causal, 0, LOWEST),
    }
    return f"e = MatMul(x, w) {body}", {"x": normal(1, 8, 16), "mask": mask}, weights


def left_padding(heads=16):
    bias = "b = Cast<to=9>(mask) keep = And(b, causal) bias = Where(keep, zero, low)"
    return causal_layers(bias, np.array([[[0, 0] + [1] * 6]]), heads)


def left_padding_of_attention_too_wide_to_fuse():
    return left_padding(heads=192)


def a_mask_given_as_floats():
    return causal_layers("bias = Min(mask, lower)", np.float32([[[LOWEST] + [0] * 7]]))


BY_RULE = [
    group_norm,
    mean_of_65536,
    response_norm,
    squares_that_two_sums_share,
    rotary_positions,
    timestep_embedding,
    left_padding,
    left_padding_of_attention_too_wide_to_fuse,
    a_mask_given_as_floats,
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", BY_RULE)
def test_statistics_masks_and_angles_are_right_on_inputs_that_no_check_saw(case, form):
    assert_right(*case(), form)


def two_products(first=0.25, second=0.25, scale=1.0, bias=0.0):
    body = """a = MatMul(x, w) r = Add(a, b) m = ReduceMean<axes=[1]>(r) c = Sub(r, m)
              d = MatMul(c, v) e = Tanh(d) y = MatMul(e, u)"""
    weights = {"w": normal(16, 16, scale=first), "v": normal(16, 16, scale=second, seed=1)}
    weights |= {"u": normal(16, 16, seed=2), "b": np.float32(bias)}
    return body, {"x": normal(32, 16, scale=scale)}, weights


@pytest.mark.parametrize(
    ("scales", "form", "sample", "note"),
    [
        ({"first": 3e3, "second": 2e-5}, "float16", False, "values reach .* of MatMul at 'a'"),
        ({"first": 1e5, "second": 1e-6}, "float16", False, "the operands of MatMul at 'a'"),
        ({"first": 1e-8, "second": 1e3}, "float16", False, "lose too much .* MatMul at 'a'"),
        ({"bias": 500}, "float16", False, "lose too much .* the result 'r' of MatMul at 'a'"),
        ({"bias": 100}, "bfloat16", False, "lose too much .* the result 'r' of MatMul at 'a'"),
        ({"bias": 500}, "an fp16 file", False, "lose too much .* the result 'r' of MatMul at 'a'"),
        ({"scale": 1e5, "second": 1e-6}, "float16", True, "on the sample: .* MatMul at 'a'"),
        ({"scale": 3e3, "first": 20, "second": 2e-6}, "an fp16 file", True, "on the sample"),
    ],
)
def test_what_overflows_or_loses_too_much_stays_in_fp32_by_itself(scales, form, sample, note):
    graph, notes = assert_right(*two_products(**scales), form, sample)
    assert re.search(note, " ".join(notes)), notes
    assert graph.steps[-1].task.precision != "float32" or "1e-08" in str(scales)


@pytest.mark.parametrize("tokens", [1, 5, 200])
@pytest.mark.parametrize("special", [0, 1, 2, 3, 29_999])
def test_an_overflow_on_one_special_token_is_found(special, tokens):
    table = normal(30_000, 8)
    table[special] *= 300
    weights = {"table": table, "w": normal(8, 8, scale=300), "v": normal(8, 8, scale=1e-3, seed=1)}
    inputs = {"ids": np.full((1, tokens), special)}
    body = "e = Gather(table, ids) a = MatMul(e, w) y = MatMul(a, v)"
    model = parsed(body, inputs, weights)
    results = verified_graph(model, "float16").evaluate(inputs)
    models.assert_close(results, models.onnx_runtime(model, inputs), 1e-2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("special", [0, 2, 3, 29_999])
def test_a_loss_on_one_special_token_of_a_short_text_is_found(special, dtype):
    offsets = np.zeros((30_000, 1), "f")
    offsets[special] = 500
    weights = {"table": normal(30_000, 16), "offsets": offsets}
    weights |= {"w": normal(16, 16, scale=0.25, seed=1), "v": normal(16, 16, seed=2)}
    body = """e = Gather(table, ids) b = Gather(offsets, ids) a = MatMul(e, w) r = Add(a, b)
              m = ReduceMean<axes=[2]>(r) c = Sub(r, m) y = MatMul(c, v)"""
    inputs = {"ids": np.full((1, 2), special)}
    model = parsed(body, inputs, weights)
    results = verified_graph(model, dtype).evaluate(inputs)
    models.assert_close(results, models.onnx_runtime(model, inputs), TOLERANCES[dtype])


def test_a_16_bit_input_that_must_be_multiplied_in_fp32_is_widened():
    body = "a = Mul(x, big) b = MatMul(a, z) y = Div(b, big)"
    inputs = {"x": normal(16, 16, scale=30), "z": normal(16, 16, seed=1)}
    graph, _ = assert_right(body, inputs, {"big": np.float32(2e4)}, "an fp16 file")
    assert graph.precision == "float32"


def test_subnormal_weights_stay_in_fp32_where_the_matrix_cores_flush_them():
    model = parsed("y = MatMul(x, w)", {"x": normal(64, 64)}, {"w": normal(64, 64, scale=1e-4)})
    for flushes in (False, True):
        verifier = Verifier(source_of(model), "float16", flushes_subnormals=flushes)
        verifier.check(build_graph(verifier.source, {"x": (64, 64)}))
        assert bool(verifier.kept.products) == flushes


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["mobilenetv2", "bert-base"])
def test_an_ordinary_model_keeps_only_its_statistics_and_its_mask(name, dtype):
    notes = []
    graph = verified_graph(BUILTIN_MODELS[name](), dtype, note=notes.append)
    assert not notes
    assert {task.precision for task in graph.tasks if task.contractions} == {dtype}
    assert sum(step.task.outputs[0].dtype == "float32" for step in graph.steps) == 2


def test_a_file_of_mixed_types_keeps_each():
    body = """h = Cast<to=10>(x) a = MatMul(h, w) f = Cast<to=1>(a) g = Cast<to=1>(v)
              y = MatMul(f, g)"""
    weights = {name: normal(80, 80, scale=0.1, dtype="float16") for name in "wv"}
    graph, _ = assert_right(body, {"x": normal(8, 80)}, weights, None)
    assert [step.task.precision for step in graph.steps] == ["float16", "float32"]


def test_a_cast_to_16_bits_and_straight_back_rounds():
    inputs = {"x": normal(100)}
    graph = verified_graph(parsed("h = Cast<to=10>(x) y = Cast<to=1>(h)", inputs))
    np.testing.assert_array_equal(run_graph(graph, inputs)["y"], inputs["x"].astype("e"))


def test_a_lowering_that_is_wrong_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(
        verification, "lowered", lambda graph, dtype, kept=None: lowered(graph, dtype)
    )
    with pytest.raises(InputError, match=r"fp32 cannot mend .* MatMul at 'a'"):
        verified_graph(parsed(*two_products(bias=500)), "float16")


def test_an_import_that_is_wrong_is_refused_in_16_bits_too(monkeypatch):
    model = parsed("a = Abs(x) s = Sum(x, a, x) y = Tanh(s)", {"x": normal(8, 8)})
    monkeypatch.setattr(expansions, "_additions", lambda site: site.finish(site.input(0)))
    with pytest.raises(InputError, match="the operator Sum at 's' would be computed wrongly"):
        verified_graph(model, "bfloat16")


def background_scores():
    weights = {"w": normal(1, 8, 1, 1, scale=0.1), "b": np.float32([-14]), "k": np.float32(1e6)}
    return parsed(
        "c = Conv(x, w, b) s = Sigmoid(c) y = Mul(s, k)", {"x": normal(1, 8, 8, 8)}, weights
    )


def test_a_model_is_taken_where_onnx_runtime_is_the_inexact_side(monkeypatch):
    verified_graph(background_scores())
    monkeypatch.setattr(yardstick.Yardstick, "look_closer", lambda self: False)
    with pytest.raises(InputError, match="Sigmoid"):
        verified_graph(background_scores())


def test_onnxs_reference_does_not_outvote_onnx_runtime_on_what_a_node_means(monkeypatch):
    real = yardstick._onnx_runtime
    monkeypatch.setattr(yardstick, "_onnx_runtime", lambda *args: [2 * y for y in real(*args)])
    with pytest.raises(InputError, match="differs from that of ONNX Runtime"):
        verified_graph(parsed("y = Tanh(x)", {"x": normal(8, 8)}))


def test_a_model_that_gives_only_nan_on_seeded_inputs_gets_a_note():
    notes, weights = [], {"far": np.float32(50)}
    model = parsed("d = Sub(x, far) y = Sqrt(d)", {"x": normal(8)}, weights)
    verified_graph(model, note=notes.append)
    assert "only NaN for 'y'" in notes[0]
