"""Puts a bundle in place whole, or not at all, and never costs the user a file."""

import ctypes
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tuner.bundle.manifest import MANIFEST
from tuner.errors import InputError
from tuner.locking import locked

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _own_files(folder: Path) -> set[Path]:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    files = {folder / name for name in (MANIFEST, *manifest["files"])}
    if "variants" in manifest:
        inner = [path for path in folder.iterdir() if path.name in manifest["variants"]]
        return files.union(*(_own_files(path) for path in inner if not path.is_symlink()))
    return files | {folder / launch["code_object"] for launch in manifest["launches"]}


def refuse_foreign_folder(folder: Path) -> set[Path]:
    """Returns the files of the bundle that is there already, if one is."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return set()
    try:
        return _own_files(folder)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} exists and is not a bundle, so it is left alone") from error


def _link_users_files(folder: Path, staged: Path) -> None:
    ours = refuse_foreign_folder(folder)
    our_folders = {path.parent for path in ours}
    for path in folder.rglob("*"):
        copy = staged / path.relative_to(folder)
        if path in ours or path in our_folders or copy.exists():
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() and not path.is_symlink():
            copy.mkdir()
            shutil.copymode(path, copy)
        else:
            os.link(path, copy, follow_symlinks=False)
    shutil.copymode(folder, staged)


def _swap(staged: Path, folder: Path, aside: Path) -> None:
    paths = _AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(folder)
    if ctypes.CDLL(None).renameat2(*paths, _RENAME_EXCHANGE):
        # Some file systems, such as NFS, cannot do it in one step.
        folder.rename(aside)
        staged.rename(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to write in, which then becomes `folder`."""
    folder = folder.resolve()
    refuse_foreign_folder(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    beside = folder.with_name(f".{folder.name}.gfxtune-export")
    staged, aside = beside / "new", beside / "old"

    def tidy_up() -> None:
        if aside.exists() and not folder.exists():
            aside.rename(folder)
        shutil.rmtree(beside, ignore_errors=True)

    with locked(folder.parent):
        tidy_up()  # after an export that was killed
        try:
            staged.mkdir(parents=True)
            yield staged
            if folder.exists():
                _link_users_files(folder, staged)
                _swap(staged, folder, aside)
            else:
                staged.rename(folder)
        finally:
            tidy_up()
