"""manifest.json: all that a program needs to run a bundle."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gfxtune_runtime.comparison import TIPPED_SHARE
from gfxtune_runtime.dtypes import DTYPES, Array
from gfxtune_runtime.errors import InputError

FORMAT = 2
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
SHARED_WEIGHTS = f"../{WEIGHTS}"
"""How the manifests of a bundle of several shapes name the one file above their folders."""
ROLES = "input", "output", "weight", "intermediate"


@dataclass(frozen=True)
class BufferEntry:
    dtype: str
    shape: list[int]
    role: str
    """One of ROLES."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def view(self, raw: Array) -> Array:
        return raw.view(DTYPES[self.dtype]).reshape(self.shape)


@dataclass(frozen=True)
class Launch:
    code_object: str
    kernel: str
    grid: list[int]
    block: list[int]
    args: list[str]
    writes: str
    """The first of the buffers that it writes."""
    output_args: list[int]
    """The places in `args` of all that it writes. Several launches may each write a part of one
    buffer, and one of them may read another's part through another argument."""
    task: str
    llvm_ir: str | None = None
    dynamic_lds_bytes: int = 0
    """Always 0 for an AMD GPU."""

    @property
    def outputs(self) -> list[str]:
        return [self.args[place] for place in self.output_args]


@dataclass(frozen=True)
class IndexCheckEntry:
    """A call is an error unless every element of `buffer` lies in low..high, both included."""

    buffer: str
    """An input, or a flag that a launch raises for an index that the model computes."""
    low: int
    high: int
    inputs: list[str]
    """Those that the index comes from."""
    layer: str
    extent: int
    """The length of the table."""

    def complaint(self, contents: Array) -> str | None:
        if not contents.size or self.low <= contents.min() <= contents.max() <= self.high:
            return None
        table = f"the table of {self.extent} entries in {self.layer}"
        if self.buffer not in self.inputs:
            sources = " and ".join(f"input {name!r}" for name in self.inputs) or "shapes"
            return f"an index that the model computes from {sources} is out of range for {table}"
        place = np.argwhere(~((contents >= self.low) & (contents <= self.high)))[0].tolist()
        return (
            f"input {self.buffer!r} holds the index {contents[*place]} at {place}, which is out of"
            f" the range {self.low}..{self.high} of {table}"
        )


@dataclass(frozen=True)
class Arena:
    """One allocation for all buffers but the weights, which several shapes may share."""

    bytes: int
    offsets: dict[str, int]


@dataclass(frozen=True)
class Manifest:
    format: int
    arch: str
    gpu: str
    measured: bool
    model_sha256: str
    precision: str
    """The type of its convolutions and matmuls."""
    inputs: list[str]
    outputs: list[str]
    buffers: dict[str, BufferEntry]
    launches: list[Launch]
    arena: Arena
    weights: str
    weights_crc32: list[int] | None
    """Of each part of that file. Format 1 has none."""
    index_checks: list[IndexCheckEntry]
    self_check: str
    tolerance: float
    files: dict[str, str]
    """The SHA-256 of every other file; of the weights, an empty string."""
    outliers: float = TIPPED_SHARE
    """The share of the self-check's results that may miss the tolerance by far."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @cached_property
    def input_checks(self) -> list[IndexCheckEntry]:
        """Those that can be made before any launch."""
        return [check for check in self.index_checks if check.buffer in self.inputs]

    @cached_property
    def computed_checks(self) -> list[IndexCheckEntry]:
        return [check for check in self.index_checks if check.buffer not in self.inputs]

    @cached_property
    def results(self) -> list[str]:
        """The buffers that the host reads after the launches."""
        return [*self.outputs, *(check.buffer for check in self.computed_checks)]

    @cached_property
    def used_weights(self) -> dict[str, BufferEntry]:
        """`buffers` also has those in the file that only other shapes use."""
        used = {name for launch in self.launches for name in launch.args}
        entries = self.buffers.items()
        return {name: entry for name, entry in entries if entry.role == "weight" and name in used}

    def check_names(self, arrays: Mapping[str, Any]) -> None:
        if arrays.keys() != set(self.inputs):
            given = ", ".join(arrays) or "nothing"
            raise InputError(f"the model takes {', '.join(self.inputs)}, but was given {given}")

    def check_inputs(self, arrays: Mapping[str, Any]) -> None:
        self.check_names(arrays)
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray | np.generic):
                kinds = "a NumPy array or a tensor on the GPU"
                raise InputError(f"input {name!r} must be {kinds}, not a {type(array).__name__}")
            self.check_input(name, array.dtype, array.shape)
        require_in_range(self.input_checks, arrays)

    def check_input(self, name: str, dtype: Any, shape: Sequence[int]) -> None:
        """`dtype` is NumPy's, or a name."""
        entry = self.buffers[name]
        is_same = dtype == (entry.dtype if isinstance(dtype, str) else DTYPES[entry.dtype])
        if not is_same or list(shape) != entry.shape:
            wanted, got = f"{entry.dtype} {tuple(entry.shape)}", f"{dtype} {tuple(shape)}"
            raise InputError(f"input {name!r} must be {wanted}, but is {got}")


def require_in_range(
    checks: Sequence[IndexCheckEntry], contents: Mapping[str, Array], preface: str = ""
) -> None:
    for check in checks:
        if complaint := check.complaint(contents[check.buffer]):
            raise InputError(preface + complaint)
