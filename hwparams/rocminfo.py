"""Reads the GPUs out of a saved `rocminfo` output."""

import re
from pathlib import Path

from hwparams.architectures import KIB
from hwparams.gpu import Gpu
from hwparams.products import UnknownGpuError
from hwparams.report import Report, profiles

MAX_FILE_BYTES = 8 << 20
_FIELDS = {
    "compute_units": (r"Compute\s*Unit", 1),
    "clock_mhz": (r"Max\s*Clock\s*Freq\.\s*\(MHz\)", 1),
    "wave_size": (r"Wavefront\s*Size", 1),
    "max_threads": (r"Workgroup\s*Max\s*Size", 1),
    "l2_bytes": ("L2", KIB),
    "l3_bytes": ("L3", KIB),
    "lds_bytes": (r"Segment:\s*GROUP\W*Size", KIB),
}


def read_ascii(path: Path) -> str:
    """The tools print only ASCII, so all else is a terminal's or an editor's addition."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UnknownGpuError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB: not a GPU's report")
    return re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", path.read_text("ascii", "ignore").replace("\0", ""))


def _report(arch: str, agent: str) -> Report:
    found = {name: re.search(rf"{label}:\s*(\d+)", agent) for name, (label, _) in _FIELDS.items()}
    values = {name: int(match[1]) * _FIELDS[name][1] for name, match in found.items() if match}
    if "compute_units" not in values:
        raise UnknownGpuError(f"the rocminfo output for {arch} ends before its compute units")
    name = re.search(r"Marketing\s*Name:(.*)", agent)
    is_apu = True if "AGENT_IS_APU" in agent else None
    return Report("rocminfo", arch, name[1].strip() if name else "", values, is_apu)


def read_rocminfo(path: Path) -> list[Gpu]:
    # An agent starts at its name. An ISA has a name too, but that belongs to the agent above.
    parts = re.split(r"^\W*Name:[ \t]*(?![ \t]|amdgcn)(\S*)", read_ascii(path), flags=re.M)
    agents = zip(parts[1::2], parts[2::2], strict=True)
    reports = [_report(name, agent) for name, agent in agents if name.startswith("gfx")]
    if not reports:
        raise UnknownGpuError(f"{path} lists no AMD GPU: save one with `rocminfo > {path.name}`")
    return list(profiles(reports).values())
