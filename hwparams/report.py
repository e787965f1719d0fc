"""Turns what a GPU says about itself into a profile, with the tables where it cannot be right."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hwparams.architectures import ARCHITECTURES, KIB, Architecture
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
    """An unknown chip gets the smallest limits of its generation, and no matrix instructions."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}", name):
        raise UnknownGpuError(f"the architecture {name!r} is not supported")
    return replace(
        ARCHITECTURES["gfx1030" if len(name) == 7 else "gfx900"], name=name, has_dot2=False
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
    clock = report.values.get("clock_mhz", 0)
    return min(
        family,
        key=lambda gpu: (
            gpu.compute_units != units,
            abs(gpu.compute_units - units) * (gpu.compute_units % units != 0),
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
    return Gpu(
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
        memory_mib=report.values.get("memory_mib", 0),
        sources=sources,
    )


def default_index(gpus: Sequence[Gpu]) -> int:
    """The first discrete GPU, or else the first."""
    return next((index for index, gpu in enumerate(gpus) if not gpu.integrated), 0)
