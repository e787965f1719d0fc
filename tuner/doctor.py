"""Looks for what keeps an AMD GPU from working, or from being timed well. Only ever reads."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from gfxtune_runtime.devices import driver_of
from gfxtune_runtime.driver import DriverError
from tuner.errors import GfxtuneError
from tuner.measure.devices import find_devices
from tuner.workers import Pool

STALL_MS = 2
_WAITS = 200
_DEADLINE_S = 30
_VISIBILITY = (
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)


@dataclass(frozen=True)
class Finding:
    check: str
    severity: str
    """An error keeps the GPU from being used; a warning may spoil timings or hang it."""
    message: str
    fix: str


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _kfd(root: Path) -> Iterator[Finding]:
    # Under WSL2 the GPU is Windows's, behind /dev/dxg.
    nodes = [name for name in ("kfd", "dxg") if (root / "dev" / name).exists()]
    if not nodes:
        fix = "load the amdgpu module; in a container, pass --device /dev/kfd --device /dev/dri"
        yield Finding("kfd", "error", "/dev/kfd does not exist, nor does WSL2's /dev/dxg", fix)
    elif not os.access(root / "dev" / nodes[0], os.R_OK | os.W_OK):
        fix = "sudo usermod -aG render,video $USER, then log in again"
        yield Finding("kfd", "error", f"this user may not open /dev/{nodes[0]}", fix)


def _variables(root: Path, visible: int) -> Iterator[Finding]:
    nodes = (root / "sys/class/kfd/kfd/topology/nodes").glob("*/properties")
    present = sum(bool(re.search(r"^simd_count [1-9]", _text(node), re.M)) for node in nodes)
    for name, value in sorted(os.environ.items()):
        # HIP takes an empty value as unset, and ROCr as hiding everything.
        hides = name in _VISIBILITY and (value or name.startswith("ROCR"))
        if hides and (not visible or visible < present):
            message = f"{name}={value} is set, and HIP sees {visible} of the {present} GPUs here"
            fix = f"unset {name}; HIP's variable counts only among the GPUs that ROCr's leaves"
            yield Finding("visible-devices", "warning" if visible else "error", message, fix)
        if name.startswith("HSA_OVERRIDE_GFX_VERSION"):
            message = (
                f"{name}={value} makes the GPU pass for another, whose kernels may be wrong on it"
            )
            yield Finding(
                "gfx-override", "warning", message, f"unset {name}, if ROCm runs without it"
            )


def _kernel_settings(root: Path) -> Iterator[Finding]:
    groups = (root / "sys/bus/pci/drivers/amdgpu").glob("*/iommu_group/type")
    modes = {_text(group) for group in groups}
    has_iommu = any((root / "sys/class/iommu").glob("*"))
    passes_through = re.search(r"\biommu(=pt|\.passthrough=1)\b", _text(root / "proc/cmdline"))
    if has_iommu and not passes_through and modes != {"identity"}:
        message = "the IOMMU is on without iommu=pt, which can hang or slow a GPU's copies"
        yield Finding("iommu", "warning", message, "add iommu=pt to the kernel's command line")
    if _text(root / "sys/module/amdgpu/parameters/cwsr_enable") == "0":
        message = (
            "wave save/restore is off, so a long kernel cannot be pre-empted and may reset the GPU"
        )
        fix = "remove amdgpu.cwsr_enable=0 from the kernel's command line and /etc/modprobe.d"
        yield Finding("cwsr", "warning", message, fix)


def _other_processes(root: Path) -> Iterator[Finding]:
    pids = [entry.name for entry in (root / "sys/class/kfd/kfd/proc").glob("[0-9]*")]
    others = [
        f"{pid} ({_text(root / 'proc' / pid / 'comm') or 'unknown'})"
        for pid in pids
        if int(pid) != os.getpid()
    ]
    if others:
        message = (
            f"other processes use a GPU, and will disturb timings: {', '.join(sorted(others))}"
        )
        yield Finding(
            "other-process", "warning", message, "stop them, or choose a free GPU with --device"
        )


def _count_gpus() -> int:
    return len(driver_of("hip").reports())


def _load_library() -> None:
    driver_of("hip")


def _longest_wait_ms() -> float:
    """The slowest of many blocking waits for a copy that takes microseconds."""
    with closing(find_devices(None)[0].open()) as stream:
        copy = stream.download(stream.pinned(4096), stream.allocate(4096))
        waits_ms = []
        for _ in range(_WAITS):
            copy()
            started = time.perf_counter()
            stream.driver.call("synchronize", stream.handle)
            waits_ms.append((time.perf_counter() - started) * 1e3)
    # The first wait pays for setting up, and the operating system may cause one more.
    return sorted(waits_ms[1:])[-2]


def _through_hip() -> tuple[int, list[Finding]]:
    """In a worker, since a broken set-up can abort or hang."""
    with closing(Pool(1, [])) as pool:
        try:
            pool.call(_load_library, deadline_s=_DEADLINE_S)
        except DriverError as error:
            fix = (
                "install ROCm 5.7 or later (its HIP runtime is enough) on the system or in this"
                " Python environment, or set ROCM_PATH to it"
            )
            return 0, [Finding("hip-library", "error", str(error), fix)]
        except GfxtuneError as error:
            return 0, [Finding("hip-library", "error", str(error), "reinstall ROCm")]
        try:
            visible = pool.call(_count_gpus, deadline_s=_DEADLINE_S)
            wait_ms = pool.call(_longest_wait_ms, deadline_s=_DEADLINE_S)
        except GfxtuneError as error:
            fix = "mend the other errors first; then see whether `rocminfo` lists the GPU"
            return 0, [Finding("device", "error", str(error), fix)]
    if wait_ms < STALL_MS:
        return visible, []
    message = f"a blocking wait for an idle GPU took {wait_ms:.1f} ms"
    fix = "gfxtune does not use such waits; for other programs, try HSA_ENABLE_INTERRUPT=0"
    return visible, [Finding("host-wait", "warning", message, fix)]


def examine(root: Path = Path("/")) -> list[Finding]:
    """`root` is where dev, proc and sys are."""
    # Before our own worker becomes a process on the GPU.
    findings = [*_kfd(root), *_kernel_settings(root), *_other_processes(root)]
    visible, of_hip = _through_hip()
    return [*of_hip, *_variables(root, visible), *findings]
