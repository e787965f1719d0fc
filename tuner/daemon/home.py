"""The daemon's folder: uploaded models by their hash, and each job's other files."""

import errno
import hashlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from tuner.errors import InputError
from tuner.locking import locked

MODEL = "model.onnx"
ROCMINFO = "rocminfo.txt"
SCHEDULES = "schedules.json"
SAMPLE = "inputs.npz"
_MAX_NAME_PARTS = 32
_ABANDONED_S = 24 * 3600
_ERRORS_OF_A_NAME = errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def flush_folder(folder: Path) -> None:
    _flush(folder, *folder.rglob("*"))


def _keep(made: Path, place: Path) -> None:
    """On the disk before it returns. If the place is taken, the same is there already."""
    flush_folder(made)
    with locked(place.parent):
        if not place.exists():
            made.rename(place)
    _flush(place.parent)


def store(content: IO[bytes], folder: Path, name: str) -> Path:
    """`name` is the client's."""
    try:
        if name.startswith("/") or ".." in Path(name).parts:
            raise ValueError("it leads out of the model's folder")
        if len(Path(name).parts) > _MAX_NAME_PARTS:
            raise ValueError(f"it is nested more than {_MAX_NAME_PARTS} folders deep")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        file = (folder / name).open("xb")
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _ERRORS_OF_A_NAME:
            raise
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot take a file named {name[:200]!r}: {reason}") from error
    with file:
        shutil.copyfileobj(content, file)
    return folder / name


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("models", "jobs", "scratch"):
            (self.folder / name).mkdir(exist_ok=True)
        for left in (self.folder / "scratch").iterdir():
            with suppress(FileNotFoundError):
                if left.stat().st_mtime < time.time() - _ABANDONED_S:
                    shutil.rmtree(left)
        with self.scratch() as made:
            (made / uuid.uuid4().hex).touch()
            _keep(made, self.folder / "id")
        self.id = next((self.folder / "id").iterdir()).name

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder / "scratch") as folder:
            yield Path(folder)

    def changing_jobs(self) -> AbstractContextManager[None]:
        """Held while a job and its files are added or removed, by any daemon on this folder."""
        return locked(self.folder / "id")

    def model_path(self, sha256: str) -> Path:
        return self.folder / "models" / sha256 / MODEL

    def keep_model(self, folder: Path, model: Path) -> None:
        """`model` is from `model_path`."""
        _keep(folder, model.parent)

    def drop_model(self, model: Path) -> None:
        """Only an upload in this folder. It goes in one step, so no job finds half of it."""
        if model.parent.parent == self.folder / "models" and model.parent.name.isalnum():
            with self.scratch() as doomed, suppress(FileNotFoundError):
                model.parent.rename(doomed / "model")

    def job_folder(self, key: str) -> Path:
        return self.folder / "jobs" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def keep_job_files(self, folder: Path, key: str) -> None:
        _keep(folder, self.job_folder(key))

    def drop_job_files(self, key: str) -> None:
        shutil.rmtree(self.job_folder(key), ignore_errors=True)

    def claim(self, key: str) -> ExitStack | None:
        """The right to run a job, until it is closed or this process dies; None if it is taken."""
        self.job_folder(key).mkdir(exist_ok=True)
        with suppress(BlockingIOError):
            (claim := ExitStack()).enter_context(locked(self.job_folder(key), wait=False))
            return claim
        return None
