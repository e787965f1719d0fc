"""Faults of TVM's AMD back end, each of which the compiler has to mend or avoid."""

import re
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from tvm import tirx
from tvm.tirx.script import builder as T

from benchmarks.assembly import Assembly, declared, run_tool
from hwparams.architectures import RELATIVES
from hwparams.matrix import MATRIX_INSTRUCTIONS
from hwparams.products import find_product
from hwparams.report import architecture_named
from strategies.interface import Footprint, Program
from strategies.kernels.builder import Lds, build_kernel
from strategies.tasks.index import as_index
from strategies.tasks.task import Buffer
from tests import models
from tests.kernels import FAMILIES, compiled_choice
from tuner.compiler import amdgpu
from tuner.compiler.llvm import assembly_of, gpu_machine, optimise
from tuner.compiler.pipeline import compile_candidate, compile_program
from tuner.emulator.machine import Argument, CpuKernel
from tuner.errors import TrialError
from tuner.workers import Pool

BUFFERS = {"out": Buffer("out", "float32", 1024)}
TILING = {
    "thread_rows": 4, "thread_columns": 4, "threads_down": 16, "threads_across": 16, "groups": 2,
    "slices": 2, "dot2": 0, "splits": 1, "buffers": 2, "prefetch": 1,
}  # fmt: skip


def convolution(target, dtype="float32", **knobs):
    task = models.main_task(models.conv([1, 64, 14, 14], [64, 64, 3, 3], dtype, pads=[1] * 4))
    return compile_candidate(task, find_product(target), "tiled", TILING | knobs).kernels[0]


def program(emit, lds_bytes=0):
    return Program((build_kernel("probe", BUFFERS, emit, Footprint(1, 128, lds_bytes, *[0] * 9)),))


def emitted(llvm_ir, target):
    machine = gpu_machine("amdgcn-amd-amdhsa", target)
    return amdgpu.link(
        machine.emit_object(optimise(re.sub(r"(?m)^target .*", "", llvm_ir), machine))
    )


@pytest.mark.parametrize("target", FAMILIES)
def test_no_barrier_is_reached_with_an_lds_store_in_flight(target, llvm_tools):
    assembly = Assembly(convolution(target).code)
    assert any(text.startswith("s_barrier") for text in assembly.instructions)
    assert assembly.unguarded_barriers() == 0


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1201"])
def test_without_the_fences_one_would_be(target, llvm_tools):
    bare = re.sub(r"(?m)^ *fence .*", "", convolution(target).llvm_ir)
    assert Assembly(emitted(bare, target)).unguarded_barriers() > 0


@pytest.mark.parametrize("target", FAMILIES)
def test_the_code_object_declares_what_is_launched(target, llvm_tools):
    binary, arch = convolution(target, "float16"), find_product(target).arch
    numbers = declared(binary.code)
    assert numbers["max_flat_workgroup_size"] == binary.threads == 512
    assert numbers["wavefront_size"] == arch.wave_size
    assert numbers["kernarg_segment_size"] == 8 * len(binary.args)
    assert (numbers["vgpr_count"], numbers["group_segment_fixed_size"]) == (
        binary.resources.registers,
        binary.resources.lds_bytes,
    )
    assert re.search(r"ABI Version: +3\n", run_tool("llvm-readelf", binary.code, "-h")), "version 5"
    assert "hf" not in run_tool("llvm-readelf", binary.code, "--symbols")


@pytest.mark.parametrize("target", ["gfx1100", "gfx1151"])
def test_no_upper_half_of_a_register_is_named(target, llvm_tools):
    def halves(code):
        return [text for text in Assembly(code).instructions if re.search(r"\bv\d+\.h\b", text)]

    binary = convolution(target, "float16")
    assert halves(binary.code) == []
    assert not re.search(r"\bv\d+\.[lh]\b", assembly_of(binary.llvm_ir, target))
    with_true16 = binary.llvm_ir.replace(
        '"target-cpu"', '"target-features"="+real-true16" "target-cpu"'
    )
    assert halves(emitted(with_true16, target))


@pytest.mark.parametrize("name", ["gfx90c", "gfx1010", "gfx1011", "gfx1012", *RELATIVES])
def test_what_the_tables_say_of_a_lesser_chip_is_what_llvm_says(name, llvm_tools):
    source = """define amdgpu_kernel void @k(ptr addrspace(1) %out, <2 x half> %a) {
      %sum = fadd <2 x half> %a, %a
      store <2 x half> %sum, ptr addrspace(1) %out
      ret void
    }"""
    arch, target = architecture_named(name), ["-triple=amdgcn", f"-mcpu={name}"]
    assert declared(emitted(source, name))["wavefront_size"] == arch.wave_size
    dot2 = b"v_dot2_f32_f16 v0, v1, v2, v3"
    assembler = subprocess.run(["llvm-mc-22", *target], input=dot2, capture_output=True)
    assert (assembler.returncode == 0) == arch.has_dot2


def test_vector_loads_carry_their_real_alignment():
    alignments = re.findall(
        r"load <4 x \w+>, ptr addrspace\(1\) \S+ align (\d+)", convolution("gfx803").llvm_ir
    )
    assert set(alignments) == {"16"}


def test_a_candidate_always_compiles_to_the_same_bytes():
    assert convolution("gfx942").code == convolution("gfx942").code


def test_shared_buffers_that_share_storage_are_refused():
    def emit(kernel):
        alias = T.decl_buffer((128,), "float32", data=kernel._lds.data, scope="shared", layout=None)
        T.buffer_store(alias, tirx.const(1, "float32"), [kernel.integer(kernel.thread)])
        kernel.store("out", kernel.integer(kernel.thread), alias[0], 1)

    with pytest.raises(TrialError) as refusal:
        compile_program(program(emit, 512), find_product("gfx942"))
    assert refusal.value.cause == "lds-cast"


def test_exactly_all_of_the_lds_may_be_used():
    def emit(kernel):
        window = Lds("float32", as_index(0))
        kernel.store_lds(window, kernel.thread * 128, tirx.const(1, "float32"), 1)
        kernel.barrier()
        kernel.store(
            "out", kernel.integer(kernel.thread), kernel.load_lds(window, kernel.thread, 1), 1
        )

    (binary,) = compile_program(program(emit, 65536), find_product("gfx942")).kernels
    assert binary.resources.lds_bytes == 65536
    with pytest.raises(TrialError, match=r"bytes of LDS: 67584 \(limit: 65536\)"):
        convolution("gfx942", slices=8)


def test_a_matrix_instruction_that_the_chip_lacks_never_reaches_llvm():
    task = models.main_task(models.gemm(64, 64, 64))
    choice, _ = compiled_choice(task, find_product("gfx942"), "matrix")
    with pytest.raises(
        TrialError, match=MATRIX_INSTRUCTIONS[choice.knobs["instruction"]].intrinsic
    ) as refusal:
        compile_candidate(task, find_product("gfx906"), "matrix", choice.knobs)
    assert refusal.value.cause == "matrix"


def test_llvm_killing_its_process_costs_only_that_candidate():
    task, gpu = models.main_task(models.gemm(64, 64, 64, "float16")), find_product("gfx906")
    mislabelled = replace(gpu, arch=replace(gpu.arch, name="gfx900"))
    choice, compiled = compiled_choice(task, gpu, "tiled", dot2=1)
    with closing(Pool(1, [])) as pool:
        with pytest.raises(TrialError, match="worker died") as crash:
            pool.call(compile_candidate, task, mislabelled, "tiled", choice.knobs, deadline_s=120)
        assert crash.value.cause == "crash"
        assert (
            pool.call(compile_candidate, task, gpu, "tiled", choice.knobs, deadline_s=120)
            == compiled
        )


@pytest.mark.parametrize(("target", "through_lds"), [("gfx803", 2), ("gfx942", 2), ("gfx1100", 0)])
def test_near_lanes_exchange_values_without_lds(target, through_lds, llvm_tools):
    gpu = find_product(target)
    masks = [1 << bit for bit in range(gpu.arch.wave_size.bit_length() - 1)]

    def emit(kernel):
        mine = kernel.bind(tirx.Cast("float32", kernel.integer(kernel.thread)))
        for row, mask in enumerate(masks):
            theirs = tirx.call_extern("float32", "gfx_shuffle_xor", mine, tirx.const(mask, "int32"))
            kernel.store("out", kernel.integer(kernel.thread + 128 * row), theirs, 1)

    (binary,) = compile_program(program(emit), gpu).kernels
    out = Argument.output("out", np.zeros((len(masks), 128), "f"))
    CpuKernel(binary.llvm_ir, "probe", gpu.arch).launch([out], np.arange(1), 128)
    np.testing.assert_array_equal(out.data, [np.arange(128) ^ mask for mask in masks])
    instructions = Assembly(binary.code).instructions
    assert sum(text.startswith("ds_") for text in instructions) == through_lds
    # The disassembler's reading of the controls, since the emulator has ours.
    controls = set(re.findall(r"quad_perm:\S+|row_(?!mask)\S+", "\n".join(instructions)))
    quads = {f"quad_perm:[{lanes}]" for lanes in ("1,0,3,2", "2,3,0,1", "3,2,1,0")}
    assert controls == quads | {"row_half_mirror", "row_ror:8"}


@pytest.mark.parametrize(("target", "preloads"), [("gfx942", True), ("gfx1100", False)])
def test_arguments_are_preloaded_where_a_chip_can(target, preloads):
    binary = convolution(target)
    lengths = re.findall(r"kernarg_preload_length (\d+)", assembly_of(binary.llvm_ir, target))
    assert lengths == [str(2 * len(binary.args))] * preloads
