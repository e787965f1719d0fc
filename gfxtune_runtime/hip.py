"""The HIP adapter, for ROCm 5.7 and later."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_int, c_void_p
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from gfxtune_runtime.driver import FUNCTIONS, Driver, DriverError, Functions, Report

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
_COHERENT = 0x40000000
_DISABLE_SYSTEM_FENCE = 0x20000000


def loaded_libraries() -> list[str]:
    """The copies of HIP in this process. Two would share neither memory nor streams."""
    return sorted(
        set(re.findall(r"/.*/libamdhip64[\w.-]*$", Path("/proc/self/maps").read_text(), re.M))
    )


def _copies_in(folder: Path) -> list[str]:
    return [str(folder / name) for name in _SONAMES if (folder / name).exists()]


def _installed_copies(root: Path) -> Iterator[str]:
    """In order of preference."""
    yield from loaded_libraries()  # such as PyTorch's
    yield from _copies_in(root / "lib")
    # ROCm from pip. It raises UnboundLocalError if the package that holds HIP is missing.
    with suppress(ImportError, OSError, UnboundLocalError):
        yield from map(str, import_module("rocm_sdk").find_libraries("amdhip64"))
    # Found without an import, which for PyTorch takes seconds.
    for package in filter(None, map(find_spec, ("_rocm_sdk_core", "torch"))):
        for folder in package.submodule_search_locations or ():
            yield from _copies_in(Path(folder, "lib"))


def _open_library() -> ctypes.CDLL:
    root = Path(os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm")
    installed = next(_installed_copies(root), None)
    reason = (
        f"libamdhip64 is not in {root / 'lib'}, in this Python's ROCm or PyTorch packages,"
        " or on the library path"
    )
    for name in [installed] if installed else _SONAMES:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            reason = str(error) if installed else reason
    raise DriverError(f"the HIP library cannot be loaded: {reason}")


class Hip(Driver):
    pinned_flags = _COHERENT
    # By default each record writes L2 back and invalidates it, which would undo a warm-up.
    timing_event_flags = _DISABLE_SYSTEM_FENCE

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
        shared = {name: (symbol, types) for name, (symbol, _, types) in FUNCTIONS.items()}
        super().__init__(library, shared | own)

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
