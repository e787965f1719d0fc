"""Opens a log, and refuses what is not one without touching it."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from enum import Enum, auto
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import URL, Connection, Engine, create_engine, inspect, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError

from logs import json_columns, sqlite_files
from logs.migrations import FORMAT_VERSION, upgrade
from logs.schema import format_table, metadata

_WRITER_LOCK = int.from_bytes(b"gfxtune")
_SIGNS_OF_DAMAGE = "not a database", "malformed", "no such ", "Could not decode"
_SIGNS_OF_NO_ROOM = "disk is full", "No space left on device"
_QUERY_ONLY = "query_only = ON"
_NOT_WRITABLE = "the file and its folder must be writable"


class LogError(Exception):
    """The log cannot be read or written."""


class NotALogError(LogError):
    """It is missing, damaged, another program's, or from a newer version."""


class DamagedLogError(NotALogError):
    """What it holds is not what was written."""


class LogDiskError(LogError):
    """Its disk is full, or failing."""


class Access(Enum):
    READ = auto()
    """The log stays as it is, byte for byte, and may be read-only."""
    WRITE = auto()
    WRITE_OR_COPY = auto()
    """If the log cannot be written, a temporary copy is."""


def _url(location: str) -> URL:
    try:
        url = make_url(location) if "://" in location else URL.create("sqlite", database=location)
    except (ArgumentError, ValueError) as error:
        raise NotALogError("the log's URL is not of the form postgresql://HOST/DATABASE") from error
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise NotALogError(f"a log is SQLite or PostgreSQL, not {url.get_backend_name()}")
    return url


def is_read_only(location: str) -> bool:
    """Whether it is a file that is there, and cannot be written."""
    path = Path(location.removeprefix("sqlite:///")).resolve()
    return path.is_file() and not sqlite_files.is_writable(path)


def _postgres_engine(url: URL) -> Engine:
    try:
        return create_engine(url, pool_pre_ping=True, json_deserializer=json_columns.parse)
    except (ArgumentError, ImportError) as error:
        raise NotALogError(f"{error}: PostgreSQL needs the extra gfxtune[postgres]") from error


def _sqlite_engine(path: Path, mode: str, *pragmas: str) -> Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite_files.connect(path, mode)
        # An SQLite that is too old for a pragma ignores it.
        for pragma in ("trusted_schema = OFF", *pragmas):
            connection.execute(f"PRAGMA {pragma}")
        return connection

    url = URL.create("sqlite", database=str(path))
    return create_engine(url, creator=connect, json_deserializer=json_columns.parse)


class Database:
    """A commit always survives its process; if `durable`, also a loss of power."""

    def __init__(
        self, location: str, create: bool, durable: bool = False, access: Access = Access.WRITE
    ) -> None:
        url = _url(location)
        self._is_sqlite = url.get_backend_name() == "sqlite"
        # A URL's text hides the password, but not the query's.
        self.name = str(url.database if self._is_sqlite else url.set(query={}))
        self._create = create
        self._checkpointer: sqlite_files.Checkpointer | None = None
        self._resources = ExitStack()
        with ExitStack() as on_failure:
            on_failure.enter_context(self._resources)
            if self._is_sqlite:
                self._open_file(Path(url.database or "").resolve(), durable, access)
            elif not self._open(_postgres_engine(url)):
                self._bring_up_to_date()
            on_failure.pop_all()

    def _open(self, engine: Engine) -> bool:
        """Whether it holds a log of today's format."""
        self._engine = engine
        self._resources.callback(engine.dispose)
        with self.transaction() as connection:
            version = self._version(connection)
        if version is None and not self._create:
            raise NotALogError(f"the log {self.name} is empty: run `gfxtune tune` first")
        return version == FORMAT_VERSION

    def _open_file(self, path: Path, durable: bool, access: Access) -> None:
        if path.is_dir() or not path.parent.is_dir():
            raise NotALogError(f"the log {self.name} must be a file in a folder that exists")
        if not self._create and not path.exists():
            hint = "run `gfxtune tune` first, or give --log"
            raise NotALogError(f"there is no log {self.name}: {hint}")
        with self.translated_errors():
            if access == Access.READ:
                self._open_to_read(path)
            elif access == Access.WRITE or (
                sqlite_files.is_writable(path) and sqlite_files.can_read(path, "rw")
            ):
                self._open_to_write(path, durable)
            else:
                self._open_copy(path)

    def _open_to_write(self, path: Path, durable: bool) -> None:
        if not sqlite_files.is_writable(path):
            raise LogError(f"cannot use the log {self.name}: it is read-only ({_NOT_WRITABLE})")
        synchronous = "FULL" if durable else "NORMAL"
        if not self._open(_sqlite_engine(path, "rwc", f"synchronous = {synchronous}")):
            self._bring_up_to_date()
        checkpointer = sqlite_files.Checkpointer(path)
        self._checkpointer = self._resources.enter_context(closing(checkpointer))

    def _open_to_read(self, path: Path) -> None:
        mode = sqlite_files.reading_mode(path)
        if not mode or not self._open(_sqlite_engine(path, mode, _QUERY_ONLY)):
            self._open(_sqlite_engine(self._open_copy(path), "rw", _QUERY_ONLY))

    def _open_copy(self, path: Path) -> Path:
        """It is upgraded if need be, and deleted on closing."""
        try:
            folder = self._resources.enter_context(TemporaryDirectory(prefix="gfxtune-log-"))
            copy = Path(folder, "copy.db").absolute()
            sqlite_files.copy_log(path, copy)
        except OSError as error:
            kind = LogDiskError if error.errno in (errno.ENOSPC, errno.EDQUOT) else LogError
            reason = error.strerror or error
            raise kind(
                f"cannot read the log {self.name} into a temporary file: {reason}"
            ) from error
        if not self._open(_sqlite_engine(copy, "rw", "synchronous = OFF")):
            self._bring_up_to_date()
        return copy

    def _version(self, connection: Connection) -> int | None:
        """None for an empty database."""
        tables = inspect(connection).get_table_names()
        if not tables:
            return None
        if format_table.name not in tables:
            raise NotALogError(f"{self.name} is another program's database, not a gfxtune log")
        version = connection.scalar(select(format_table.c.version))
        if version not in range(1, FORMAT_VERSION + 1):
            raise NotALogError(
                f"the log {self.name} has format {version}, from a newer gfxtune;"
                f" this one reads formats up to {FORMAT_VERSION}"
            )
        return int(version)

    def _bring_up_to_date(self) -> None:
        # So that readers and the writer do not wait for each other.
        self._if_sqlite("PRAGMA journal_mode = WAL")
        with self.transaction(write=True) as connection:
            if (version := self._version(connection)) is None:
                metadata.create_all(connection)
                connection.execute(format_table.insert().values(version=FORMAT_VERSION))
            else:
                upgrade(connection, version)

    def _if_sqlite(self, statement: str) -> None:
        if self._is_sqlite:
            with self.translated_errors(), self._engine.connect() as connection:
                connection.exec_driver_sql(statement)

    def shrink(self) -> None:
        """Gives freed space back, which PostgreSQL does by itself."""
        self._if_sqlite("VACUUM")

    def damaged(self, reason: object) -> DamagedLogError:
        return DamagedLogError(f"the log {self.name} is damaged: {reason}")

    @contextmanager
    def translated_errors(self) -> Iterator[None]:
        try:
            yield
        except json_columns.DamagedValueError as error:
            raise self.damaged(error) from error
        except (DBAPIError, sqlite3.Error) as error:
            reason = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            if any(sign in reason for sign in _SIGNS_OF_DAMAGE):
                raise DamagedLogError(f"{self.name} is damaged, or not a log: {reason}") from error
            message = f"cannot use the log {self.name}: {reason}"
            if any(sign in reason for sign in _SIGNS_OF_NO_ROOM):
                raise LogDiskError(message) from error
            # SQLite says no more than this of a quota, or of a disk too full for the WAL's index.
            if "disk I/O error" in reason:
                raise LogDiskError(f"{message} (the disk is full, or failing)") from error
            if "unable to open" in reason or "readonly" in reason:
                message += f" ({_NOT_WRITABLE})"
            raise LogError(message) from error

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Connection]:
        with self.translated_errors(), self._engine.begin() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            elif write:
                # One writer at a time, as in SQLite: writers read what they then build on.
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITER_LOCK})")
            else:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection
        if write and self._checkpointer:
            self._checkpointer.note_commit()

    def close(self) -> None:
        self._resources.close()
