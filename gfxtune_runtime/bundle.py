"""Opens a bundle's folder, and reads only files that lie in it and are those that were exported."""

import hashlib
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from gfxtune_runtime.dtypes import Array
from gfxtune_runtime.errors import InputError
from gfxtune_runtime.manifest import FORMAT, MANIFEST, SHARED_WEIGHTS, WEIGHTS
from gfxtune_runtime.parsing import MALFORMED, parse_manifest
from gfxtune_runtime.weights import read_tensors


def _reason(error: Exception) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


@contextmanager
def _reading(folder: Path) -> Iterator[dict[str, Any]]:
    try:
        data = json.loads(_inside(folder, MANIFEST).read_bytes())
        version = data["format"]
        if version not in range(1, FORMAT + 1):
            raise ValueError(f"it has format {version}, and this gfxtune reads 1 to {FORMAT}")
        yield data
    except InputError:
        raise
    except MALFORMED as error:
        raise InputError(f"cannot read {folder / MANIFEST}: {_reason(error)}") from error


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except (*MALFORMED, BadZipFile, EOFError) as error:
        raise InputError(f"{path} is damaged, or not this bundle's: {_reason(error)}") from error


def _inside(folder: Path, name: str) -> Path:
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise InputError(f"the bundle {folder} names a file outside itself: {name}")
    if not path.is_file():
        raise InputError(f"{folder} is not a whole bundle: it lacks its file {name}")
    return path


def _whole_bundle_of(variant: Path) -> Path:
    """The folder above, provided that its manifest lists this one."""
    resolved = variant.resolve()
    with suppress(InputError), _reading(resolved.parent) as data:
        if resolved.name in list(data["variants"]):
            return resolved.parent
    raise InputError(
        f"the bundle {variant} names a file outside itself: {SHARED_WEIGHTS}."
        " The folder of one shape runs only inside the bundle that it was exported in"
    )


def variants_of(folder: Path) -> list["Bundle"]:
    """A bundle for each set of input shapes."""
    with _reading(folder) as data:
        names = data.get("variants", ["."])
        if not names:
            raise ValueError("it has no variants")
        for name in names:
            _inside(folder, f"{name}/{MANIFEST}")
        bundles = [Bundle(folder / name) for name in names]
        if len({(each.manifest.arch, *each.manifest.inputs) for each in bundles}) > 1:
            raise ValueError("its variants differ in their architecture or their inputs' names")
        return bundles


class Bundle:
    """A bundle's folder for one set of input shapes, opened for reading."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with _reading(folder) as data:
            if "variants" in data:
                choices = ", ".join(str(folder / name) for name in data["variants"])
                raise InputError(f"{folder} holds several sets of shapes: choose {choices}")
            self.manifest = parse_manifest(data)

    def read(self, name: str) -> bytes:
        content = _inside(self.folder, name).read_bytes()
        if hashlib.sha256(content).hexdigest() != self.manifest.files.get(name):
            raise InputError(f"{name} in {self.folder} is not the file that was exported")
        return content

    def self_check(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Seeded inputs, and the outputs that they should give."""
        manifest, content = self.manifest, self.read(self.manifest.self_check)
        with _refusing(self.folder / manifest.self_check), np.load(io.BytesIO(content)) as stored:
            names = zip([*manifest.inputs, *manifest.outputs], stored.values(), strict=True)
            arrays = {name: manifest.buffers[name].view(raw) for name, raw in names}
        return {n: arrays[n] for n in manifest.inputs}, {n: arrays[n] for n in manifest.outputs}

    def weights_file(self) -> Path:
        if self.manifest.weights == SHARED_WEIGHTS:
            return _inside(_whole_bundle_of(self.folder), WEIGHTS)
        return _inside(self.folder, self.manifest.weights)


def by_weights_file(bundles: Sequence[Bundle]) -> dict[Path, list[Bundle]]:
    """One entry, but for format 1, where each shape has a file of its own."""
    users: dict[Path, list[Bundle]] = {}
    for bundle in bundles:
        users.setdefault(bundle.weights_file(), []).append(bundle)
    return users


def read_weights(file: Path, users: Sequence[Bundle]) -> dict[str, Array]:
    """The bytes of each weight that one of the file's users needs."""
    checksums = users[0].manifest.weights_crc32
    weights = {}
    with _refusing(file):
        if any(user.manifest.weights_crc32 != checksums for user in users):
            raise ValueError("the manifests of its shapes give it different checksums")
        stored = read_tensors(file, checksums)
        for user in users:
            for name, entry in user.manifest.used_weights.items():
                if stored[name].size != entry.bytes:
                    raise ValueError(f"{name} has {stored[name].size} bytes, not {entry.bytes}")
                weights[name] = stored[name]
    return weights
