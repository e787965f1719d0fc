"""A task's check takes right kernels and turns wrong ones away, whatever the task reads."""

import numpy as np
import pytest

from hwparams.products import find_product
from strategies.tasks.dtypes import stored_as
from strategies.tasks.reference import evaluate
from tests import kernels, models
from tests.kernels import compiled_choice
from tests.models import normal, parsed
from tuner.checking.problems import Problem
from tuner.errors import TrialError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

GPU = find_product("mi210")
LOWEST = np.finfo("f").min
MASKINGS = {
    "times the lowest": ("f = Cast<to=1>(m) o = Sub(one, f) b = Mul(o, low) t = Add(s, b)", LOWEST),
    "times -1e4": ("f = Cast<to=1>(m) o = Sub(one, f) b = Mul(o, low) t = Add(s, b)", -1e4),
    "times -1e9": ("f = Cast<to=1>(m) o = Sub(one, f) b = Mul(o, low) t = Add(s, b)", -1e9),
    "chosen": ("k1 = Cast<to=9>(m) t = Where(k1, s, low)", LOWEST),
    "compared": ("f = Cast<to=1>(m) z = Equal(f, one) t = Where(z, s, low)", -1e4),
}


def attention(masking, mask_shape=(1, 1, 1, 24), mask_type="int64"):
    """Its operands are products, so that `--dtype` lowers them."""
    text, low = MASKINGS[masking]
    body = f"""q = MatMul(x, a) k = MatMul(x, c) v = MatMul(x, d) kt = Transpose<perm=[0,1,3,2]>(k)
        r = MatMul(q, kt) s = Mul(r, eighth) {text} p = Softmax<axis=-1>(t) y = MatMul(p, v)"""
    weights = {name: normal(16, 16, seed=n) for n, name in enumerate("acd")}
    weights |= {"one": np.float32(1), "low": np.float32(low), "eighth": np.float32(1 / 8)}
    return parsed(body, {"x": normal(1, 2, 24, 16), "m": np.ones(mask_shape, mask_type)}, weights)


def execute(*what):
    return kernels.execute(*what)["out"]


def last_task(model, dtype=None):
    graph = models.graph_of(model, dtype)
    return next(step.task for step in graph.steps if graph.outputs["y"].buffer in step.outputs)


def kernels_result(task, inputs):
    return execute(task, GPU, *compiled_choice(task, GPU), inputs)


def assert_tells(task):
    """The kernel passes; with any one of its inputs zeroed, it fails."""
    problem, kernel = Problem.of(task), compiled_choice(task, GPU)
    problem.check("out", execute(task, GPU, *kernel, problem.inputs))
    for name, array in problem.inputs.items():
        with pytest.raises(TrialError):
            problem.check("out", execute(task, GPU, *kernel, problem.inputs | {name: 0 * array}))


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("masking", MASKINGS)
def test_attention_under_a_mask(masking, dtype):
    task = last_task(attention(masking, mask_type="int64" if dtype else "float32"), dtype)
    assert task.name.startswith("attention") and task.precision == (dtype or "float32")
    assert_tells(task)


@pytest.mark.parametrize("masking", MASKINGS)
def test_attention_whose_mask_removes_whole_rows(masking):
    task = last_task(attention(masking, mask_shape=(1, 1, 24, 1)))
    problem = Problem.of(task)
    problem.check("out", kernels_result(task, problem.inputs))
    with pytest.raises(TrialError, match="is nan"):
        problem.check("out", np.full(task.outputs[0].size, np.nan, "f"))


ROUNDINGS = {
    "round": "y = Round(s)",
    "floor": "y = Floor(s)",
    "to integers": "y = Cast<to=7>(s)",
    "threshold": "y = Greater(s, one)",
    "two roundings": "a = Floor(s) b = Ceil(m) y = Sub(a, b)",
    "through fp16": "h = Cast<to=10>(s) y = Cast<to=1>(h)",
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_rounding_after_a_product(rounding):
    weights = {"w": normal(64, 256), "scale": np.float32(255), "one": np.float32(1)}
    body = f"m = MatMul(x, w) s = Mul(m, scale) {ROUNDINGS[rounding]}"
    (task,) = models.graph_of(parsed(body, {"x": normal(512, 64)}, weights)).tasks
    assert_tells(task)


def test_a_floor_does_not_pass_for_a_rounding():
    def task_of(operator):
        weights = {"w": normal(64, 64), "scale": np.float32(255)}
        body = f"m = MatMul(x, w) s = Mul(m, scale) y = {operator}(s)"
        return last_task(parsed(body, {"x": normal(64, 64)}, weights))

    problem = Problem.of(task_of("Round"))
    with pytest.raises(TrialError):
        problem.check("out", kernels_result(task_of("Floor"), problem.inputs))


NESTS = {
    "a sum of roundings": "s = Mul(x, z) h = Mul(s, many) r = Round(h) y = ReduceSum(r, last)",
    "a variance that is given": "e = Sqrt(z) y = Div(x, e)",
    "a cross entropy": "a = Log(z) o = Sub(one, z) b = Log(o) c = Mul(x, a) y = Add(c, b)",
    "an inverse sine": "a = Asin(z) y = Mul(x, a)",
    "a quotient of integers": "y = Div(i, j)",
    "a position by a float": "s = Mul(z, many) p = Cast<to=7>(s) y = Gather(table, p)",
}


@pytest.mark.parametrize("nest", NESTS)
def test_data_suit_what_is_done_with_them(nest):
    inputs = dict.fromkeys("xz", normal(300, 200)) | dict.fromkeys("ij", np.ones(500, "int64"))
    weights = {"many": np.float32(300), "one": np.float32(1), "last": [-1], "table": normal(900)}
    task = last_task(parsed(NESTS[nest], inputs, weights))
    assert np.isfinite(evaluate(task.body, Problem.of(task).inputs)).all()
    assert_tells(task)


@pytest.mark.parametrize("operator", ["Gather", "GatherElements"])
def test_an_index_is_drawn_over_its_whole_table(operator):
    ids = {"ids": np.zeros((64, 4), "int64")}
    task = last_task(parsed(f"y = {operator}(table, ids)", ids, {"table": normal(30_000, 4)}))
    problem = Problem.of(task)
    (name,) = [buffer.name for buffer in task.inputs if not buffer.constant]
    drawn = problem.inputs[name]
    assert (drawn.min(), drawn.max()) == (-30_000, 29_999)
    assert_tells(task)
    for lossy in (drawn.astype(np.int8), drawn.clip(max=29_998), drawn.clip(min=0)):
        with pytest.raises(TrialError):
            problem.check(
                "out", evaluate(task.body, problem.inputs | {name: lossy.astype("int64")})
            )


@pytest.mark.parametrize(("dtype", "factor"), [("float16", 0.997), ("bfloat16", 0.975)])
def test_a_small_factor_on_every_element_fails(dtype, factor):
    task = last_task(models.gemm(64, 64, 64), dtype)
    problem = Problem.of(task)
    result = kernels_result(task, problem.inputs)
    problem.check("out", result)
    with pytest.raises(TrialError, match="the average error"):
        problem.check("out", stored_as(result * factor, task.outputs[0].dtype))
