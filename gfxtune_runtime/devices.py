"""The GPUs that a driver lists, and which of them a bundle runs on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from gfxtune_runtime.cuda import Cuda
from gfxtune_runtime.driver import Driver, DriverError, Report
from gfxtune_runtime.errors import InputError
from gfxtune_runtime.hip import Hip
from gfxtune_runtime.stream import Stream

_VENDORS = {"hip": "AMD", "cuda": "NVIDIA"}


@dataclass(frozen=True)
class AttachedGpu:
    backend: str
    index: int
    name: str
    arch: str
    bus: str
    """Its PCI address, which stays the same whatever devices a process is shown."""

    def __str__(self) -> str:
        return f"{self.backend}:{self.index}"

    def open(self) -> Stream:
        driver = driver_of(self.backend)
        driver.call("init", 0)
        return Stream(driver, self.index)


_Gpu = TypeVar("_Gpu", bound=AttachedGpu)


class NoDeviceError(InputError):
    """There is no GPU to run on."""


@cache
def driver_of(backend: str) -> Driver:
    return Cuda() if backend == "cuda" else Hip()


def parse_device(spec: str | None, backend: str = "hip") -> tuple[str, str]:
    """[hip:|cuda:][N|all] as its backend, and the rest."""
    parsed = re.fullmatch(r"(?:(hip|cuda):?)?(all|[0-9]{0,4})", (spec or "").strip().lower())
    if not parsed:
        raise InputError(f"the device {spec!r} is not of the form N, hip:N, cuda:N or all")
    return parsed[1] or backend, parsed[2]


def no_usable_gpu(backend: str, reason: object) -> NoDeviceError:
    return NoDeviceError(f"no usable {_VENDORS[backend]} GPU: {reason}")


def reports_of(backend: str) -> list[Report]:
    """At least one, or NoDeviceError says why there is none."""
    try:
        reports = driver_of(backend).reports()
    except DriverError as error:
        raise no_usable_gpu(backend, error) from error
    if not reports:
        raise no_usable_gpu(backend, "the driver lists none")
    return reports


def attached_gpu(backend: str, index: int, report: Report) -> AttachedGpu:
    arch = report.arch.lower().partition(":")[0]
    name = report.name or f"{arch} ({report.values['compute_units']} CUs)"
    return AttachedGpu(backend, index, name, arch, driver_of(backend).text("bus", index))


def with_index(index: int, gpus: Sequence[_Gpu]) -> _Gpu:
    for gpu in gpus:
        if gpu.index == index:
            return gpu
    listed = ", ".join(f"{gpu} ({gpu.name})" for gpu in gpus)
    raise NoDeviceError(f"there is no device {gpus[0].backend}:{index}, only {listed}")


def device_for(arch: str, spec: str | None) -> AttachedGpu:
    """The GPU that `spec` names, or else the first of that architecture."""
    backend, which = parse_device(spec, "cuda" if arch.startswith("sm_") else "hip")
    gpus = [attached_gpu(backend, *numbered) for numbered in enumerate(reports_of(backend))]
    if which.isdecimal():
        gpus = [with_index(int(which), gpus)]
    for gpu in gpus:
        if gpu.arch == arch:
            return gpu
    found = " and ".join(f"{gpu} ({gpu.name}) is {gpu.arch}" for gpu in gpus)
    raise InputError(f"the kernels are for {arch}, but {found}")
