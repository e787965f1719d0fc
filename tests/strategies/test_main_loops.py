"""The contraction's main loops: their results on the CPU, and their assembly."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from benchmarks.assembly import Assembly
from hwparams.matrix import instructions_of
from hwparams.products import find_product
from strategies.registry import STRATEGIES
from strategies.tasks.dtypes import stored_as
from strategies.tasks.reference import Evaluation
from tests import models
from tests.kernels import execute
from tuner.compiler.pipeline import compile_candidate
from tuner.errors import TrialError
from tuner.search.candidates import Candidate

TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
INTERLEAVED = {"interleaved": 1}
STRAIGHT = INTERLEAVED | {"straight": 1, "buffers": 2}


def knobs_of(target, dtype, size=16, blocks=(2, 2), waves=(2, 2), **others):
    """With the deepest of the chip's instructions of that size."""
    rows = [row for row in instructions_of(find_product(target).arch, dtype) if row.size == size]
    sides = dict(zip(("blocks_down", "blocks_across"), blocks, strict=True))
    sides |= dict(zip(("waves_down", "waves_across"), waves, strict=True))
    usual = {"groups": 1, "slices": 2, "splits": 1, "buffers": 1, "prefetch": 1}
    return {"instruction": max(rows, key=lambda row: row.depth).name, **sides, **usual, **others}


def scaled_product():
    """Neither operand is a weight, and the left one is computed."""
    net = models.Builder()
    left = net("Relu", net("Mul", net.input("a", [45, 328]), net.weight([328])))
    return net.model(y=net("MatMul", left, net.input("b", [328, 40])))


def ragged_product():
    """The depth ends within a step, and the tiles overhang on both sides. The norm is there to
    give the product its operand in the model's precision."""
    net = models.Builder()
    left = net("LayerNormalization", net.input("x", [70, 424]), net.weight([424]))
    return net.model(y=net("Gemm", left, net.weight([424, 75], 424), net.weight([75])))


MODELS = {
    "gemm": ragged_product,
    "padded": lambda: models.conv([2, 40, 7, 6], [36, 40, 3, 3], pads=[1, 2, 1, 0]),
    "scaled": scaled_product,
}


@cache
def prepared(name, dtype):
    model = MODELS[name]()
    return model, models.graph_of(model, None if dtype == "float32" else dtype)


def check(name, target, dtype, choices, damage=lambda llvm_ir: llvm_ir):
    """Runs the model with these knobs for its contraction, and gives that kernel."""
    (model, graph), gpu = prepared(name, dtype), find_product(target)
    knobs, kernels = knobs_of(target, dtype, **choices), []

    def run(step, arrays):
        task, arrays = step.task, arrays | step.weights()
        if not task.contractions:
            return task_reference(task, arrays)
        compiled = compile_candidate(task, gpu, "matrix", knobs)
        main, *others = compiled.kernels
        kernels.append(main)
        damaged = replace(compiled, kernels=(replace(main, llvm_ir=damage(main.llvm_ir)), *others))
        return execute(task, gpu, Candidate("matrix", knobs), damaged, arrays)

    inputs = models.random_inputs(model)
    results = graph.evaluate(inputs, run)
    models.assert_close(results, models.onnx_runtime(model, inputs), TOLERANCES[dtype])
    (kernel,) = kernels
    return kernel


def task_reference(task, arrays):
    result = Evaluation.of(task.body, arrays)
    return {out.name: stored_as(result.stored(out), out.dtype) for out in task.outputs}


@pytest.mark.parametrize(
    ("name", "target", "dtype", "choices"),
    [
        ("gemm", "gfx942", "float16", {"prefetch": 3, "buffers": 2}),
        ("padded", "gfx1100", "float16", {"prefetch": 2, "splits": 2}),
        ("gemm", "gfx942", "float16", INTERLEAVED | {"blocks": (7, 3), "waves": (4, 1)}),
        ("scaled", "gfx90a", "float32", INTERLEAVED | {"size": 32, "waves": (1, 1)}),
        (
            "padded",
            "gfx1100",
            "bfloat16",
            INTERLEAVED | {"blocks": (3, 3), "waves": (4, 1), "buffers": 2},
        ),
        ("scaled", "gfx1201", "float16", INTERLEAVED | {"groups": 2, "splits": 2}),
        ("padded", "gfx950", "bfloat16", STRAIGHT | {"blocks": (3, 3), "waves": (1, 4)}),
        ("gemm", "gfx950", "bfloat16", STRAIGHT | {"size": 32, "splits": 3}),
        ("gemm", "gfx950", "float16", STRAIGHT | {"size": 32, "waves": (1, 2), "groups": 2}),
        ("padded", "gfx942", "float16", STRAIGHT),
        ("gemm", "gfx90a", "float32", STRAIGHT | {"slices": 4}),
    ],
)
def test_results_agree_and_no_barrier_leaves_a_write_in_flight(
    name, target, dtype, choices, llvm_tools
):
    assert Assembly(check(name, target, dtype, choices).code).unguarded_barriers() == 0


@pytest.mark.parametrize(
    ("removed", "which", "cause"),
    [
        ("s.waitcnt", 0, "missing-wait"),
        ("s.waitcnt", 1, "missing-wait"),
        ("s.waitcnt", -1, "missing-wait"),
        ("s.barrier", 1, "missing-barrier"),
    ],
)
def test_a_missing_wait_for_a_load_to_lds_is_found(removed, which, cause):
    """The waits are those before, in and after the loop."""

    def damage(llvm_ir):
        call = list(re.finditer(rf".*call void @llvm.amdgcn.{removed}\(.*\n", llvm_ir))[which]
        return llvm_ir[: call.start()] + llvm_ir[call.end() :]

    with pytest.raises(TrialError) as fault:
        check("gemm", "gfx950", "float16", STRAIGHT, damage)
    assert fault.value.cause == cause


@cache
def large_task():
    return models.main_task(models.gemm(512, 512, 512, "float16"))


def large_assembly(target, **choices):
    task, knobs = large_task(), knobs_of(target, "float16", **choices)
    return Assembly(compile_candidate(task, find_product(target), "matrix", knobs).kernels[0].code)


def test_the_assembly_shows_a_missing_wait_too(llvm_tools):
    assembly = large_assembly("gfx950", **STRAIGHT)
    assembly.instructions = [text.replace("vmcnt(0)", "vmcnt(1)") for text in assembly.instructions]
    assert assembly.unguarded_barriers() == 3


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1201"])
def test_a_step_waits_only_for_the_oldest_loads(target, llvm_tools):
    loop = large_assembly(target, prefetch=2).main_loop
    assert loop.full_waits == 0
    assert loop.covered == loop.matrix_instructions


@pytest.mark.parametrize(
    ("target", "choices", "full_waits"),
    [
        ("gfx942", INTERLEAVED | {"blocks": (8, 4), "waves": (2, 4)}, 0),
        ("gfx950", STRAIGHT | {"blocks": (8, 4), "waves": (2, 4)}, 2),
        ("gfx1201", INTERLEAVED | {"blocks": (4, 4), "waves": (4, 4), "buffers": 2}, 0),
    ],
)
def test_a_tile_of_256_by_256_has_its_memory_instructions_spread_out(
    target, choices, full_waits, llvm_tools
):
    loop = large_assembly(target, **choices).main_loop
    assert loop.full_waits == full_waits
    assert loop.other_vector_instructions == 0
    between_products = re.split(r"v_mfma|v_wmma", "\n".join(loop.instructions))
    assert max(len(re.findall("(?m)^(ds|buffer)_", run)) for run in between_products) <= 4


def test_the_bench_is_offered_no_knob_value_that_no_amd_chip_is():
    def offered(task, targets):
        values = defaultdict(set)
        for gpu in map(find_product, targets):
            for name, strategy in STRATEGIES.items():
                for family in strategy.spaces(task, gpu):
                    # Each vendor has its own matrix instructions.
                    for knob in family.keys() - {"instruction"}:
                        values[name, knob] |= set(np.unique(family[knob]).tolist())
        return {(*knob, value) for knob, some in values.items() for value in some}

    some_models = (
        models.gemm(512, 2048, 512),
        models.gemm(2, 1024, 1024),
        models.conv([1, 64, 28, 28], [64, 64, 3, 3], pads=[1] * 4),
        models.conv([1, 3, 64, 64], [32, 3, 7, 7], strides=[2, 2]),
        models.conv([1, 64, 28, 28], [64, 1, 3, 3], group=64),
        models.attention(4, 256, 256, 64),
    )
    bench, amd = set(), set()
    for model in some_models:
        for task in (models.main_task(model, dtype) for dtype in (None, "float16")):
            bench |= offered(task, ["h100"])
            amd |= offered(task, ["gfx950", "gfx1030", "gfx1201"])
    assert ("matrix", "straight", 1) in bench
    assert bench - amd == set()
