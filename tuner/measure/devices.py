"""Finds the GPUs that `--device` means for tuning, with what the tables know about them."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from gfxtune_runtime.devices import (
    AttachedGpu,
    attached_gpu,
    no_usable_gpu,
    parse_device,
    reports_of,
    with_index,
)
from hwparams.gpu import Gpu
from hwparams.products import UnknownGpuError
from hwparams.report import Report, default_index, profile, profiles


@dataclass(frozen=True)
class Device(AttachedGpu):
    gpu: Gpu
    gfx_override: str
    """Any HSA_OVERRIDE_GFX_VERSION, with which it passes for another."""


def _profiles(reports: Sequence[Report], wanted: int | None) -> dict[int, Gpu]:
    if wanted is not None and wanted < len(reports):
        return {wanted: profile(reports[wanted])}
    return profiles(reports)


def devices_of(backend: str, wanted: int | None = None) -> list[Device]:
    """The supported ones, or only that with the index `wanted` if there is one. At least one, or
    NoDeviceError says why there is none."""
    reports = reports_of(backend)
    try:
        gpus = _profiles([Report(**asdict(report)) for report in reports], wanted)
    except UnknownGpuError as error:
        raise no_usable_gpu(backend, error) from error
    overrides = (v for name, v in os.environ.items() if name.startswith("HSA_OVERRIDE_GFX_VERSION"))
    override = ",".join(sorted(overrides))
    devices = []
    for index, gpu in gpus.items():
        attached = attached_gpu(backend, index, reports[index])
        devices.append(Device(**asdict(attached), gpu=gpu, gfx_override=override))
    return devices


def choose_devices(which: str, devices: Sequence[Device]) -> list[Device]:
    """By number; by default the first discrete GPU; for "all", that and its twins."""
    if which.isdecimal():
        return [with_index(int(which), devices)]
    first = devices[default_index([device.gpu for device in devices])]
    if which == "all":
        return [d for d in devices if (d.gpu, d.gfx_override) == (first.gpu, first.gfx_override)]
    return [first]


def find_devices(spec: str | None, backend: str = "hip") -> list[Device]:
    backend, which = parse_device(spec, backend)
    return choose_devices(which, devices_of(backend, int(which) if which.isdecimal() else None))
