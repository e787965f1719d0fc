import json
import re
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from hwparams.architectures import ARCHITECTURES
from hwparams.matrix import MATRIX_INSTRUCTIONS
from hwparams.products import find_product
from strategies.registry import STRATEGIES
from tests import models
from tests.kernels import compiled_choice
from tuner.checking import cpu_check
from tuner.emulator.machine import Argument, CpuKernel, require_written
from tuner.errors import TrialError

RECORDED = [
    json.loads(x) for x in (Path(__file__).parents[2] / "data/matrix-instructions.jsonl").open()
]
TYPES = {
    "f32": ("float", np.float32),
    "f16": ("half", np.float16),
    "bf16": ("i16", ml_dtypes.bfloat16),
}

# Each thread passes its element to another, through LDS.
REVERSE = """
@lds = addrspace(3) global [512 x i8] undef
define amdgpu_kernel void @k(ptr addrspace(1) %x, ptr addrspace(1) %out) {
entry:
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %source = getelementptr float, ptr addrspace(1) %x, i32 %thread
  %value = load float, ptr addrspace(1) %source, align 4
  %mine = getelementptr float, ptr addrspace(3) @lds, i32 %thread
  store float %value, ptr addrspace(3) %mine, align 4
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  %mirror = sub i32 127, %thread
  %theirs = getelementptr float, ptr addrspace(3) @lds, i32 %mirror
  %result = load float, ptr addrspace(3) %theirs, align 4
  %target = getelementptr float, ptr addrspace(1) %out, i32 %thread
  store float %result, ptr addrspace(1) %target, align 4
  ret void
}"""
BARRIER = "  call void @llvm.amdgcn.s.barrier()\n"


def reverse(llvm_ir, arch="gfx942", outputs=128, workgroups=1):
    x, out = np.arange(128, dtype="f"), Argument.output("out", np.zeros(outputs, "f"))
    CpuKernel(llvm_ir, "k", ARCHITECTURES[arch]).launch(
        [Argument("x", x), out], np.arange(workgroups), 128
    )
    require_written("out", out.written, "k")
    return out.data


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_threads_meet_at_a_barrier(arch):
    np.testing.assert_array_equal(reverse(REVERSE, arch), np.arange(128)[::-1])


@pytest.mark.parametrize(
    ("old", "new", "cause", "detail"),
    [
        ("%x, i32 %thread", "%x, i32 128", "out-of-bounds", "byte 512 of x"),
        ("%out, i32 %thread", "%out, i32 -1", "out-of-bounds", "byte -4 of out"),
        ("[512 x i8]", "[508 x i8]", "out-of-bounds", "byte 508 of LDS"),
        ("%source, align 4", "%source, align 16", "misaligned", "byte 4 of x"),
        (
            "  store float %value, ptr addrspace(3) %mine, align 4\n",
            "",
            "unwritten-lds",
            "byte 508",
        ),
        (BARRIER, "", "unwritten-lds", "byte 508"),
        ('  fence syncscope("workgroup") release\n', "", "missing-barrier", "byte 508"),
        (
            "  ret void",
            "  store float %value, ptr addrspace(3) %mine, align 4\n  ret void",
            "missing-barrier",
            "LDS",
        ),
        ("%out, i32 %thread", "%out, i32 5", "global-race", "second write to byte 20"),
        ("%out, i32 %thread", "%x, i32 %thread", "global-race", "write to an input"),
        (
            "  ret void",
            "  %early = icmp ult i32 %thread, 64\n  br i1 %early, label %wait, label %on\n"
            f"wait:\n{BARRIER}  br label %on\non:\n  ret void",
            "divergence",
            "only some threads",
        ),
        (BARRIER, "  call void @llvm.amdgcn.s.sleep(i32 1)\n", "emulation", "llvm.amdgcn.s.sleep"),
    ],
)
def test_a_planted_fault_is_found(old, new, cause, detail):
    assert old in REVERSE
    with pytest.raises(TrialError, match=detail) as fault:
        reverse(REVERSE.replace(old, new))
    assert fault.value.cause == cause


def test_an_unwritten_output_is_found():
    with pytest.raises(TrialError, match="2 elements of out unwritten, first element 128"):
        reverse(REVERSE, outputs=130)


def test_workgroups_may_not_write_the_same_element():
    with pytest.raises(TrialError, match=r"workgroup 1.*second write"):
        reverse(REVERSE, workgroups=2)


@pytest.mark.parametrize(
    "instruction",
    [
        "%r = call i32 @getpid()",
        'call void asm sideeffect "nop", ""()',
        "%r = alloca i32, addrspace(5)",
        "%r = load i32, ptr null",
        "%r = atomicrmw add ptr addrspace(1) %out, i32 1 monotonic",
        "%r = ptrtoint ptr @getpid to i64",
    ],
)
def test_a_kernel_can_do_nothing_on_the_host_but_compute(instruction):
    with pytest.raises(TrialError, match=r"the CPU cannot run (`|the intrinsic)"):
        reverse(
            "declare i32 @getpid()\n"
            + REVERSE.replace("  ret void", f"  {instruction}\n  ret void")
        )


def matrix_product(row, arch, a, b, c):
    element, dtype = TYPES[row["operand_dtype"]]
    if (row["arch"], row["operand_dtype"]) == ("gfx950", "bf16"):
        element = "bfloat"
    arrays = {"a": np.array(a, dtype), "b": np.array(b, dtype), "c": np.array(c, "f")}
    operand = f"<{len(a[0])} x {element}>" if len(a[0]) > 1 else element
    types = {"a": operand, "b": operand, "c": (sums := f"<{len(c[0])} x float>"), "d": sums}
    lines = [
        f"%{n}.at = getelementptr {t}, ptr addrspace(1) %{n}, i32 %lane" for n, t in types.items()
    ]
    lines += [f"%{n}.value = load {types[n]}, ptr addrspace(1) %{n}.at, align 2" for n in "abc"]
    arguments = ", ".join(f"{types[n]} %{n}.value" for n in "abc") + ", i32 0" * 3 * (
        "mfma" in row["intrinsic"]
    )
    parameters = ", ".join(f"ptr addrspace(1) %{n}" for n in types)
    llvm_ir = f"""define amdgpu_kernel void @k({parameters}) {{
entry:
  %lane = call i32 @llvm.amdgcn.workitem.id.x()
  {chr(10).join(lines)}
  %result = call {sums} @{row["intrinsic"]}({arguments})
  store {sums} %result, ptr addrspace(1) %d.at, align 4
  ret void
}}"""
    d = Argument.output("d", np.zeros_like(arrays["c"]))
    inputs = [Argument(name, array) for name, array in arrays.items()]
    CpuKernel(llvm_ir, "k", ARCHITECTURES[arch]).launch([*inputs, d], np.arange(1), len(a))
    return d.data


@pytest.mark.parametrize("row", RECORDED, ids=lambda row: f"{row['arch']}-{row['intrinsic']}")
def test_matrix_instructions_reproduce_the_recorded_results(row):
    np.testing.assert_array_equal(
        matrix_product(row, row["arch"], row["a"], row["b"], row["c"]), row["d"]
    )


def test_only_recorded_instructions_are_in_the_table():
    listed = {
        (row.intrinsic, row.width)
        for row in MATRIX_INSTRUCTIONS.values()
        if "amdgcn" in row.intrinsic
    }
    assert listed == {(row["intrinsic"], len(row["a"][0])) for row in RECORDED}


@pytest.mark.parametrize(("arch", "expected"), [("gfx90a", 0), ("gfx942", 16 * 2**-20)])
def test_gfx90a_flushes_sixteen_bit_subnormals(arch, expected):
    row = next(row for row in RECORDED if row["intrinsic"].endswith("16x16x16f16"))
    result = matrix_product(
        row, arch, np.full((64, 4), 2**-20), np.ones((64, 4)), np.zeros((64, 4))
    )
    np.testing.assert_array_equal(result, np.full((64, 4), expected))


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(
    ("strategy", "knobs"), [("tiled", {"splits": 2}), ("winograd", {"tile": 2, "fused": 0})]
)
def test_a_candidate_is_checked_whole_or_by_sample(strategy, knobs, sampled, monkeypatch):
    monkeypatch.setattr(cpu_check, "WHOLE_GRID_FLOPS", 0 if sampled else 10**12)
    task = models.main_task(models.conv([2, 32, 30, 30], [40, 32, 3, 3], pads=[1] * 4))
    gpu = find_product("mi300x")
    choice, compiled = compiled_choice(task, gpu, strategy, **knobs)
    weights, (first, *others) = (
        STRATEGIES[strategy].weights(task, gpu, choice.knobs),
        compiled.kernels,
    )

    def check(**changes):
        changed = replace(compiled, kernels=(replace(first, **changes), *others))
        cpu_check.check_on_cpu(task, weights, changed, gpu.arch)

    check()
    with pytest.raises(TrialError, match="unwritten"):
        check(workgroups=first.workgroups - 1)
    with pytest.raises(TrialError, match="elements are wrong"):
        negated = r"%x.\2 = fneg \1 %\2\n store \1 %x.\2, ptr addrspace(1)"
        check(
            llvm_ir=re.sub(
                r"store (<4 x float>) %(\S+), ptr addrspace\(1\)", negated, first.llvm_ir
            )
        )


# Thread t loads element t + 1 of x, through a descriptor of all but its last 8 bytes.
SHIFTED = """
define amdgpu_kernel void @k(ptr addrspace(1) %x, ptr addrspace(1) %out) {
entry:
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %base = getelementptr float, ptr addrspace(1) %x, i32 1
  %descriptor = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1(
      ptr addrspace(1) %base, i16 0, i64 500, i32 159744)
  %offset = mul i32 %thread, 4
  %value = call float @llvm.amdgcn.raw.ptr.buffer.load.f32(
      ptr addrspace(8) %descriptor, i32 %offset, i32 0, i32 0)
  %target = getelementptr float, ptr addrspace(1) %out, i32 %thread
  store float %value, ptr addrspace(1) %target, align 4
  ret void
}"""


def test_a_buffer_load_reads_zeros_outside_its_range():
    np.testing.assert_array_equal(reverse(SHIFTED), [*range(1, 126), 0, 0, 0])


@pytest.mark.parametrize(
    ("old", "new", "arch", "detail"),
    [
        ("i64 500", "i64 512", "gfx942", "byte 512 of x, outside it"),
        ("i64 500", "i64 502", "gfx942", "across the end of its range"),
        ("%thread, 4", "%thread, 2", "gfx942", "misaligned"),
        ("%offset, i32 0", "%offset, i32 4", "gfx942", "a second offset"),
        ("i16 0", "i16 4", "gfx942", "not of plain bytes"),
        ("i64 500", "i64 500", "gfx1100", "not of plain bytes on gfx1100"),
    ],
)
def test_a_buffer_load_on_which_chips_may_differ_is_a_fault(old, new, arch, detail):
    assert old in SHIFTED
    with pytest.raises(TrialError, match=detail):
        reverse(SHIFTED.replace(old, new), arch)
