import random
import re
import subprocess

import pytest

from hwparams.architectures import ARCHITECTURES
from hwparams.occupancy import (
    ceil_div,
    register_limit,
    resident_workgroups,
    waves_by_registers,
    workgroups_by_size,
)

AMD = [arch for arch in ARCHITECTURES.values() if arch.vendor == "amd"]


def occupancy(arch, threads, registers, lds_bytes, scalars):
    """Waves on the fullest SIMD, which is the figure that LLVM reports."""
    waves = workgroups_by_size(arch, threads, lds_bytes) * ceil_div(threads, arch.wave_size)
    return min(
        ceil_div(waves, arch.simds_per_processor), waves_by_registers(arch, registers, scalars)
    )


def kernel(number, threads, vectors, scalars, lds_bytes, accumulators):
    clobbers = f"~{{v{vectors - 1}}},~{{s{scalars - 1}}}" + f",~{{a{accumulators - 1}}}" * bool(
        accumulators
    )
    return f"""
@lds{number} = addrspace(3) global [{lds_bytes} x i8] undef
define amdgpu_kernel void @k{number}() "amdgpu-flat-work-group-size"="{threads},{threads}" {{
  store volatile i8 1, ptr addrspace(3) @lds{number}
  call void asm sideeffect "", "{clobbers}"()
  ret void
}}"""


@pytest.mark.parametrize("arch", AMD, ids=lambda arch: arch.name)
def test_occupancy_is_llvms(arch, llvm_tools):
    draw, cases = random.Random(arch.name), []
    for _ in range(250):
        threads = arch.wave_size * draw.choice([1, 2, 3, 4, 6, 8, 12, 16])
        limit = int(register_limit(arch, threads))
        vectors = draw.randint(4, min(limit, draw.choice([32, 100, 256])))
        room = limit - vectors - 4 if arch.max_registers > 256 else limit * (arch.name == "gfx908")
        lds_bytes = draw.choice([4, 512 * draw.randint(1, 16), draw.randint(1, arch.lds_bytes)])
        cases.append(
            (
                threads,
                vectors,
                draw.randint(16, 96),
                lds_bytes,
                draw.randint(0, min(max(room, 0), 256)),
            )
        )
    source = "\n".join(kernel(number, *case) for number, case in enumerate(cases))
    command = ["llc-22", "-mtriple=amdgcn-amd-amdhsa", f"-mcpu={arch.name}"]
    assembly = subprocess.run(
        command, input=source, text=True, capture_output=True, check=True
    ).stdout

    def figures(pattern):
        return [int(value) for value in re.findall(pattern + r": +(\d+)", assembly)]

    used = zip(cases, figures(r"\.vgpr_count"), figures(r"\.sgpr_count"), strict=True)
    ours = [occupancy(arch, case[0], vectors, case[3], scalars) for case, vectors, scalars in used]
    assert ours == figures("; Occupancy")


def test_a_workgroup_must_fit_whole():
    arch = ARCHITECTURES["gfx906"]
    assert resident_workgroups(arch, 1024, 64, 0) == 1
    assert resident_workgroups(arch, 1024, 65, 0) == 0
    assert register_limit(arch, 1024) == 64
