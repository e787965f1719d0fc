"""Each repair must notice when the text that it goes by changes."""

import re

import pytest

from hwparams.products import find_product
from strategies.registry import STRATEGIES
from tests import models
from tests.tuner.compiler.test_toolchain import TILING
from tuner.compiler import amdgpu, lowering, nvptx
from tuner.compiler.repairs import RepairError

TARGETS = {"gfx942": amdgpu, "h100": nvptx}
ENTRY = r"(?m)^entry:\n"


@pytest.fixture(scope="module", params=TARGETS)
def generated(request):
    """A kernel with registers, LDS and vectors, its chip, and TVM's text for it."""
    gpu = find_product(request.param)
    task = models.main_task(models.gemm(70, 100, 72))
    (kernel,) = STRATEGIES["tiled"].build(task, gpu, TILING).kernels
    module = lowering._device_function(kernel, gpu.arch)
    return TARGETS[request.param], kernel, gpu.arch, lowering._generated(module, gpu.arch)


@pytest.mark.parametrize(
    ("repair", "pattern", "changed"),
    [
        ("the kernel", r"_kernel\(", "_entry("),
        ("the parameters", " noalias %", " noalias readonly %"),
        ("the declarations", r"(?m)^(declare .*@llvm\.fmuladd.*\))", r"\1 nounwind"),
        ("the metadata", "!tbaa", "!alias.scope"),
        ("the assumptions", ENTRY, "entry:\n  call void @llvm.assume.i1(i1 true)\n"),
        ("the overflow flags", ENTRY, "entry:\n  %big = mul nuw nsw i64 3, 5\n"),
        ("the register arrays", r"(alloca [^,]*),", r"\1, i64 4,"),
        ("the alignment of vectors", "= load <", "= load volatile <"),
        ("the alignment of vectors", r"(store <.*), align \d+", r"\1"),
        ("the addresses", "getelementptr inbounds", "getelementptr inbounds nuw"),
        ("the constants in addresses", "add nsw i32", "add nuw nsw i32"),
        ("the name of LDS", r"addrspace\(3\) global", "addrspace(3) externally_initialized global"),
        ("the range of an id", r"(workgroup\.id|ctaid)\.x", r"\1.y"),
        ("the range of an id", r"(workitem\.id|tid)\.x", r"\1.y"),
    ],
)
def test_a_change_of_tvms_text_stops_the_build(generated, repair, pattern, changed, monkeypatch):
    assembler, kernel, arch, text = generated
    text, changes = re.subn(pattern, changed, text)
    assert changes
    monkeypatch.setattr(lowering, "_generated", lambda module, arch: text)
    with pytest.raises(RepairError, match=f"cannot repair {repair},"):
        assembler.assemble(kernel, arch)


@pytest.mark.parametrize("generated", ["h100"], indirect=True)
def test_a_change_of_the_launch_bounds_in_ptx_stops_the_build(generated, monkeypatch):
    _, kernel, arch, _ = generated
    monkeypatch.setattr(nvptx, "_ptx", lambda kernel, lowered, arch: ".reqntid 512")
    monkeypatch.setattr(nvptx, "_ptxas", lambda ptx, arch: (b"", "8 bytes spill stores"))
    with pytest.raises(RepairError, match="cannot repair the launch bounds"):
        nvptx.assemble(kernel, arch)
