"""What the assembly of ResNet-50's first picks at batch 16 must look like."""

from functools import cache

import pytest

from benchmarks.assembly import Assembly, declared
from benchmarks.bank_conflicts import conflict_cycles, main_loop_conflicts
from hwparams.architectures import ARCHITECTURES
from hwparams.matrix import MATRIX_INSTRUCTIONS, instructions_of
from hwparams.products import find_product
from strategies.kernels.layouts import SwizzledLines
from strategies.kernels.matrix_engine import MatrixEngine
from strategies.tasks.index import as_index
from tests.kernels import compiled_choice
from tuner.compiler.pipeline import compile_candidate
from tuner.frontend.builtin import resnet
from tuner.frontend.pipeline import build_graph
from tuner.frontend.precision import lowered
from tuner.frontend.source import source_of

LAYERS = (
    "conv3x3_16x56x56_64to64_add_relu",
    "conv1x1_16x14x14_1024to256_add_relu",
    "conv3x3_16x7x7_512to512_add_relu",
)


@cache
def tasks(dtype):
    graph = build_graph(source_of(resnet()), {"input": (16, 3, 224, 224)})
    return {task.name: task for task in lowered(graph, dtype).tasks}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("gfx90a", None),
        ("gfx942", None),
        *((t, "float16") for t in ("gfx90a", "gfx942", "gfx1100", "gfx1201")),
    ],
)
def test_the_main_loop_keeps_the_matrix_cores_fed(target, dtype, layer, llvm_tools):
    _, compiled = compiled_choice(tasks(dtype)[layer], find_product(target))
    loops = []
    for kernel in compiled.kernels:
        assembly = Assembly(kernel.code)
        assert declared(kernel.code)["private_segment_fixed_size"] == 0
        assert not assembly.uses_scratch()
        assert assembly.unguarded_barriers() == 0
        if assembly.main_loop:
            loops.append(assembly.main_loop)
    (loop,) = loops
    assert set(loop.load_widths) <= {"dwordx4", "b128"}
    assert loop.covered == loop.matrix_instructions
    assert loop.other_vector_instructions <= 2 * loop.matrix_instructions


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("gfx90a", None, "v_pk_fma_f32"),
        ("gfx906", "float16", "v_dot2"),
        ("gfx1030", "float16", "v_dot2"),
        ("gfx803", None, "v_ma"),
    ],
)
def test_the_vector_alu_uses_its_fastest_multiply(target, dtype, instruction, llvm_tools):
    _, compiled = compiled_choice(tasks(dtype)[LAYERS[1]], find_product(target), "tiled")
    vector = [
        text for text in Assembly(compiled.kernels[0].code).instructions if text.startswith("v_")
    ]
    assert sum(text.startswith(instruction) for text in vector) > len(vector) / 4


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_most_multiply_adds_are_issued_in_pairs(target, llvm_tools):
    tile = {"thread_rows": 8, "thread_columns": 8}
    _, compiled = compiled_choice(tasks(None)[LAYERS[1]], find_product(target), "tiled", **tile)
    text = "\n".join(Assembly(compiled.kernels[0].code).instructions)
    assert text.count("v_dual_fmac") > text.count("v_fma")


def conflicts_with(row, arch, slices):
    knobs = {
        "instruction": row.name, "blocks_down": 1, "blocks_across": 2, "waves_down": 2,
        "waves_across": 2, "groups": 1, "slices": slices, "splits": 1, "buffers": 1, "prefetch": 1,
    }  # fmt: skip
    task = tasks(None if row.operand_type.bits == 32 else row.operand_type.name)[LAYERS[1]]
    (kernel,) = compile_candidate(task, find_product(arch.name), "matrix", knobs).kernels
    return main_loop_conflicts(Assembly(kernel.code), arch)


@pytest.mark.parametrize("slices", [1, 2, 4])
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_lds_reads_and_writes_are_free_of_bank_conflicts(target, slices, llvm_tools):
    arch = ARCHITECTURES[target]
    # Instructions that differ in nothing else have the same addresses.
    rows = {(row.size, row.operand_type.bits): row for row in instructions_of(arch)}
    assert {conflicts_with(row, arch, slices) for row in rows.values()} == {0}


def test_without_the_swizzle_the_conflicts_are_counted(monkeypatch, llvm_tools):
    monkeypatch.setattr(SwizzledLines, "_swizzle", lambda self, line: as_index(0))
    row, arch = MATRIX_INSTRUCTIONS["mfma_f32_16x16x16_f16"], ARCHITECTURES["gfx942"]
    # Lines of 128 bytes all start in one bank. Each of 6 reads has 8 groups, of 2 x 4 lines.
    assert conflicts_with(row, arch, slices=2) == 6 * 8 * 3


@pytest.mark.parametrize("slices", [1, 2, 4])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_the_bench_reads_lds_without_bank_conflicts(interleaved, slices):
    row, arch = MATRIX_INSTRUCTIONS["mma_f32_16x8x16_f16"], ARCHITECTURES["sm_90"]
    layout = MatrixEngine(arch, row.name, 2, 2, 1, 1, 1, slices, interleaved=interleaved).left
    # With `ldmatrix`, neighbouring lanes name neighbouring lines.
    places = [
        (lane % 16, lane // 16) if interleaved else row.line_and_part(lane) for lane in range(32)
    ]
    indices = [layout.index(as_index(line), as_index(chunk * 8)).offset for line, chunk in places]
    assert conflict_cycles(arch, [2 * index for index in indices], 16, reads=True) == 0
