"""Tells the files that an export wrote from the user's own, which no export may touch."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gfxtune_runtime.manifest import FORMAT, MANIFEST, SHARED_WEIGHTS, WEIGHTS
from gfxtune_runtime.weights import checksums_of

JOURNAL = ".gfxtune-files"
"""While an export moves files, it stands in for the manifest: it lists the old and the new."""
SCHEDULES = "schedules.json"
SELF_CHECK = "self-check.npz"
C_SOURCE = "model.c"
C_HEADER = "model.h"
_FIXED_NAMES = SCHEDULES, SELF_CHECK, C_SOURCE, C_HEADER
_KERNEL_SUFFIXES = ".hsaco", ".cubin", ".ll", ".tir"
_MANIFEST_KEYS = {"arch", "model_sha256", "buffers", "launches", "weights", "self_check"}
_NOT_OURS = OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError


@dataclass(frozen=True)
class Listing:
    """The files that a folder's manifests name, by their paths within it."""

    sha256s: dict[Path, str] = field(default_factory=dict)
    """Ours only while they have this content."""
    weights_crc32s: dict[Path, list[int]] = field(default_factory=dict)
    """Likewise."""
    unhashed: set[Path] = field(default_factory=set)
    """Manifests, weights of format 1, and what an export that was killed left."""

    @property
    def paths(self) -> set[Path]:
        return self.unhashed.union(self.sha256s, self.weights_crc32s)

    def unchanged_in(self, folder: Path) -> set[Path]:
        hashed = (n for n, sha256 in self.sha256s.items() if _has_content(folder / n, sha256))
        weights = (n for n, crcs in self.weights_crc32s.items() if checksums_of(folder / n) == crcs)
        return self.unhashed.union(hashed, weights)


def files_in(folder: Path) -> Iterator[Path]:
    """By their paths within it. A link counts as a file, wherever it leads."""
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name).relative_to(folder) for name in files + links)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _has_content(path: Path, sha256: str) -> bool:
    if not _is_plain_file(path):
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256


def _read_json(path: Path) -> Any:
    if not _is_plain_file(path):
        raise FileNotFoundError(path)
    return json.loads(path.read_bytes())


def _manifest(folder: Path) -> Any:
    manifest = _read_json(folder / MANIFEST)
    if manifest["format"] not in range(1, FORMAT + 1):
        raise ValueError("not a format of ours")
    return manifest


def _hashes_of_variant(folder: Path, manifest: Any) -> dict[str, str]:
    """Of the files but the weights. Only names of our kind count, and only if a hash bears the
    manifest out: another program's may look alike, and one of ours may be a stray copy."""
    sha256s = {
        name: sha256
        for name, sha256 in manifest["files"].items()
        if "/" not in name and (name in _FIXED_NAMES or name.endswith(_KERNEL_SUFFIXES))
    }
    is_borne_out = any(_has_content(folder / name, sha256) for name, sha256 in sha256s.items())
    if not is_borne_out or not manifest.keys() >= _MANIFEST_KEYS:
        raise ValueError("not a bundle")
    return sha256s


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def journal_of(*parts: tuple[Path, Iterable[Path]]) -> str:
    """Each part is a folder, and files within it. A file that the user later gives one of these
    names has another size or time."""
    return json.dumps([[str(name), *_stamp(top / name)] for top, names in parts for name in names])


def _journalled(folder: Path) -> set[Path]:
    entries = _read_json(folder / JOURNAL)
    found = {name for name in files_in(folder) if [str(name), *_stamp(folder / name)] in entries}
    return found | {Path(JOURNAL)}


def _variants(folder: Path) -> list[Path]:
    manifest = _manifest(folder)
    if "variants" not in manifest:
        return [Path()]
    named = [path for path in folder.iterdir() if path.name in manifest["variants"]]
    return [Path(path.name) for path in named if not path.is_symlink()]


def _list_weights(listing: Listing, folder: Path, variant: Path, manifest: Any) -> None:
    is_shared = manifest["weights"] == SHARED_WEIGHTS
    if is_shared and variant == Path():
        return  # The folder is one shape of a larger bundle, and the file is that bundle's.
    file = Path(WEIGHTS) if is_shared else variant / WEIGHTS
    if not _is_plain_file(folder / file):
        return
    if checksums := manifest.get("weights_crc32"):
        listing.weights_crc32s[file] = checksums
    elif not is_shared:
        listing.unhashed.add(file)


def _list_variant(listing: Listing, folder: Path, variant: Path) -> None:
    manifest = _manifest(folder / variant)
    sha256s = _hashes_of_variant(folder / variant, manifest)
    listing.sha256s.update({variant / name: sha256 for name, sha256 in sha256s.items()})
    listing.unhashed.update({Path(MANIFEST), variant / MANIFEST})
    _list_weights(listing, folder, variant, manifest)
    # Above several variants lies a copy of the schedules, which they all share.
    listing.sha256s[Path(SCHEDULES)] = sha256s[SCHEDULES]


def _list_c_files_above_variants(listing: Listing, folder: Path) -> None:
    sha256s = _manifest(folder)["c_files"]
    listing.sha256s.update({Path(name): sha256s[name] for name in (C_SOURCE, C_HEADER)})


def listing_of(folder: Path) -> Listing:
    """Empty unless the folder holds a bundle of ours, or what a killed export left of one."""
    listing = Listing()
    with suppress(*_NOT_OURS):
        listing.unhashed.update(_journalled(folder))
    with suppress(*_NOT_OURS):
        for variant in _variants(folder):
            with suppress(*_NOT_OURS):
                _list_variant(listing, folder, variant)
        if listing.sha256s:  # Only then has a variant borne the manifest out.
            _list_c_files_above_variants(listing, folder)
    return listing
