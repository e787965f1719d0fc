"""Finds the GPUs that `--device` means."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from hwparams.gpu import Gpu
from hwparams.products import UnknownGpuError
from hwparams.report import default_index, profile, profiles
from tuner.errors import InputError
from tuner.measure.cuda import Cuda
from tuner.measure.driver import Driver, DriverError
from tuner.measure.hip import Hip
from tuner.measure.stream import Stream


@dataclass(frozen=True)
class Device:
    backend: str
    index: int
    gpu: Gpu
    bus: str
    """Its PCI address, which stays the same whatever devices a process is shown."""
    gfx_override: str
    """Any HSA_OVERRIDE_GFX_VERSION, with which it passes for another."""

    def __str__(self) -> str:
        return f"{self.backend}:{self.index}"

    def open(self) -> Stream:
        driver = driver_of(self.backend)
        driver.call("init", 0)
        return Stream(driver, self.index)


class NoDeviceError(InputError):
    """There is no GPU to run on."""


@cache
def driver_of(backend: str) -> Driver:
    return Cuda() if backend == "cuda" else Hip()


def _attached(backend: str, wanted: int | None) -> dict[int, Gpu]:
    vendor = "NVIDIA" if backend == "cuda" else "AMD"
    try:
        reports = driver_of(backend).reports()
        if wanted is not None and wanted < len(reports):
            return {wanted: profile(reports[wanted])}
        gpus = profiles(reports)
    except (DriverError, UnknownGpuError) as error:
        raise NoDeviceError(f"no usable {vendor} GPU: {error}") from error
    if not gpus:
        raise NoDeviceError(f"no usable {vendor} GPU: the driver lists none")
    return gpus


def devices_of(backend: str, wanted: int | None = None) -> list[Device]:
    """The supported ones, or only that with the index `wanted` if there is one. At least one, or
    NoDeviceError says why there is none."""
    overrides = (v for name, v in os.environ.items() if name.startswith("HSA_OVERRIDE_GFX_VERSION"))
    override = ",".join(sorted(overrides))
    return [
        Device(backend, index, gpu, driver_of(backend).text("bus", index), override)
        for index, gpu in _attached(backend, wanted).items()
    ]


def parse_device(spec: str | None, backend: str = "hip") -> tuple[str, str]:
    """[hip:|cuda:][N|all] as its backend, and the rest."""
    parsed = re.fullmatch(r"(?:(hip|cuda):?)?(all|[0-9]{0,4})", (spec or "").strip().lower())
    if not parsed:
        raise InputError(f"the device {spec!r} is not of the form N, hip:N, cuda:N or all")
    return parsed[1] or backend, parsed[2]


def choose_devices(which: str, devices: Sequence[Device]) -> list[Device]:
    """By number; by default the first discrete GPU; for "all", that and its twins."""
    if not which.isdecimal():
        first = devices[default_index([device.gpu for device in devices])]
        twins = [d for d in devices if (d.gpu, d.gfx_override) == (first.gpu, first.gfx_override)]
        return twins if which else [first]
    chosen = [device for device in devices if device.index == int(which)]
    if not chosen:
        listed = ", ".join(f"{device} ({device.gpu.name})" for device in devices)
        raise NoDeviceError(f"there is no device {devices[0].backend}:{which}, only {listed}")
    return chosen


def find_devices(spec: str | None, backend: str = "hip") -> list[Device]:
    backend, which = parse_device(spec, backend)
    return choose_devices(which, devices_of(backend, int(which) if which.isdecimal() else None))
