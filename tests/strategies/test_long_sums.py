"""Reductions that are split between workgroups, run on the CPU, against NumPy in float64."""

import numpy as np
import pytest

from benchmarks.assembly import Assembly
from hwparams.products import find_product
from strategies.registry import STRATEGIES
from strategies.tasks.partial_sums import Stage, split
from strategies.tasks.reference import Evaluation, outputs_of
from strategies.tasks.sums import streamlined
from tests import models
from tests.kernels import compiled_choice, compiled_graph, run_model
from tests.strategies.test_not_finite import assert_same

TO_NCHW, TO_NHWC = "<perm = [0, 3, 1, 2]>", "<perm = [0, 2, 3, 1]>"
GROUP_NORMS = {
    # As both of PyTorch's exporters write it before opset 21.
    "instance": """rows = Reshape(image, by_group) normal = InstanceNormalization(rows, ones, zeros)
        back = Reshape(normal, shape) scaled = Mul(back, gains) norm = Add(scaled, shifts)""",
    "group": "norm = GroupNormalization<num_groups = {groups}>(image, gain, shift)",
}


class GroupNorm:
    """With SiLU, on an input like `x`, which is NCHW whatever the model's layout."""

    def __init__(self, x, groups, is_nhwc, form="instance", output_is_nhwc=None):
        output_is_nhwc = is_nhwc if output_is_nhwc is None else output_is_nhwc
        self.groups = groups
        sides = is_nhwc, output_is_nhwc
        self.layouts = [(0, 2, 3, 1) if side else (0, 1, 2, 3) for side in sides]
        self.gain, self.shift = (models.normal(x.shape[1], 1, 1, seed=seed) for seed in (1, 2))
        weights = {"gain": self.gain.ravel(), "shift": self.shift.ravel()}
        weights |= {"gains": self.gain, "shifts": self.shift}
        weights |= {"ones": np.ones(groups, "f"), "zeros": np.zeros(groups, "f")}
        weights |= {"by_group": [0, groups, -1], "shape": x.shape}
        body = f"""image = {f"Transpose{TO_NCHW}" if is_nhwc else "Identity"}(x)
            {GROUP_NORMS[form].format(groups=groups)} gate = Sigmoid(norm) silu = Mul(norm, gate)
            y = {f"Transpose{TO_NHWC}" if output_is_nhwc else "Identity"}(silu)"""
        self.model = models.parsed(body, self.inputs(x), weights, opset=21)

    def inputs(self, x):
        return {"x": np.ascontiguousarray(x.transpose(self.layouts[0]))}

    def wanted(self, x):
        rows = x.astype("d").reshape(len(x), self.groups, -1)
        with np.errstate(invalid="ignore"):
            rows = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
        norm = rows.reshape(x.shape) * self.gain + self.shift
        return (norm / (1 + np.exp(-norm))).transpose(self.layouts[1])


def split_kernels(model, target, seed=0, **knobs):
    random = np.random.default_rng(seed)
    return compiled_graph(models.graph_of(model), target, "long-sum", random, **knobs)


def only_task(model):
    (task,) = models.graph_of(model).tasks
    return task


@pytest.mark.parametrize(
    ("target", "shape", "groups", "is_nhwc", "form", "output_is_nhwc", "merges_apart"),
    [
        ("gfx942", (1, 32, 40, 40), 8, True, "instance", True, 1),
        ("gfx1100", (2, 30, 23, 29), 3, True, "group", True, 1),
        ("gfx1201", (2, 24, 31, 27), 24, True, "instance", True, 0),
        ("gfx906", (2, 12, 37, 41), 4, False, "group", False, 0),
        ("gfx1030", (1, 16, 48, 48), 2, False, "instance", True, 1),
        ("gfx90a", (1, 16, 47, 48), 4, True, "instance", False, 1),
    ],
)
def test_group_norm(target, shape, groups, is_nhwc, form, output_is_nhwc, merges_apart):
    # The parts of a row differ in their means, so that the merge has work to do.
    x = models.normal(*shape) + models.normal(*shape[:3], 1, scale=2)
    norm = GroupNorm(x, groups, is_nhwc, form, output_is_nhwc)
    run = split_kernels(norm.model, target, groups, merges_apart=merges_apart)
    assert_same(run(norm.inputs(x))["y"], norm.wanted(x))

    # The mean square less the squared mean would have no right digit here.
    far = x + np.float32(1e4)
    assert_same(run(norm.inputs(far))["y"], norm.wanted(far), 4e-3)

    for poison in (np.nan, np.inf, -np.inf):
        x[0, 0, 0, 0] = poison
        wanted = norm.wanted(x)
        assert np.isfinite(wanted).any() and np.isnan(wanted).any()
        assert_same(run(norm.inputs(x))["y"], wanted)


@pytest.mark.parametrize(
    ("operator", "target", "length", "merges_apart"),
    [("Softmax", "gfx942", 5003, 0), ("LogSoftmax", "gfx1100", 5000, 1)],
)
def test_softmax_gives_what_the_model_does_for_any_scores(operator, target, length, merges_apart):
    x = models.normal(8, length, scale=4)
    x[1] -= 1e3
    x[2, : length // 2], x[3, 1:], x[4] = -np.inf, -np.inf, -np.inf
    x[5, -1], x[6, 7] = np.inf, np.nan
    x[7, :-100] = np.finfo("f").min
    with np.errstate(invalid="ignore"):
        shifted = x.astype("d") - x.max(1, keepdims=True)
    logarithm = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    model = models.parsed(f"y = {operator}(x)", {"x": x})
    result = split_kernels(model, target, length=1024, merges_apart=merges_apart)({"x": x})["y"]
    wanted = np.exp(logarithm) if operator == "Softmax" else logarithm
    np.testing.assert_allclose(result, wanted, 1e-4, 1e-30 if operator == "Softmax" else 1e-5)


@pytest.mark.parametrize(
    ("target", "body", "x", "function"),
    [
        ("gfx942", "y = ReduceSum(x)", models.normal(7, 4999, mean=1), np.sum),
        ("gfx1100", "y = ReduceMax(x)", models.normal(40, 1000, mean=-9), np.max),
        ("gfx906", "y = ReduceMin(x)", np.random.default_rng(0).integers(5, 2**40, 33000), np.min),
        (
            "gfx1201",
            f"image = Transpose{TO_NCHW}(x) y = GlobalAveragePool(image)",
            models.normal(2, 33, 31, 24, dtype="float16", mean=1),
            lambda x: x.astype("d").mean((1, 2)),
        ),
    ],
)
def test_a_plain_reduction(target, body, x, function):
    result = split_kernels(models.parsed(body, {"x": x}), target)({"x": x})["y"]
    tolerance = {"float32": 1e-5, "float16": 1e-3, "int64": 0}[x.dtype.name]
    np.testing.assert_allclose(result.squeeze(), function(x), tolerance)


@pytest.mark.parametrize(
    ("operator", "target", "strategy", "takes_the_last"),
    [
        ("ArgMax", "gfx942", "long-sum", 0),
        ("ArgMin", "gfx1100", "long-sum", 1),
        ("ArgMax", "gfx1030", "loop-nest", 0),
    ],
)
def test_the_place_of_an_extreme_with_ties_and_nans(operator, target, strategy, takes_the_last):
    x = models.normal(7, 5001)
    x[1], x[2], x[3] = x[1].round().clip(-3, 3), -np.inf, np.inf
    x[4, [1500, 4000]], x[5, -1], x[6, -1] = np.nan, 9, -9
    body = f"y = {operator}<axis = 1, keepdims = 0, select_last_index = {takes_the_last}>(x)"
    result = run_model(models.parsed(body, {"x": x}), {"x": x}, target, strategy=strategy)["y"]
    function = getattr(np, operator.lower())
    wanted = x.shape[1] - 1 - function(x[:, ::-1], 1) if takes_the_last else function(x, 1)
    np.testing.assert_array_equal(result, wanted, strict=True)


REWRITTEN = {
    "argmax": (1, "y = ArgMax<axis = {axes[0]}>(x)"),
    "mean": (1, "y = ReduceMean<axes = {axes}>(x)"),
    "softmax": (1, "y = Softmax<axis = {axes[0]}>(x)"),
    "variance": (
        1,
        """mean = ReduceMean<axes = {axes}>(x) offset = Sub(x, mean) square = Pow(offset, two)
        y = ReduceMean<axes = {axes}>(square)""",
    ),
    "range": (
        1,
        """low = ReduceMin<axes = {axes}>(x) high = ReduceMax<axes = {axes}>(x)
        range = Sub(high, low) offset = Sub(x, low) y = Div(offset, range)""",
    ),
    "absolute deviation": (
        2,
        """mean = ReduceMean<axes = {axes}>(x) offset = Sub(x, mean) size = Abs(offset)
        spread = ReduceMean<axes = {axes}>(size) y = Div(x, spread)""",
    ),
    "squares about the maximum": (
        2,
        """high = ReduceMax<axes = {axes}>(x) offset = Sub(x, high) square = Mul(offset, offset)
        y = ReduceMean<axes = {axes}>(square)""",
    ),
}


@pytest.mark.parametrize("name", REWRITTEN)
@pytest.mark.parametrize("seed", range(8))
def test_the_parts_compute_what_the_whole_does_in_so_many_rounds(name, seed):
    random, (rounds, body) = np.random.default_rng(seed), REWRITTEN[name]
    x = models.normal(*random.choice([2, 3, 8, 13, 70], 3), seed=seed, mean=3)
    axes = [[0], [1], [2], [0, 1], [0, 2], [1, 2], [0, 1, 2], [2, 0]][seed]
    text = body.replace("{axes[0]}", str(axes[0])).replace("{axes}", str(axes))
    model = models.parsed(text, {"x": x}, {"two": np.float32(2)})
    task = only_task(model)
    lengths = random.integers(2, 30, 2).tolist()
    nests = split(streamlined(task.body), *lengths, merges_apart=bool(seed % 2))
    assert sum(stage is Stage.PARTS for stage, _ in nests.nests) == rounds

    arrays, buffers = {"x0": x.ravel()}, {b.name: b for b in (*task.outputs, *nests.workspaces)}
    for _, nest in nests.nests:
        evaluation = Evaluation.of(nest, dict(arrays))
        arrays |= {store.buffer: evaluation.stored(buffers[store.buffer]) for store in nest.stores}
    np.testing.assert_allclose(arrays["out"], outputs_of(task, arrays)["out"], 1e-6)
    wanted = models.onnx_runtime(model, {"x": x})["y"]
    np.testing.assert_allclose(arrays["out"], wanted.ravel(), 1e-4, 1e-6)


@pytest.mark.parametrize("form", GROUP_NORMS)
def test_a_small_group_norm_is_one_kernel(form):
    x = models.normal(2, 20, 5, 7)
    norm = GroupNorm(x, 4, is_nhwc=True, form=form)
    assert len(models.graph_of(norm.model).steps) == 1
    run = compiled_graph(models.graph_of(norm.model), "gfx942", "loop-nest")
    assert_same(run(norm.inputs(x))["y"], norm.wanted(x))


@pytest.mark.parametrize("is_nhwc", [False, True])
def test_a_large_group_norm_fills_the_gpu_and_reads_once_for_its_statistics(is_nhwc, llvm_tools):
    gpu = find_product("mi300x")
    task = only_task(GroupNorm(np.empty((1, 128, 160, 192), "f"), 32, is_nhwc).model)
    task = task.retyped({"x0": "float16", "out": "float16"})
    choice, compiled = compiled_choice(task, gpu)
    assert choice.strategy == "long-sum"
    first, *_, last = compiled.kernels
    assert min(first.workgroups, last.workgroups) >= gpu.compute_units
    assert not any("x0" in kernel.args for kernel in compiled.kernels[1:-1])
    ((width, loads),) = Assembly(first.code).load_widths().items()
    loaded_bytes = loads * {"dwordx2": 8, "dwordx4": 16}[width] * first.threads * first.workgroups
    assert task.inputs[0].bytes <= loaded_bytes < 1.1 * task.inputs[0].bytes


def test_many_rows_are_not_split():
    task = only_task(models.parsed("y = Softmax(x)", {"x": np.empty((4096, 4096), "f")}))
    assert not list(STRATEGIES["long-sum"].spaces(task, find_product("mi300x")))
