"""Turns what a GPU says about itself into a profile, with the tables where it cannot be right."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hwparams.architectures import ARCHITECTURES, KIB, RELATIVES, Architecture
from hwparams.gpu import Gpu
from hwparams.products import MIB, PRODUCTS, UnknownGpuError, spelling

TABLE, GUESS = "table", "cautious guess"


@dataclass(frozen=True)
class Report:
    source: str
    arch: str
    name: str
    values: dict[str, int]
    """By the names that `profile` asks for; any may be missing."""
    integrated: bool | None = None


def architecture_named(name: str) -> Architecture:
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if name in RELATIVES:
        return replace(ARCHITECTURES[RELATIVES[name]], name=name)
    raise UnknownGpuError(
        f"the architecture {name!r} is not supported: gfxtune cannot compile for it"
    )


def _nearest_product(report: Report, arch: Architecture) -> Gpu:
    units = report.values.get("compute_units", 0)
    family = [gpu for gpu in PRODUCTS.values() if gpu.arch.name == arch.name]
    if not family:
        return Gpu(arch.name, arch, 8, 1000, 8 * max(units, 8), MIB)
    named = [gpu for gpu in family if spelling(gpu.name) in spelling(report.name)]
    if named:
        return max(named, key=lambda gpu: len(gpu.name))
    if not units:
        return family[0]
    # A partition of a large chip has a whole fraction of its units.
    clock, memory_mib = report.values.get("clock_mhz", 0), report.values.get("memory_mib", 0)
    return min(
        family,
        key=lambda gpu: (
            gpu.compute_units != units,
            abs(gpu.compute_units - units) * (gpu.compute_units % units != 0),
            abs(gpu.memory_mib - memory_mib) if memory_mib and gpu.compute_units == units else 0,
            abs(gpu.clock_mhz - clock),
        ),
    )


def profile(report: Report) -> Gpu:
    arch = architecture_named(report.arch.lower().partition(":")[0])
    product, sources = _nearest_product(report, arch), {"arch": report.source}
    fallback = TABLE if arch.name in ARCHITECTURES else GUESS

    def value(name: str, table: int, low: float, high: float) -> int:
        reported = report.values.get(name)
        if reported is not None and low <= reported <= high:
            sources[name] = report.source
            return reported
        doubted = "" if reported is None else f" ({report.source} says {reported})"
        sources[name] = fallback + doubted
        return table

    units = value("compute_units", product.compute_units, 1, 2048)
    share = units / product.compute_units if 2 * units <= product.compute_units else 1
    value("wave_size", arch.wave_size, arch.wave_size, arch.wave_size)
    sources["memory_gbps"] = fallback
    l2_bytes = int(product.l2_bytes * share)
    gpu = Gpu(
        name=report.name or f"{arch.name} ({units} CUs)",
        arch=replace(
            arch,
            lds_bytes=value("lds_bytes", arch.lds_bytes, 32 * KIB, arch.lds_bytes),
            max_threads=value("max_threads", arch.max_threads, 256, arch.max_threads),
        ),
        compute_units=units,
        clock_mhz=value("clock_mhz", product.clock_mhz, 300, 5000),
        memory_gbps=round(product.memory_gbps * share),
        l2_bytes=value("l2_bytes", l2_bytes, l2_bytes / 4, 1024 * MIB),
        l3_bytes=value("l3_bytes", product.l3_bytes, MIB, 4096 * MIB),
        integrated=product.integrated if report.integrated is None else report.integrated,
        registers_per_block=value(
            "registers_per_block", product.registers_per_block, 16 * KIB, MIB
        ),
        matrix_clock_mhz=product.matrix_clock_mhz,
        memory_mib=report.values.get("memory_mib", 0),
        sources=sources,
    )
    # ROCm 6.3 reports the L2 of one chiplet, however many the device has.
    if gpu.chiplets > 1 and gpu.l2_bytes == product.l2_bytes // product.chiplets:
        sources["l2_bytes"] = f"{report.source}, times {gpu.chiplets} chiplets"
        return replace(gpu, l2_bytes=gpu.l2_bytes * gpu.chiplets)
    return gpu


def profiles(reports: Sequence[Report]) -> dict[int, Gpu]:
    """The supported GPUs of a machine, by their place among all. An unsupported one is an error
    only if no discrete GPU is left, since an integrated one would be taken in its stead."""
    gpus, refusal = {}, None
    for index, report in enumerate(reports):
        try:
            gpus[index] = profile(report)
        except UnknownGpuError as error:
            refusal = error
    if refusal and all(gpu.integrated for gpu in gpus.values()):
        raise refusal
    return gpus


def default_index(gpus: Sequence[Gpu]) -> int:
    """The first discrete GPU, or else the first."""
    return next((index for index, gpu in enumerate(gpus) if not gpu.integrated), 0)
