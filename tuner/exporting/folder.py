"""Puts a bundle in place whole, or not at all, and never costs the user a file.

A bundle is written in a hidden work folder. A new folder is then made by one rename. A folder that
exists must stay the same folder, since it may be a mount point or someone's working directory, so
the files are moved into it. The manifests go first and come last: half a bundle does not load.
Where the system allows, a stand-in with the whole new bundle takes the folder's name meanwhile.
"""

import ctypes
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from gfxtune_runtime.manifest import MANIFEST
from tuner.errors import InputError, StorageError, writing
from tuner.exporting.ownership import JOURNAL, files_in, journal_of, listing_of
from tuner.locking import locked

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_WORK = ".gfxtune-export"
_AS_GOOD_AS_EMPTY = {_WORK, "lost+found"}
_STAGED, _ASIDE, _SCRAP = "new", "old", "scrap"
"""In the work folder. Only the one that is aside can hold the sole copy of a user's file."""


def refuse_foreign_folder(folder: Path) -> None:
    if not folder.exists():
        return
    with writing(folder):
        is_usable = folder.is_dir() and (
            {path.name for path in folder.iterdir()} <= _AS_GOOD_AS_EMPTY
            or listing_of(folder).paths
        )
    if not is_usable:
        raise InputError(f"{folder} exists and is not a bundle, so it is left alone")


def _clear_the_way(folder: Path, new: set[Path]) -> set[Path]:
    """Returns the old bundle's files. One that has changed since may be damaged, or the user's
    work, so it is kept: under another name, if its own is needed."""
    listing = listing_of(folder)
    old = listing.unchanged_in(folder)
    taken = {name for name in new - old if os.path.lexists(folder / name)}
    in_the_way = taken - listing.paths
    for inner in {name.parent for name in new}:
        if (folder / inner).is_symlink() or (folder / inner).is_file():
            in_the_way.add(inner)
    if in_the_way:
        raise InputError(
            f"{folder / min(in_the_way)} is not part of the bundle there, and the new one needs"
            " that name: move it, or export to another folder"
        )
    for name in taken:
        spares = (folder / f"{name}.changed-{number}" for number in count(1))
        (folder / name).rename(next(spare for spare in spares if not os.path.lexists(spare)))
    return old


def _manifests_last(names: set[Path]) -> list[Path]:
    """And the topmost manifest last of all."""
    manifests = {name for name in names if name.name == MANIFEST}
    return [*(names - manifests), *sorted(manifests, key=lambda name: -len(name.parts))]


def _move_in(work: Path, folder: Path, old: set[Path], new: set[Path]) -> None:
    staged = work / _STAGED
    (work / JOURNAL).write_text(journal_of((folder, old), (staged, new)))
    (work / JOURNAL).rename(folder / JOURNAL)
    for inner in {name.parent for name in new}:
        (folder / inner).mkdir(exist_ok=True)
    # Deleting a large file takes long, so that is left until the bundle is whole again.
    for number, name in enumerate(reversed(_manifests_last(old - {Path(JOURNAL)}))):
        (folder / name).rename(work / str(number))
    for name in _manifests_last(new):
        (staged / name).rename(folder / name)
    for inner in {name.parent for name in old} - {name.parent for name in new}:
        with suppress(OSError):  # It stays if it holds a file of the user's.
            (folder / inner).rmdir()
    (folder / JOURNAL).unlink()


def _exchange(first: Path, second: Path) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _put_stand_in(work: Path, folder: Path, old: set[Path]) -> bool:
    """Whether it now has the folder's name, and the folder is aside. A kill would leave the
    folder there, so this is not for the one that the user's shell is in."""

    def old_files(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(folder) in old]

    stand_in = work / _SCRAP
    try:
        if work.parent == folder or Path.cwd().is_relative_to(folder):
            return False
        shutil.copytree(work / _STAGED, stand_in, copy_function=os.link)
        shutil.copytree(
            folder,
            stand_in,
            symlinks=True,
            ignore=old_files,
            copy_function=os.link,
            dirs_exist_ok=True,
        )
        _exchange(stand_in.rename(work / _ASIDE), folder)
    except OSError:  # NFS cannot exchange folders, and FAT has no links.
        return False
    return True


def _install(work: Path, folder: Path) -> None:
    if not folder.exists():
        (work / _STAGED).rename(folder)
        return
    refuse_foreign_folder(folder)
    new = set(files_in(work / _STAGED))
    old = _clear_the_way(folder, new)
    if not _put_stand_in(work, folder, old):
        _move_in(work, folder, old, new)
        return
    try:
        _move_in(work, work / _ASIDE, old, new)
    finally:
        _exchange(work / _ASIDE, folder)


def _tidy_up(work: Path, folder: Path) -> None:
    aside = work / _ASIDE
    if aside.exists() and not folder.exists():
        aside.rename(folder)
    if aside.exists():
        # What the user wrote to either while they had changed places.
        for name in set(files_in(aside)) - listing_of(aside).paths:
            if not os.path.lexists(folder / name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (aside / name).rename(folder / name)
        aside.rename(work / _SCRAP)
    for inner, _, _ in os.walk(work):
        with suppress(OSError):
            Path(inner).chmod(0o700)  # A stand-in has the modes of the user's folders.
    shutil.rmtree(work, ignore_errors=True)


def _new_work_folder(folder: Path) -> Path:
    """Beside the folder if files can be moved in from there, and otherwise inside it."""
    inside, beside = folder / _WORK, folder.with_name(f".{folder.name}{_WORK}")
    for left in (beside, inside):
        # By an export that was killed. In a shared parent, anyone could have made it.
        if left.is_dir() and not left.is_symlink() and _is_trusted(left, folder):
            _tidy_up(left, folder)
    if not folder.exists():
        beside.mkdir()
        return beside
    inside.mkdir()
    if os.path.lexists(beside):
        return inside
    try:
        return inside.rename(beside)
    except OSError:  # The folder is a mount point, or its parent is not writable.
        return inside


def _is_trusted(work: Path, folder: Path) -> bool:
    owners = {os.geteuid(), folder.stat().st_uid} if folder.exists() else {os.geteuid()}
    return work.parent == folder or work.stat().st_uid in owners


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to write a bundle in, which then takes the place of that in `folder`."""
    with writing(f"the bundle {folder}"), ExitStack() as stack:
        folder = folder.resolve()
        refuse_foreign_folder(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The folder may not exist yet, and a mount point has a parent in each container.
        for each in (folder.parent, folder):
            with suppress(FileNotFoundError, PermissionError):
                stack.enter_context(locked(each))
        work = _new_work_folder(folder)
        stack.callback(_tidy_up, work, folder)
        (work / _STAGED).mkdir()
        try:
            yield work / _STAGED
        except SafetensorError as error:
            raise StorageError(f"cannot write the weights of {folder}: {error}") from error
        # In a thread, Ctrl-C and SIGTERM cannot stop it half way.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_install, work, folder).result()
