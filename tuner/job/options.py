"""What the user chose. A run stores it, so that it can be resumed and exported."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hwparams.dtypes import PRECISIONS
from hwparams.gpu import Gpu
from hwparams.products import UnknownGpuError, find_product
from hwparams.report import default_index
from hwparams.rocminfo import read_rocminfo
from logs.records import Budget
from tuner.errors import InputError

MAX_VARIANTS = 32


@dataclass(frozen=True)
class Options:
    target: str | None = None
    device: str | None = None
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    """For each input one shape, or one for each variant of the model."""
    dtype: str | None = None
    max_threads: int | None = None
    strategy: str | None = None
    seed: int = 0
    schedules: str | None = None
    """A file to start from. A run stores only its hash, and only if it rebuilds it."""
    sample_sha256: str | None = None
    """Of the real inputs that the model was checked on."""
    kept_in_fp32: dict[str, list[str]] = field(default_factory=dict, compare=False)
    """What checking the model found, so that resuming and exporting need no sample."""

    def __post_init__(self) -> None:
        if self.target is not None and self.device is not None:
            raise InputError("give --target, to estimate, or --device, to measure, but not both")
        if self.dtype not in (None, *PRECISIONS):
            raise InputError(f"unknown dtype {self.dtype!r}: choose {', '.join(PRECISIONS)}")
        if self.seed < 0:
            raise InputError("the seed cannot be negative")
        counts = {name: len(shapes) for name, shapes in self.shapes.items() if len(shapes) != 1}
        if len(set(counts.values())) > 1 or not all(counts.values()):
            given = ", ".join(f"{count} for {name!r}" for name, count in counts.items())
            raise InputError(f"give each input one shape, or all the same number, not {given}")
        if max(counts.values(), default=1) > MAX_VARIANTS:
            raise InputError(f"a bundle holds at most {MAX_VARIANTS} sets of shapes")

    @staticmethod
    def of(shapes: Mapping[str, Any] | None = None, **given: Any) -> "Options":
        """From the Python API, which also takes paths, a device's number and a lone shape."""
        texts = [name for name in ("target", "device", "schedules") if given.get(name) is not None]
        listed = {name: _shape_list(name, each) for name, each in (shapes or {}).items()}
        given |= {name: str(given[name]) for name in texts}
        return Options(shapes=listed, **given)

    @property
    def variants(self) -> list[dict[str, list[int]]]:
        """The first shape of each input, then the second of each, and so on."""
        return [
            {name: shapes[number % len(shapes)] for name, shapes in self.shapes.items()}
            for number in range(max(map(len, self.shapes.values()), default=1))
        ]

    def capped(self, gpu: Gpu) -> Gpu:
        if self.max_threads is None:
            return gpu
        if self.max_threads < gpu.arch.wave_size:
            wave = f"one wave of {gpu.arch.name}, {gpu.arch.wave_size} threads"
            raise InputError(f"--max-threads {self.max_threads} is less than {wave}")
        return gpu.with_max_threads(self.max_threads)


def _shape_list(name: str, given: Any) -> list[list[int]]:
    """One shape, or several."""
    try:
        several = given if len(given) and hasattr(given[0], "__len__") else [given]
        return [[operator.index(extent) for extent in shape] for shape in several]
    except TypeError as error:
        raise InputError(f"the shape of {name!r} must be whole numbers, not {given!r}") from error


def budget_of(trials: int | None, time_s: float | None) -> Budget:
    if trials is not None and not 0 < trials < 2**31:
        raise InputError(f"the number of trials must be between 1 and 2^31, not {trials}")
    if time_s is not None and not 0 < time_s < math.inf:
        raise InputError(f"the time must be above zero, not {time_s} s")
    return Budget(trials, time_s)


def extended(budget: Budget, spent: tuple[int, float], more: Budget) -> Budget:
    if more == Budget():
        return budget
    return Budget(
        None if more.trials is None else max(budget.trials or 0, spent[0]) + more.trials,
        None if more.seconds is None else spent[1] + more.seconds,
    )


def resolve_target(target: str) -> Gpu:
    """A product, a gfx name, or the default GPU of a saved rocminfo output."""
    try:
        gpus = read_rocminfo(Path(target)) if Path(target).is_file() else [find_product(target)]
    except UnknownGpuError as error:
        raise InputError(str(error)) from error
    gpu = gpus[default_index(gpus)]
    if gpu.arch.vendor != "amd":
        raise InputError(f"{gpu.name} is only a test bench: measure on it with --device cuda:0")
    return gpu
