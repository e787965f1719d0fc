"""manifest.json: all that a program needs to run a bundle. It may come from a stranger."""

import hashlib
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from gfxtune_runtime.comparison import TIPPED_SHARE
from gfxtune_runtime.dtypes import DTYPES, Array
from gfxtune_runtime.errors import InputError
from gfxtune_runtime.weights import read_tensors

FORMAT = 2
MANIFEST = "manifest.json"
_MALFORMED = ValueError, TypeError, LookupError, AttributeError, RecursionError


@dataclass(frozen=True)
class BufferEntry:
    dtype: str
    shape: list[int]
    role: str
    """input, output, weight or intermediate"""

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
    task: str
    llvm_ir: str | None = None
    dynamic_lds_bytes: int = 0
    """Always 0 for an AMD GPU."""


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


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    """It names a kernel that signalled the end of a call, and has nothing to check against."""
    kept = {key: value for key, value in data.items() if key != "signal"}
    return kept | {"weights_crc32": None, "index_checks": []}


def _validate_index_checks(manifest: Manifest) -> None:
    filled = {*manifest.inputs, *(launch.writes for launch in manifest.launches)}
    for check in manifest.index_checks:
        what = f"the index check of {check.buffer!r}"
        _require(check.buffer in filled, f"{what} is of no input, nor of what a launch writes")
        are_numbers = all(type(number) is int for number in (check.low, check.high, check.extent))
        _require(are_numbers, f"{what} has no valid range")
        _require(set(check.inputs) <= set(manifest.inputs), f"{what} names an unknown input")


def _parse(data: dict[str, Any]) -> Manifest:
    if data["format"] == 1:
        data = _from_format_1(data)
    else:
        _require(type(data["weights_crc32"]) is list, "it has no checksums of the weights")
    records: dict[str, Any] = {
        "buffers": {name: BufferEntry(**entry) for name, entry in data["buffers"].items()},
        "launches": [Launch(**launch) for launch in data["launches"]],
        "index_checks": [IndexCheckEntry(**check) for check in data["index_checks"]],
    }
    manifest = Manifest(**data | records)
    for name, entry in manifest.buffers.items():
        sized = all(type(extent) is int and extent >= 0 for extent in entry.shape)
        _require(entry.dtype in DTYPES and sized, f"the buffer {name!r} has no valid type or shape")
    for launch in manifest.launches:
        for sizes in (launch.grid, launch.block):
            is_line = type(sizes[0]) is int and 0 < sizes[0] < 2**32 and sizes[1:] == [1, 1]
            _require(is_line, f"{sizes} is not a launch size")
        _require(launch.writes in launch.args, f"{launch.task} writes no argument")
    used = {name for launch in manifest.launches for name in launch.args}
    unknown = used.union(manifest.inputs, manifest.outputs) - set(manifest.buffers)
    _require(not unknown, f"it does not declare {', '.join(sorted(unknown))}")
    _validate_index_checks(manifest)
    for share in (manifest.tolerance, manifest.outliers):
        _require(0 <= share < 1, f"{share} is no tolerance")
    files = [manifest.weights, manifest.self_check, *manifest.files.keys()]
    files += [name for x in manifest.launches for name in (x.code_object, x.llvm_ir or "")]
    _require(all(type(name) is str and "\0" not in name for name in files), "a name is not text")
    return manifest


def _reason(error: Exception) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


@contextmanager
def _reading(folder: Path) -> Iterator[dict[str, Any]]:
    try:
        data = json.loads(_inside(folder, MANIFEST).read_bytes())
        version = data["format"]
        is_known = version in range(1, FORMAT + 1)
        _require(is_known, f"it has format {version}, and this gfxtune reads 1 to {FORMAT}")
        yield data
    except InputError:
        raise
    except _MALFORMED as error:
        raise InputError(f"cannot read {folder / MANIFEST}: {_reason(error)}") from error


def _inside(folder: Path, name: str) -> Path:
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise InputError(f"the bundle {folder} names a file outside itself: {name}")
    if not path.is_file():
        raise InputError(f"{folder} is not a whole bundle: it lacks its file {name}")
    return path


def variants_of(folder: Path) -> list["Bundle"]:
    """A bundle for each set of input shapes."""
    with _reading(folder) as data:
        names = data.get("variants", ["."])
        _require(names, "it has no variants")
        for name in names:
            _inside(folder, f"{name}/{MANIFEST}")
        return [Bundle(folder / name) for name in names]


class Bundle:
    """A bundle's folder for one set of input shapes, opened for reading."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with _reading(folder) as data:
            if "variants" in data:
                choices = ", ".join(str(folder / name) for name in data["variants"])
                raise InputError(f"{folder} holds several sets of shapes: choose {choices}")
            self.manifest = _parse(data)

    def read(self, name: str) -> bytes:
        content = _inside(self.folder, name).read_bytes()
        if hashlib.sha256(content).hexdigest() != self.manifest.files.get(name):
            raise InputError(f"{name} in {self.folder} is not the file that was exported")
        return content

    def self_check(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Seeded inputs, and the outputs that they should give."""
        manifest, content = self.manifest, self.read(self.manifest.self_check)
        with self._refusing(manifest.self_check), np.load(io.BytesIO(content)) as stored:
            names = zip([*manifest.inputs, *manifest.outputs], stored.values(), strict=True)
            arrays = {name: manifest.buffers[name].view(raw) for name, raw in names}
        return {n: arrays[n] for n in manifest.inputs}, {n: arrays[n] for n in manifest.outputs}

    def weights(self) -> dict[str, Array]:
        manifest, path = self.manifest, _inside(self.folder, self.manifest.weights)
        with self._refusing(manifest.weights):
            stored = read_tensors(path, manifest.weights_crc32)
            entries = manifest.buffers.items()
            return {name: e.view(stored[name]) for name, e in entries if e.role == "weight"}

    @contextmanager
    def _refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (*_MALFORMED, BadZipFile, EOFError) as error:
            what = f"{self.folder / name} is damaged, or not this bundle's"
            raise InputError(f"{what}: {_reason(error)}") from error
