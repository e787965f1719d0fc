"""The options that a run remembers, so that it can be resumed and exported."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from hwparams.dtypes import PRECISIONS
from hwparams.gpu import Gpu
from tuner.errors import InputError
from tuner.parsing import Shapes

MAX_VARIANTS = 32


@dataclass(frozen=True)
class Choices:
    """Each field is the tuning option of that name, normalised to plain JSON."""

    target: str | None = None
    device: str | None = None
    shapes: Shapes = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    dtype: str | None = None
    max_threads: int | None = None
    strategy: str | None = None
    seed: int = 0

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
    def among(given: Mapping[str, Any]) -> "Choices":
        """Picks them out of all the options, once those are normalised."""
        return Choices(**{f.name: given[f.name] for f in fields(Choices) if f.name in given})

    @property
    def precision(self) -> str | None:
        """`dtype`, by its name in tasks."""
        return None if self.dtype is None else PRECISIONS[self.dtype]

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
