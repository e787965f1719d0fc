"""Quick work on what clients sent or the log holds. It may crash, so a worker does it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gfxtune_runtime.devices import NoDeviceError
from hwparams.gpu import Gpu
from tuner.compiler.binary import Compiled
from tuner.daemon.job_options import JobOptions
from tuner.errors import InputError
from tuner.frontend.cutting import cut_as_chosen
from tuner.frontend.onnx_model import bind_variants, fingerprint, open_model
from tuner.frontend.onnx_sample import fitted, with_sample_shapes
from tuner.frontend.sample import Sample
from tuner.measure.devices import Device, devices_of


@dataclass(frozen=True)
class KernelReport:
    name: str
    workgroups: int
    threads: int
    registers: int
    scalar_registers: int
    lds_bytes: int
    assembly: str | None
    """Only for an AMD GPU."""


@dataclass(frozen=True)
class Inspected:
    model_sha256: str
    options: JobOptions
    """With the shapes and the hash of any sample."""


def all_devices() -> list[Device]:
    devices = []
    for backend in ("hip", "cuda"):
        with suppress(NoDeviceError):
            devices += devices_of(backend)
    return devices


def inspect_job(source: str, name: str, options: JobOptions, sample_file: Path | None) -> Inspected:
    """Refuses what can be told to be wrong without importing the model."""
    if options.choices.strategy is not None:
        from tuner.job.job import require_strategy  # The strategies need TVM.

        require_strategy(options.choices)
    try:
        whole = open_model(source)
        sample = Sample.of(sample_file) if sample_file else None
        model, choices, sample = cut_as_chosen(whole, options.choices, sample)
        options = replace(options, choices=choices)
        if sample:
            sample = fitted(sample, model)
            choices = with_sample_shapes(choices, sample, model)
            options = replace(options, choices=choices, sample_sha256=sample.sha256)
    except InputError as error:
        message = str(error).replace(source, name)
        if sample_file:
            message = message.replace(str(sample_file), "the sample")
        raise InputError(message) from error
    bind_variants(model, options.choices.variants, note=lambda _: None)
    return Inspected(fingerprint(whole), options)


def describe_kernels(stored: bytes, gpu: Gpu) -> list[KernelReport]:
    from tuner.compiler.llvm import assembly_of

    return [
        KernelReport(
            name=kernel.resources.kernel,
            workgroups=kernel.workgroups,
            threads=kernel.threads,
            registers=kernel.resources.registers,
            scalar_registers=kernel.resources.scalar_registers,
            lds_bytes=kernel.resources.lds_bytes,
            assembly=assembly_of(kernel.llvm_ir, gpu.arch.name) if kernel.llvm_ir else None,
        )
        for kernel in Compiled.from_bytes(stored).kernels
    ]
