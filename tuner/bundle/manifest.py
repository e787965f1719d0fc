"""manifest.json: all that a program needs to run a bundle. It may come from a stranger."""

import hashlib
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from strategies.tasks.dtypes import DTYPES, Array, itemsize
from tuner.errors import InputError

FORMAT = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class BufferEntry:
    dtype: str
    shape: list[int]
    role: str
    """input, output, weight or intermediate"""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)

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
    signal: Launch
    self_check: str
    tolerance: float
    files: dict[str, str]
    """The SHA-256 of every other file; of the weights, an empty string."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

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

    def check_input(self, name: str, dtype: Any, shape: Sequence[int]) -> None:
        """`dtype` is NumPy's, or a name."""
        entry = self.buffers[name]
        is_same = dtype == (entry.dtype if isinstance(dtype, str) else DTYPES[entry.dtype])
        if not is_same or list(shape) != entry.shape:
            wanted, got = f"{entry.dtype} {tuple(entry.shape)}", f"{dtype} {tuple(shape)}"
            raise InputError(f"input {name!r} must be {wanted}, but is {got}")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _parse(data: dict[str, Any]) -> Manifest:
    records: dict[str, Any] = {
        "buffers": {name: BufferEntry(**entry) for name, entry in data["buffers"].items()},
        "launches": [Launch(**launch) for launch in data["launches"]],
        "signal": Launch(**data["signal"]),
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
    files = [manifest.weights, manifest.self_check, *manifest.files.keys()]
    files += [name for x in manifest.launches for name in (x.code_object, x.llvm_ir or "")]
    _require(all(type(name) is str and "\0" not in name for name in files), "a name is not text")
    return manifest


@contextmanager
def _reading(folder: Path) -> Iterator[dict[str, Any]]:
    try:
        data = json.loads(_inside(folder, MANIFEST).read_bytes())
        version = data["format"]
        _require(version == FORMAT, f"it has format {version}, and this gfxtune reads {FORMAT}")
        yield data
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot read {folder / MANIFEST}: {reason}") from error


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
        manifest = self.manifest
        with np.load(io.BytesIO(self.read(manifest.self_check))) as stored:
            names = zip([*manifest.inputs, *manifest.outputs], stored.values(), strict=True)
            arrays = {name: manifest.buffers[name].view(raw) for name, raw in names}
        return {n: arrays[n] for n in manifest.inputs}, {n: arrays[n] for n in manifest.outputs}

    def weights(self) -> dict[str, Array]:
        from safetensors import SafetensorError, deserialize

        path = _inside(self.folder, self.manifest.weights)
        try:
            stored = {
                name: np.frombuffer(t["data"], np.uint8)
                for name, t in deserialize(path.read_bytes())
            }
            entries = self.manifest.buffers.items()
            return {name: e.view(stored[name]) for name, e in entries if e.role == "weight"}
        except (SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"{path} is damaged, or not this bundle's: {error}") from error
