"""Both attention kernels under every kind of mask, against ONNX Runtime."""

import numpy as np
import pytest

from hwparams.products import find_product
from strategies.tasks.dtypes import stored_as
from strategies.tasks.expression import Const, apply
from strategies.tasks.heads import regrouped
from strategies.tasks.masks import Bound, Mask
from tests import models
from tests.kernels import compiled_choice, execute
from tuner.errors import TrialError
from tuner.job.worker_side import check_candidate
from tuner.search.candidates import Candidate, Candidates

LOWEST = np.finfo("f").min
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
IN_REGISTERS, IN_LDS = {"waves": 2, "rows": 1, "keys": 32}, {"across": 4, "rows": 1, "keys": 32}
UNSPLIT = 0
"""A knob that a candidate lacks is zero among its features."""
BOTH = pytest.mark.parametrize("kernel", [IN_REGISTERS, IN_LDS], ids=["registers", "lds"])


def attention(queries, keys, size=16, heads=2, key_heads=2, mask=None, given=False, guard=False):
    """`mask` is added to the scores, or if it is boolean, chooses. It is an input if `given`."""
    net = models.Builder()
    q = net.input("q", [2, heads, queries, size])

    def repeated(name):
        x = net("Unsqueeze", net.input(name, [2, key_heads, keys, size]), net.constant([2]))
        x = net("Expand", x, net.constant([2, key_heads, heads // key_heads, keys, size]))
        return net("Reshape", x, net.constant([2, heads, keys, size]))

    k, v = repeated("k"), repeated("v")
    scores = net("MatMul", q, net("Transpose", k, perm=[0, 1, 3, 2]))
    scores = net("Mul", scores, net.constant(np.float32(size**-0.5)))
    if mask is not None:
        term = net.input("mask", mask.shape, mask.dtype.name) if given else net.constant(mask)
        if mask.dtype == bool:
            scores = net("Where", term, scores, net.constant(np.float32(LOWEST)))
        else:
            scores = net("Add", scores, term)
    weights = net("Softmax", scores, axis=-1)
    if guard:
        weights = net("Where", net("IsNaN", weights), net.constant(np.float32(0)), weights)
    return net.model(y=net("MatMul", weights, v))


def inputs_for(model, mask=None):
    """With values that either 16-bit type holds exactly."""
    inputs = models.random_inputs(model)
    rounded = {name: np.round(inputs[name] * 16) / 16 for name in "qkv"}
    return rounded | ({"mask": mask} if "mask" in inputs else {})


def computed(model, inputs, target="gfx942", dtype="float16", random=None, **knobs):
    graph, gpu = models.graph_of(model), find_product(target)
    (step,) = graph.steps
    task = step.task.retyped(dict.fromkeys(step.task.operands, dtype), dtype)
    kernels = compiled_choice(task, gpu, "attention", random, **knobs)

    def run(step, arrays):
        arrays = {n: stored_as(x, task.buffers[n].dtype) for n, x in arrays.items()}
        return execute(task, gpu, *kernels, arrays | step.weights())

    return graph.evaluate(inputs, run)


def assert_agrees(model, mask=None, dtype="float16", **choice):
    inputs = inputs_for(model, mask)
    results = computed(model, inputs, dtype=dtype, **choice)
    models.assert_close(results, models.onnx_runtime(model, inputs), TOLERANCES[dtype])


def band(queries, keys, before=None, after=0):
    """Each query sees the keys from so many before its own to so many after."""
    ahead = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
    return (ahead <= after) & (ahead >= -(keys if before is None else before))


def added(seen, low=LOWEST):
    return np.where(seen, 0, low).astype("f")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("gfx908", "float16"),
        ("gfx90a", "float32"),
        ("gfx942", "bfloat16"),
        ("gfx950", "float16"),
        ("gfx1100", "float16"),
        ("gfx1100", "bfloat16"),
        ("gfx1201", "float16"),
    ],
)
def test_a_random_schedule_in_registers_on_a_random_shape(target, dtype, seed):
    random = np.random.default_rng([seed, *f"{target}{dtype}".encode()])
    queries, keys, size = (int(random.choice(c)) for c in ([3, 70, 97], [97, 128, 261], [20, 48]))
    mask = [None, added(band(queries, keys), -np.inf)][seed]
    model = attention(queries, keys, size, 4, int(random.choice([1, 2, 4])), mask)
    small = {"waves": int(random.choice([1, 2])), "keys": int(random.choice([32, 64]))}
    assert_agrees(model, mask, dtype, target=target, random=random, **small)


@pytest.mark.parametrize(
    ("target", "dtype", "size"),
    [("gfx942", "float16", 256), ("gfx1100", "float16", 256), ("gfx906", "float32", 256)],
)
def test_the_largest_heads(target, dtype, size):
    assert_agrees(attention(20, 40, size, 1, 1), dtype=dtype, target=target)


@BOTH
@pytest.mark.parametrize("splits", [UNSPLIT, 4])
def test_query_heads_share_their_key_head_and_split_its_keys(kernel, splits):
    model = attention(3, 330, heads=6, key_heads=2)
    (task,) = models.graph_of(model).tasks
    assert regrouped(task.body).scores.sizes == (4, 9, 330, 16)
    assert_agrees(model, splits=splits, **kernel)


def padding(queries, keys):
    """One sequence is padded on the left, and the other on the right."""
    positions = np.arange(keys)
    return np.stack([positions >= 100, positions < keys - 100])[:, None, None]


def blocks_on_the_diagonal(queries, keys):
    return np.arange(keys) // 96 == np.arange(queries)[:, None] // 96


MASKS = {
    "causal": (lambda *sides: added(band(*sides), -np.inf), False),
    "causal by fp16's lowest": (lambda *sides: added(band(*sides), -65504), False),
    "window": (lambda *sides: band(*sides, before=70), False),
    "constant": (lambda *sides: added(blocks_on_the_diagonal(*sides)), False),
    "given": (lambda *sides: added(band(*sides, before=150)), True),
    "given padding": (padding, True),
}


@BOTH
@pytest.mark.parametrize("name", MASKS)
def test_removed_keys_are_not_read(kernel, name):
    make, given = MASKS[name]
    mask = make(290, 290)
    model = attention(290, 290, heads=1, key_heads=1, mask=mask, given=given)
    inputs = inputs_for(model, mask)
    wanted = models.onnx_runtime(model, inputs)["y"]
    inputs["v"][1, :, -1] = np.nan
    knobs = {"splits": 2 if given else UNSPLIT} | (
        {"skips": 1} if given or name == "constant" else {}
    )
    result = computed(model, inputs, **kernel, **knobs)["y"]
    for part in (np.s_[:1], np.s_[1:, :, :128]):
        models.assert_close({"y": result[part]}, {"y": wanted[part]}, TOLERANCES["float16"])


@BOTH
def test_a_query_whose_keys_are_all_masked_weighs_them_all(kernel):
    """Left padding under a causal mask leaves the first queries so."""
    mask = added(padding(290, 290) & band(290, 290))
    model = attention(290, 290, heads=1, key_heads=1, mask=mask, given=True)
    assert_agrees(model, mask, skips=1, **kernel)


@pytest.mark.parametrize("mask", [band(100, 70), band(70, 100, 10, -40)], ids=["first", "window"])
def test_a_band_that_leaves_some_queries_no_key(mask):
    assert_agrees(attention(*mask.shape, mask=added(mask)), **IN_REGISTERS)


def test_a_mild_mask_removes_nothing():
    model = attention(100, 100, mask=added(band(100, 100), -3))
    assert_agrees(model, **IN_REGISTERS)


@BOTH
@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("knobs", [{"splits": UNSPLIT, "skips": 0}, {"splits": 4, "skips": 1}])
def test_any_scores_give_what_the_model_does(kernel, guard, knobs):
    mask = models.normal(2, 1, 12, 300)
    mask[..., 0, :], mask[..., 1, :] = -np.inf, LOWEST
    mask[..., 2, :-1], mask[..., 3, 1:], mask[..., 4, :-2] = -np.inf, -np.inf, LOWEST
    mask[..., 5, 0], mask[..., 6, -1] = np.inf, np.inf
    mask[..., 7, 0], mask[..., 8, -1] = np.nan, np.nan
    mask[..., 10, :] *= 1e30
    model = attention(12, 300, mask=mask, given=True, guard=guard)
    inputs = inputs_for(model, mask)
    inputs["q"][0, :, 9, 3] = np.nan
    wanted = models.onnx_runtime(model, inputs)["y"]
    assert np.isnan(wanted[0, :, [0, 5, 6, 7, 8, 9]]).all() != guard
    result = computed(model, inputs, **kernel, **knobs)["y"]
    np.testing.assert_allclose(result, wanted, 4e-3, 2e-3)


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("constant", Bound.FIRST),
        ("given padding", Bound.END),
        *(("given", bound) for bound in Bound),
    ],
)
def test_the_check_catches_a_walk_that_is_a_block_off(name, bound, monkeypatch):
    make, given = MASKS[name]
    model = attention(290, 290, heads=1, key_heads=1, mask=make(290, 290), given=given)
    (task,), gpu = models.graph_of(model).tasks, find_product("gfx942")
    real = Mask.bound

    def shifted(mask, which):
        shift = -32 if which is Bound.END else 32
        return apply("add", real(mask, which), Const(shift if which is bound else 0))

    knobs = {"skips": 1, "splits": UNSPLIT, **IN_REGISTERS}
    if bound is Bound.FIRST:
        check_candidate(task, gpu, *compiled_choice(task, gpu, "attention", **knobs))
    monkeypatch.setattr(Mask, "bound", shifted)
    with pytest.raises(TrialError, match="wrong"):
        check_candidate(task, gpu, *compiled_choice(task, gpu, "attention", **knobs))


def test_a_schedule_of_an_earlier_release_is_still_a_candidate():
    task = models.main_task(models.attention(12, 128, 128, 64, "float16"))
    knobs = {"instruction": "mfma_f32_16x16x16_f16", "rows": 1, "down": 1, "across": 4, "keys": 128}
    candidates = Candidates(task, find_product("mi300x"))
    assert candidates.number_of(Candidate("attention", knobs)) is not None
