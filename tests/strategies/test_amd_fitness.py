"""What the assembly of ResNet-50's first picks at batch 16 must look like."""

from collections import Counter
from functools import cache

import pytest

from benchmarks.assembly import Assembly, declared
from hwparams.architectures import ARCHITECTURES
from hwparams.matrix import MATRIX_INSTRUCTIONS
from hwparams.products import find_product
from strategies.kernels.matrix_engine import MatrixEngine
from strategies.tasks.index import as_index
from tests.kernels import compiled_choice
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


def cycles(lanes, row):
    """The sets of lanes whose 16-byte reads LDS serves together, as documented for each."""
    width = 16 if "gfx950" in row.fma_per_cu_clock and len(row.fma_per_cu_clock) == 1 else 8
    yield from (range(first, first + width) for first in range(0, lanes, width))
    if lanes == 64 and width == 8:
        for half in (0, 32):
            for a, b in ((0, 20), (4, 16), (8, 28), (12, 24)):
                yield [half + start + n for start in (a, b) for n in range(4)]


@pytest.mark.parametrize("slices", [1, 2, 4])
@pytest.mark.parametrize("name", MATRIX_INSTRUCTIONS)
def test_lds_reads_and_writes_are_free_of_bank_conflicts(name, slices):
    row = MATRIX_INSTRUCTIONS[name]
    arch = ARCHITECTURES[next(iter(row.fma_per_cu_clock))]
    layout = MatrixEngine(arch, name, 2, 2, 1, 1, 1, slices).left
    banks, chunks = arch.lds_bytes_per_clock // 16, layout.depth // layout.chunk

    def conflicts(places):
        addresses = {
            layout.index(as_index(line), as_index(chunk * layout.chunk)).offset
            for line, chunk in places
        }
        return max(Counter(address // layout.chunk % banks for address in addresses).values())

    for first in range(0, chunks, 1 if row.repeats else row.parts):
        for lanes in cycles(row.wave_size, row):
            places = map(row.line_and_part, lanes)
            assert conflicts((line, first + part * (not row.repeats)) for line, part in places) == 1
    for first in range(0, layout.outer * chunks, banks):
        assert conflicts(divmod(slot, chunks) for slot in range(first, first + banks)) == 1
