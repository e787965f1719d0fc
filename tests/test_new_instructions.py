"""A new row in the table of matrix instructions disturbs no file, and may have other types."""

import json
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import pytest

from hwparams.architectures import ARCHITECTURES
from hwparams.dtypes import INT8, INT32
from hwparams.matrix import MATRIX_INSTRUCTIONS
from hwparams.products import find_product
from logs.instruction_numbers import NUMBERED_INSTRUCTIONS
from logs.records import candidate_hash
from logs.related import lessons, related_winners
from logs.store import open_log
from tests import models
from tuner.compiler.llvm import assembly_of, gpu_machine, optimise
from tuner.compiler.lowering import TRIPLES
from tuner.compiler.matrix_calls import matrix_function
from tuner.emulator import runtime
from tuner.emulator.machine import Argument, CpuKernel
from tuner.exporting.schedules import read_schedules
from tuner.search.candidates import Candidate, Candidates

# The rows of the releases that wrote numbers: the end of the intrinsic, and the width.
RELEASED_ROWS = [
    ("16x16x4f32", 1), ("32x32x2f32", 1), ("16x16x16f16", 4), ("32x32x8f16", 4),
    ("16x16x32.f16", 8), ("16x16x16bf16.1k", 4), ("32x32x8bf16.1k", 4), ("16.f16", 16),
    ("16.bf16", 16), ("16.f16", 8), ("16.bf16", 8), ("col.f32.f32", 4), ("col.bf16", 4),
]  # fmt: skip
INTEGER_ROW = replace(
    MATRIX_INSTRUCTIONS["mfma_f32_16x16x16_f16"],
    name="mfma_i32_16x16x16_i8",
    intrinsic="llvm.amdgcn.mfma.i32.16x16x16i8",
    operand_type=INT8,
    sum_type=INT32,
    packed_in=INT32,
    fma_per_cu_clock={"gfx90a": 512},
)


@pytest.fixture
def insert_a_row():
    """At the top of the table, which moves every other row down."""
    before = dict(MATRIX_INSTRUCTIONS)

    def set_table(rows):
        MATRIX_INSTRUCTIONS.clear()
        MATRIX_INSTRUCTIONS.update(rows)

    yield lambda: set_table({INTEGER_ROW.name: INTEGER_ROW} | before)
    set_table(before)


def numbered(knobs):
    return knobs | {"instruction": NUMBERED_INSTRUCTIONS.index(knobs["instruction"])}


def test_each_number_means_the_instruction_that_it_meant(insert_a_row):
    insert_a_row()
    for name, (ending, width) in zip(NUMBERED_INSTRUCTIONS, RELEASED_ROWS, strict=True):
        assert MATRIX_INSTRUCTIONS[name].intrinsic.endswith(ending)
        assert MATRIX_INSTRUCTIONS[name].width == width


def test_the_search_sees_the_same_features(insert_a_row):
    task, gpu = models.main_task(models.gemm(32, 32, 32), "float16"), find_product("gfx942")
    before = Candidates(task, gpu).features()
    insert_a_row()
    np.testing.assert_equal(Candidates(task, gpu).features(), before)
    assert set(before["knob.instruction"]) == {0, 2, 3}


def write_as_released(path):
    """With numbers, and by another compiler. The trials count as measured, so that they teach."""
    with closing(sqlite3.connect(path)) as log, log:
        log.execute("update setups set compiler = 'released', key = 'released', measured = 1")
        query = "select id, strategy, knobs from trials where knobs like '%instruction%'"
        for trial, strategy, text in log.execute(query).fetchall():
            text = json.dumps(numbered(json.loads(text)), sort_keys=True, separators=(",", ":"))
            values = text, candidate_hash(strategy, text), trial
            log.execute("update trials set knobs = ?, candidate = ? where id = ?", values)


def test_numbers_in_a_log_and_in_schedules_are_understood(gfxtune, insert_a_row):
    model = models.gemm(256, 256, 256, "float16")
    path = models.saved(model, gfxtune.folder)
    gfxtune("tune", path, "--target", "mi300x", "--trials", 2, "--export", "bundle")
    (winner,) = gfxtune.json("show")["tasks"]
    assert winner["knobs"]["instruction"] in MATRIX_INSTRUCTIONS
    schedules = json.loads((gfxtune.folder / "bundle" / "schedules.json").read_text())
    assert schedules["tasks"][0]["knobs"] == winner["knobs"]
    schedules["tasks"][0]["knobs"] = numbered(winner["knobs"])
    (gfxtune.folder / "old.json").write_text(json.dumps(schedules))
    write_as_released(gfxtune.folder / "gfxtune.db")

    insert_a_row()
    candidates = Candidates(models.main_task(model), find_product("mi300x"))
    with open_log(gfxtune.folder / "gfxtune.db") as log:
        old = log.run(1)
        new = replace(old, setup=replace(old.setup, compiler="new"))
        (resumed,) = log.winners(old).values()
        hint = related_winners(log, new)[0]
        (lesson,) = lessons(log, replace(old, id=0), limit=1, trials_each=2)
    (rebuilt,) = read_schedules(gfxtune.folder / "old.json").winners.values()
    assert resumed.knobs == hint.knobs == rebuilt.knobs == winner["knobs"]
    for trial in (rebuilt, *lesson.trials):
        assert candidates.number_of(Candidate(trial.strategy, trial.knobs)) is not None


def emulated_with_the_integer_row(llvm_ir, a, b):
    """For a process of its own, since the emulator compiles its table only once."""
    runtime.AMD_MATRIX_INSTRUCTIONS.insert(0, INTEGER_ROW)
    d = Argument.output("d", np.zeros((4, 16, 4), np.int32))
    kernel = CpuKernel(llvm_ir, "k", ARCHITECTURES["gfx90a"])
    kernel.launch([Argument("a", a), Argument("b", b), d], np.arange(1), 64)
    return d.data


def test_a_row_with_integer_sums_compiles_and_is_emulated():
    source = """define amdgpu_kernel void @k(ptr addrspace(1) %a, ptr addrspace(1) %b,
    ptr addrspace(1) %d) {
entry:
  %lane = call i32 @llvm.amdgcn.workitem.id.x()
  %a.at = getelementptr i32, ptr addrspace(1) %a, i32 %lane
  %b.at = getelementptr i32, ptr addrspace(1) %b, i32 %lane
  %d.at = getelementptr <4 x i32>, ptr addrspace(1) %d, i32 %lane
  %left = load i32, ptr addrspace(1) %a.at
  %right = load i32, ptr addrspace(1) %b.at
  %sums = call <4 x i32> @gfx_matrix(i32 %left, i32 %right, <4 x i32> splat (i32 1000000001))
  store <4 x i32> %sums, ptr addrspace(1) %d.at, align 4
  ret void
}
"""
    machine = gpu_machine(TRIPLES["amd"], "gfx90a")
    llvm_ir = str(optimise(source + matrix_function(INTEGER_ROW), machine))
    assert "v_mfma_i32_16x16x16i8" in assembly_of(llvm_ir, "gfx90a")

    # By part, line and element, as the lanes hold them.
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 4, 16, 4), np.int8)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        sums = process.submit(emulated_with_the_integer_row, llvm_ir, a, b).result()
    product = np.einsum("pik,pjk->ij", a.astype(int), b.astype(int)) + 1000000001
    np.testing.assert_array_equal(sums, product.reshape(4, 4, 16).transpose(0, 2, 1))
