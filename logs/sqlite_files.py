"""The files of an SQLite log: the database, and the write-ahead log (WAL) beside it.

A commit goes to the WAL, and a checkpoint moves it on into the database. The WAL and its index,
the `-shm` file, exist only while the log is open, or after its process was killed.
"""

import os
import shutil
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

BUSY_TIMEOUT_S = 60
CHECKPOINT_INTERVAL_S = 1.0
_CHECKPOINT_RETRY_S = 0.01
_CHECKPOINT_RETRIES = 10
_LAST_CHECKPOINT_WAIT_S = 2
_COPY_ATTEMPTS = 3
_CONTENT_SUFFIXES = "", "-wal", "-journal"


def _has(path: Path, suffix: str) -> bool:
    return Path(f"{path}{suffix}").exists()


def is_writable(path: Path) -> bool:
    """SQLite also makes files beside the database."""
    return os.access(path.parent, os.W_OK) and (os.access(path, os.W_OK) or not path.exists())


def connect(path: Path, mode: str, timeout_s: float = BUSY_TIMEOUT_S) -> sqlite3.Connection:
    return sqlite3.connect(
        f"{path.as_uri()}?mode={mode}",
        timeout_s,
        isolation_level=None,  # We begin transactions ourselves, so that DDL is in one.
        check_same_thread=False,
        uri=True,
    )


def can_read(path: Path, mode: str) -> bool:
    """Even reading takes room on the disk, for the WAL's index."""
    try:
        with closing(connect(path, mode)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.OperationalError:
        return False
    return True


def reading_mode(path: Path) -> str | None:
    """The mode in which SQLite reads the log where it is, and neither changes it nor leaves a
    new file beside it. None if there is no such mode."""
    if _has(path, "-wal") and not _has(path, "-shm"):
        return None
    if _has(path, "-wal") or _has(path, "-journal"):
        mode = "ro"  # A connection that may write would move these into the database.
    elif is_writable(path):
        mode = "rw"  # A read-only one would make an empty WAL, and never remove it.
    else:
        return None
    return mode if can_read(path, mode) else None


def _versions(path: Path) -> dict[str, tuple[int, int]]:
    versions = {}
    for suffix in _CONTENT_SUFFIXES:
        with suppress(FileNotFoundError):
            status = Path(f"{path}{suffix}").stat()
            versions[suffix] = status.st_size, status.st_mtime_ns
    return versions


def copy_log(path: Path, copy: Path) -> None:
    """As it stood at one moment."""
    if mode := reading_mode(path):
        with closing(connect(path, mode)) as source, closing(connect(copy, "rwc")) as target:
            source.backup(target)
        return
    for _ in range(_COPY_ATTEMPTS):
        before = _versions(path)
        with suppress(FileNotFoundError):
            for suffix in before:
                shutil.copyfile(f"{path}{suffix}", f"{copy}{suffix}")
            if _versions(path) == before:
                return
        for suffix in before:
            Path(f"{copy}{suffix}").unlink(missing_ok=True)
    raise OSError("it keeps changing")


class Checkpointer:
    """Keeps the database file whole and nearly current by itself, for those who copy only that.

    A checkpoint waits for the disk, so it has a thread of its own. One that fails loses nothing,
    since the commits stay in the WAL.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_due = threading.Event()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="checkpoints", daemon=True)
        self._thread.start()

    def note_commit(self) -> None:
        self._is_due.set()

    def _checkpoint(self, kind: str) -> bool:
        """Whether it moved everything. A reader of an older state holds some pages back."""
        with (
            suppress(sqlite3.Error),
            closing(connect(self._path, "rw", _LAST_CHECKPOINT_WAIT_S)) as connection,
        ):
            is_busy, pages, moved = connection.execute(f"PRAGMA wal_checkpoint({kind})").fetchone()
            return not is_busy and moved == pages
        return False

    def _loop(self) -> None:
        while self._is_due.wait() and not self._is_closed.is_set():
            self._is_due.clear()
            for _ in range(_CHECKPOINT_RETRIES):
                # This kind makes no writer wait.
                if self._checkpoint("PASSIVE") or self._is_closed.wait(_CHECKPOINT_RETRY_S):
                    break
            else:
                self._is_due.set()
            if self._is_closed.wait(CHECKPOINT_INTERVAL_S):
                return

    def close(self) -> None:
        """SQLite's own last checkpoint does not happen while another has the log open."""
        self._is_closed.set()
        self._is_due.set()
        self._thread.join()
        self._checkpoint("FULL")
