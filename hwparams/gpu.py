"""One GPU: an architecture, and how much of it there is."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hwparams.architectures import Architecture


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: Architecture
    compute_units: int
    clock_mhz: int
    memory_gbps: int
    l2_bytes: int
    l3_bytes: int = 0
    """The Infinity Cache, which HIP leaves out of its L2 size."""
    integrated: bool = False
    registers_per_block: int = 65536
    """As HIP counts them. It is neither the register file nor local memory: no limit uses it."""
    matrix_clock_mhz: int = 0
    """To which its power limit lowers the clock when all matrix cores are busy with 16-bit
    operands; zero if it is not known to."""
    memory_mib: int = field(default=0, compare=False)
    """Zero if unknown."""
    sources: dict[str, str] = field(default_factory=dict, compare=False)
    """Where each value came from, for a GPU that was queried."""

    @property
    def cache_bytes(self) -> int:
        return max(self.l2_bytes, self.l3_bytes)

    @property
    def chiplets(self) -> int:
        return max(self.compute_units // (self.arch.cus_per_chiplet or self.compute_units), 1)

    def with_max_threads(self, max_threads: int) -> "Gpu":
        capped = min(max_threads, self.arch.max_threads)
        return replace(self, arch=replace(self.arch, max_threads=capped))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def attributes(self) -> dict[str, Any]:
        """Flat, for users."""
        limits = {
            name: getattr(self.arch, name) for name in ("wave_size", "lds_bytes", "max_threads")
        }
        return self.to_json() | {"arch": self.arch.name} | limits

    def identity_json(self) -> dict[str, Any]:
        """What kernels and their times depend on."""
        return asdict(replace(self, memory_mib=0, sources={}))

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Gpu":
        data = without_retired_fields(data)
        return Gpu(**{**data, "arch": Architecture(**data["arch"])})


def without_retired_fields(gpu: Any) -> Any:
    """Of a GPU as a log holds it, even a damaged one. Older logs say how far loads could run
    ahead, which is now the same on all chips."""
    if not isinstance(gpu, dict) or not isinstance(arch := gpu.get("arch"), dict):
        return gpu
    return gpu | {"arch": {name: value for name, value in arch.items() if name != "max_prefetch"}}
