"""Reads the GPUs out of the kernel driver's topology in sysfs, which needs no ROCm."""

import re
from pathlib import Path

from hwparams.architectures import KIB
from hwparams.gpu import Gpu
from hwparams.products import UnknownGpuError
from hwparams.report import Report, profiles
from hwparams.rocminfo import read_ascii

TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")

# Kernels before 5.15 do not give the gfx version: these are the PCI ids of the chips of that time.
_OLD_DEVICES = {
    "gfx803": (range(0x67C0, 0x6800), range(0x6980, 0x69A0), range(0x7300, 0x7310), [0x6FDF]),
    "gfx900": (range(0x6860, 0x6880),),
    "gfx906": (range(0x66A0, 0x66B0),),
    "gfx908": (range(0x7388, 0x7391),),
    "gfx90a": (range(0x7408, 0x7411),),
    "gfx1030": (range(0x73A0, 0x73C0),),
}


def _arch(properties: dict[str, int], path: Path) -> str:
    if version := properties.get("gfx_target_version"):
        return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    device = properties.get("device_id", 0)
    for arch, ranges in _OLD_DEVICES.items():
        if any(device in ids for ids in ranges):
            return arch
    raise UnknownGpuError(f"{path} has no gfx_target_version, and device {device:#x} is unknown")


def _properties(path: Path) -> dict[str, int]:
    properties = {k: int(v) for k, v in re.findall(r"([a-z]\w*)[ \t]+(\d+)\b", read_ascii(path))}
    if "simd_count" not in properties or "simd_per_cu" not in properties:
        raise UnknownGpuError(f"{path} is not the whole properties file of a KFD node")
    return properties


def _report(properties: dict[str, int], path: Path) -> Report:
    values = {
        "compute_units": properties["simd_count"] // max(properties["simd_per_cu"], 1),
        "clock_mhz": properties.get("max_engine_clk_fcompute", 0),
        "wave_size": properties.get("wave_front_size", 0),
        "lds_bytes": properties.get("lds_size_in_kb", 0) * KIB,
    }
    shares_a_node = True if properties.get("cpu_cores_count") else None
    return Report("kfd", _arch(properties, path), "", values, shares_a_node)


def read_kfd(path: Path = TOPOLOGY) -> list[Gpu]:
    """From one node's `properties` file, or from a folder with such files below it."""
    patterns = (
        "*properties",
        "[0-9]*/properties",
        "nodes/*/properties",
        "topology/nodes/*/properties",
    )
    files = [path] if path.is_file() else [file for p in patterns for file in path.glob(p)]
    files = [file for file in files if file.name != "system_properties"]
    if not files:
        raise UnknownGpuError(f"{path} holds no KFD node: expected files such as 1/properties")
    nodes = {
        file: _properties(file) for file in sorted(files, key=lambda f: (len(f.parent.name), f))
    }
    reports = [_report(node, file) for file, node in nodes.items() if node["simd_count"]]
    return list(profiles(reports).values())
