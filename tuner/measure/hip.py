"""The HIP adapter, for ROCm 5.7 and later."""

import ctypes
import os
import re
from ctypes import c_int, c_void_p
from pathlib import Path

from hwparams.report import Report
from tuner.measure.driver import FUNCTIONS, Driver, DriverError, Functions

_SONAMES = [f"libamdhip64.so{version}" for version in (".7", ".6", ".5", "")]
# hipDeviceAttribute_t, unchanged since ROCm 5.0.
_ATTRIBUTES = {
    "lds_bytes": 74,
    "registers_per_block": 71,
    "max_threads": 56,
    "wave_size": 87,
    "compute_units": 63,
    "clock_mhz": 5,
    "l2_bytes": 19,
}
_INTEGRATED = 16
# The gfx name is only in hipDeviceProp_t. The plain symbol fills the old layout in every release.
_ARCH_NAME_OFFSETS = {"hipGetDevicePropertiesR0600": 1160, "hipGetDeviceProperties": 396}
_MAPPED, _COHERENT = 0x2, 0x40000000


def loaded_libraries() -> list[str]:
    """The copies of HIP in this process. Two would share neither memory nor streams."""
    return sorted(
        set(re.findall(r"/.*/libamdhip64[\w.-]*$", Path("/proc/self/maps").read_text(), re.M))
    )


def _open_library() -> ctypes.CDLL:
    root = Path(os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm")
    installed = loaded_libraries()  # such as PyTorch's
    installed += [str(path) for name in _SONAMES if (path := root / "lib" / name).exists()]
    reason = f"libamdhip64 is neither in {root / 'lib'} nor on the library path"
    for name in installed[:1] or _SONAMES:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            reason = str(error) if installed else reason
    raise DriverError(f"the HIP library cannot be loaded: {reason}")


class Hip(Driver):
    coherent_pinned_flags = _MAPPED | _COHERENT

    def __init__(self) -> None:
        library = _open_library()
        properties = next(
            (s for s in _ARCH_NAME_OFFSETS if hasattr(library, s)), "hipGetDeviceProperties"
        )
        self._arch_name_offset = _ARCH_NAME_OFFSETS[properties]
        own: Functions = {
            "properties": (properties, [c_void_p, c_int]),
            "select": ("hipSetDevice", [c_int]),
        }
        super().__init__(library, {name: (row[0], row[2]) for name, row in FUNCTIONS.items()} | own)

    def report(self, index: int) -> Report:
        properties = ctypes.create_string_buffer(4096)
        self.call("properties", properties, index)
        name, arch = (
            properties.raw[start : start + 256].partition(b"\0")[0].decode(errors="replace")
            for start in (0, self._arch_name_offset)
        )
        values = self.numbers(_ATTRIBUTES, index)
        # On RDNA, HIP counts workgroup processors, of two compute units each.
        if arch.startswith("gfx1") and os.environ.get("GPU_ENABLE_WGP_MODE") != "0":
            values["compute_units"] *= 2
        # Some releases call every GPU discrete; the table then decides.
        integrated = True if self.number("attribute", _INTEGRATED, index) else None
        return Report("hip", arch, name, values, integrated)

    def select(self, index: int) -> None:
        self.call("select", index)
