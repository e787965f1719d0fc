"""The commands about GPUs and the machine."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from hwparams.gpu import Gpu
from hwparams.kfd import TOPOLOGY, read_kfd
from hwparams.products import AMD_PRODUCTS, UnknownGpuError
from hwparams.report import default_index
from hwparams.rocminfo import read_rocminfo
from tuner.cli import options as opt
from tuner.cli.common import console, print_json, table
from tuner.errors import InputError


def targets(json: opt.Json = False) -> None:
    """The GPUs that --target knows. A gfx name stands for the first one listed with it."""
    if json:
        print_json([gpu.attributes() for gpu in AMD_PRODUCTS])
        return
    rows = [
        (
            g.name,
            g.arch.name,
            g.compute_units,
            g.clock_mhz,
            g.memory_gbps,
            g.arch.wave_size,
            g.arch.lds_bytes,
        )
        for g in AMD_PRODUCTS
    ]
    headers = ("name", "arch", "units", "MHz", "GB/s", "wave", "LDS bytes")
    console().print(table(headers, rows, numbers=range(2, 7)))


def _numbered(gpus: list[Gpu]) -> dict[str, Gpu]:
    return {str(index): gpu for index, gpu in enumerate(gpus)}


def _local_gpus() -> dict[str, Gpu]:
    """By their --device: through HIP if it works, else from the kernel driver; then NVIDIA's."""
    from gfxtune_runtime.devices import NoDeviceError
    from tuner.measure.devices import devices_of

    gpus: dict[str, Gpu] = {}
    for backend in ("hip", "cuda"):
        try:
            gpus |= {str(found).removeprefix("hip:"): found.gpu for found in devices_of(backend)}
        except NoDeviceError as error:
            if backend == "hip":
                print(f"note: {error}", file=sys.stderr)
                gpus |= _numbered(read_kfd(TOPOLOGY)) if TOPOLOGY.is_dir() else {}
    return gpus


def devices(
    rocminfo: Annotated[
        Path | None, Option(metavar="FILE", help="A saved rocminfo output.")
    ] = None,
    kfd: Annotated[
        Path | None, Option(metavar="DIR", help="A copy of KFD's topology nodes.")
    ] = None,
    json: opt.Json = False,
) -> None:
    """A machine's GPUs, their limits, and where each value came from."""
    if rocminfo and kfd:
        raise InputError("give --rocminfo or --kfd, but not both")
    try:
        saved = read_rocminfo(rocminfo) if rocminfo else read_kfd(kfd) if kfd else None
        numbered = _local_gpus() if saved is None else _numbered(saved)
    except (UnknownGpuError, OSError) as error:
        raise InputError(str(error)) from error
    gpus = list(numbered.values())
    amd = [gpu for gpu in gpus if gpu.arch.vendor == "amd"]
    default = default_index(amd) if amd else None
    listed = [gpu.attributes() | {"default": index == default} for index, gpu in enumerate(gpus)]
    if json:
        print_json(listed)
        return
    for (number, profile), gpu in zip(numbered.items(), listed, strict=True):
        marks = [mark for mark in ("integrated", "default") if gpu[mark]]
        print(f"{number}: {gpu['name']}" + (f" ({', '.join(marks)})" if marks else ""))
        rows = [(f"  {name}", gpu[name], source) for name, source in profile.sources.items()]
        console().print(table(("", "value", "from"), rows, numbers=range(1, 2)))
    if not listed:
        print("no GPU found")


def verify(
    file: Annotated[Path, Argument(metavar="FILE.hsaco", help="A code object, whoever built it.")],
    target: Annotated[str, Option(metavar="NAME-or-FILE", help="The GPU that it is to run on.")],
    threads: Annotated[
        int | None, Option(metavar="N", min=1, help="The launch's workgroup.")
    ] = None,
    json: opt.Json = False,
) -> None:
    """Check a code object against a GPU's limits. Exits 1 if it breaks any."""
    from tuner.compiler.verification import verify_file
    from tuner.job.request import resolve_target

    violations = verify_file(file, resolve_target(target).arch, threads)
    if json:
        print_json(violations)
    else:
        print("\n".join(f"{v.kernel}: {v.rule}: {v.message}" for v in violations) or "ok")
    raise Exit(1 if violations else 0)


def doctor(json: opt.Json = False) -> None:
    """What is wrong with this machine's set-up, and how to fix it. Changes nothing."""
    from tuner.doctor import examine

    findings = examine()
    if json:
        print_json([asdict(finding) for finding in findings])
    else:
        lines = (f"{f.severity}: {f.check}: {f.message}\n  fix: {f.fix}" for f in findings)
        print("\n".join(lines) or "no problem found")
    raise Exit(1 if any(finding.severity == "error" for finding in findings) else 0)


COMMANDS = (targets, devices, verify, doctor)
