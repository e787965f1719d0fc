"""The attention operators and ONNX Runtime's other fusions, against ONNX Runtime."""

import numpy as np
import pytest

from tests import models
from tests.models import normal
from tests.written_out import assert_same, compare, kinds_of_task, model_of, unoptimised, whole
from tuner.errors import InputError
from tuner.frontend.example import failed_index_check
from tuner.frontend.verification import verified_graph

HIDDEN = normal(2, 5, 32)
PADDING = np.int32([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]])


def floats(**shapes):
    return {name: normal(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}


def assert_fused(graph):
    assert sum("Attention" in kind for kind in kinds_of_task(graph)) == 1


@pytest.mark.parametrize(
    ("call", "more"),
    [
        ("<is_causal=1>(q, k, v)", {}),
        ("<softcap=2.0, scale=0.3>(q, k, v, m)", {"m": whole(0, 3, 2, 1, 5, 5) > 0}),
    ],
)
def test_the_standards_attention_is_one_kernel(call, more):
    inputs = floats(q=(2, 4, 5, 8), k=(2, 2, 5, 8), v=(2, 2, 5, 8)) | more
    graph = compare(f"y = Attention{call}", inputs, opset=23, kernels=True)
    assert_fused(graph)
    assert len(graph.steps) == 1


@pytest.mark.parametrize(
    ("attributes", "mask"),
    [
        ("", np.int32([3, 5])),
        ("", np.int32([4, 5, 1, 0])),
        (", mask_filter_value=-3.0", PADDING),
        (", unidirectional=1, scale=0.2", PADDING),
        (", qkv_hidden_sizes=[24, 24, 48]", whole(0, 2, 2, 5, 5, dtype="int32")),
    ],
)
def test_attention_with_its_own_weights(attributes, mask):
    body = f"y = com.microsoft.Attention<num_heads=4{attributes}>(x, w, b, m)"
    weights = {"w": normal(32, 96, scale=0.2), "b": normal(96)}
    assert_fused(compare(body, {"x": HIDDEN, "m": mask}, weights, opset=11))


def test_attention_with_its_own_weights_and_a_past():
    body = 'y, now = com.microsoft.Attention<num_heads=4, unidirectional=1>(x, w, b, "", past)'
    inputs = {"x": HIDDEN, "past": normal(2, 2, 4, 3, 8)}
    compare(body, inputs, {"w": normal(32, 96, scale=0.2), "b": normal(96)}, outputs="y, now")


@pytest.mark.parametrize(
    ("call", "more"),
    [
        (">(q, k, v, b, m)", floats(b=(96,)) | {"m": PADDING}),
        ('>(q, k, v, "", m, a)', floats(a=(1, 4, 5, 5)) | {"m": np.int32([2, 5])}),
        (">(q, k, v, b)", floats(b=(96,), k=(2, 4, 7, 8), v=(2, 4, 7, 8))),
        (
            ', unidirectional=1>(q, k, v, "", "", "", pk, pv)',
            floats(pk=(2, 4, 3, 8), pv=(2, 4, 3, 8)),
        ),
    ],
)
def test_multi_head_attention(call, more):
    inputs = floats(q=(2, 5, 32), k=(2, 5, 32), v=(2, 5, 32)) | more
    outputs = "y, nk, nv" if "pk" in more else "y"
    body = f"{outputs} = com.microsoft.MultiHeadAttention<num_heads=4{call}"
    assert_fused(compare(body, inputs, outputs=outputs))


def grouped(queries, past, counts, total, attributes="", packed=False):
    """The arguments of `compare`. `counts` are each sequence's tokens, with the new ones."""
    batch = len(counts)
    inputs = floats(pk=(batch, 2, past, 16), pv=(batch, 2, past, 16))
    if packed:
        inputs |= floats(q=(batch, queries, 128))
    else:
        inputs |= floats(q=(batch, queries, 64), k=(batch, queries, 32), v=(batch, queries, 32))
    inputs["last"] = np.int32(counts) - 1
    angles = normal(16, 8)
    constants = {"total": np.int32(total), "cos": np.cos(angles), "sin": np.sin(angles)}
    given = ('q, "", ""' if packed else "q, k, v") + ", pk, pv, last, total"
    given += ", cos, sin" if "rotary" in attributes else ""
    operator = f"com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>"
    body = f"y, nk, nv = {operator}({given})"
    return body, inputs, constants, 21, "y, nk, nv"


@pytest.mark.parametrize(
    "case",
    [
        (5, 0, [5, 5], 5, ", do_rotary=1", True),
        (5, 12, [5, 5], 5, ", local_window_size=2"),
        (5, 12, [3, 5], 5),
        (5, 0, [2, 5], 5, ", do_rotary=1"),
        (5, 0, [2, 5], 5, ", local_window_size=2"),
        (1, 6, [7, 4], 7, ", do_rotary=1, rotary_interleaved=1, softcap=3.0"),
        (1, 12, [7, 1], 7, ", scale=0.1, local_window_size=3"),
        (3, 12, [8], 8, ", do_rotary=1"),
    ],
    ids=[
        "prompt",
        "prompt in a buffer",
        "padded",
        "padded and turned",
        "padded in a window",
        "growing",
        "token in a buffer",
        "more tokens",
    ],
)
def test_group_query_attention(case):
    assert_fused(compare(*grouped(*case), kernels=case[1] == 6))


def test_a_total_length_that_is_an_input_must_fit_the_buffer():
    body, inputs, constants, *rest = grouped(1, 12, [7, 3], 7)
    inputs["total"] = np.array(constants.pop("total"))
    graph = compare(body, inputs, constants, *rest)
    verified_graph(model_of(body, inputs, constants, *rest))
    assert failed_index_check(graph, inputs | {"total": np.array(13, "i")})
    assert failed_index_check(graph, inputs | {"last": np.int32([12, 0])})


def test_an_attribute_that_we_do_not_know_is_refused():
    with pytest.raises(InputError, match="GroupQueryAttention with the attribute smooth_softmax"):
        models.graph_of(model_of(*grouped(1, 6, [7], 7, ", smooth_softmax=1")))


TABLES = {"cos": np.cos(normal(9, 4)), "sin": np.sin(normal(9, 4))}
NORM = floats(g=(32,), b=(32,), c=(32,))
EMBEDDINGS = NORM | floats(words=(11, 32), places=(7, 32), kinds=(2, 32))
TOKENS = {"x": whole(0, 11, 2, 5, dtype="int32"), "s": 1 - PADDING, "m": PADDING}
FUSIONS = [
    ("y = RotaryEmbedding(x, p, cos, sin)", {"p": whole(0, 9, 2, 5)}, TABLES),
    (
        "y = RotaryEmbedding<interleaved=1>(x, p, cos, sin)",
        {"x": normal(2, 3, 5, 8), "p": np.int64([4])},
        TABLES,
    ),
    (
        "y = RotaryEmbedding<num_heads=2, rotary_embedding_dim=8>(x, p, cos, sin)",
        {"p": whole(0, 9, 2, 5)},
        TABLES,
    ),
    ("y = SkipLayerNormalization(x, s, g)", floats(s=(5, 32)), NORM),
    (
        "y, mean, scale, z = SkipLayerNormalization<epsilon=0.1>(x, s, g, b, c)",
        floats(a=(1,), s=(2, 5, 32)),
        NORM,
    ),
    ("y, mean, scale, z = SkipSimplifiedLayerNormalization(x, x, g, c)", {}, NORM),
    ("y, z = EmbedLayerNormalization(x, s, words, places, kinds, g, b, m)", TOKENS, EMBEDDINGS),
    (
        'y, n, z = EmbedLayerNormalization(x, "", words, places, "", g, b, "", s)',
        TOKENS,
        EMBEDDINGS,
    ),
    ("y = Gelu(x)", {}, {}),
    ("y = BiasGelu(x, b)", {}, NORM),
    ("y = FastGelu(x, b)", {}, NORM),
    ("y = QuickGelu<alpha=1.5>(x)", {}, {}),
    ("y = FusedMatMul<transB=1, alpha=0.25>(x, x)", {}, {}),
    ("y = FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, w)", floats(w=(2, 5, 3)), {}),
    (
        'y = FusedGemm<transB=1, activation="LeakyRelu", activation_alpha=0.3>(x, w, b)',
        floats(x=(3, 8), w=(32, 8)),
        NORM,
    ),
    (
        'y = FusedConv<activation="Clip", activation_params=[-1.0, 2.0]>(x, w, b, s)',
        floats(x=(1, 3, 4, 4), s=(1, 32, 4, 4)),
        NORM | floats(w=(32, 3, 1, 1)),
    ),
]


@pytest.mark.parametrize(("body", "more", "constants"), FUSIONS, ids=[f[0] for f in FUSIONS])
def test_a_fusion_of_onnx_runtime(body, more, constants):
    body = body.replace(" = ", " = com.microsoft.")
    compare(body, {"x": HIDDEN} | more, constants, 11, "y, z" if "z =" in body else "y")


def test_a_skip_norm_is_one_kernel_and_keeps_the_files_type():
    body = """n = SimplifiedLayerNormalization<axis=-1, epsilon=1e-6>(x, g)
              y = com.microsoft.SkipSimplifiedLayerNormalization(n, x, g)"""
    inputs = {"x": HIDDEN.astype("e")}
    model = model_of(body, inputs, {"g": NORM["g"].astype("e")})
    graph = verified_graph(model)
    assert len(graph.steps) <= 2
    assert_same(graph.evaluate(inputs), unoptimised(model, inputs), tolerance=5e-3)
