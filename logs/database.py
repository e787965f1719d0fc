"""Opens a log, and refuses what is not one without touching it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError

from logs.migrations import FORMAT_VERSION, upgrade
from logs.schema import format_table, metadata

_BUSY_TIMEOUT_S = 60
_WRITER_LOCK = int.from_bytes(b"gfxtune")


class LogError(Exception):
    """The log cannot be read or written."""


class NotALogError(LogError):
    """It is missing, damaged, another program's, or from a newer version."""


def _engine(location: str, create: bool, durable: bool) -> Engine:
    try:
        url = make_url(location) if "://" in location else URL.create("sqlite", database=location)
    except (ArgumentError, ValueError) as error:
        raise NotALogError("the log's URL is not of the form postgresql://HOST/DATABASE") from error
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise NotALogError(f"a log is SQLite or PostgreSQL, not {url.get_backend_name()}")
    try:
        engine = create_engine(url, pool_pre_ping=url.get_backend_name() != "sqlite")
    except (ArgumentError, ImportError) as error:
        raise NotALogError(f"{error}: PostgreSQL needs the extra gfxtune[postgres]") from error
    if url.get_backend_name() != "sqlite":
        return engine
    path = Path(url.database or "")
    if path.is_dir() or not path.parent.is_dir():
        raise NotALogError(f"the log {location} must be a file in a folder that exists")
    if not create and not path.exists():
        raise NotALogError(f"there is no log {location}: run `gfxtune tune` first, or give --log")

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # we begin transactions ourselves, so that DDL is in one
        connection.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_S * 1000}")
        connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        connection.execute("PRAGMA trusted_schema = OFF")

    return engine


class Database:
    """A commit always survives its process; if `durable`, also a loss of power."""

    def __init__(self, location: str, create: bool, durable: bool = False) -> None:
        self._engine = _engine(location, create, durable)
        self._is_sqlite = self._engine.dialect.name == "sqlite"
        url = self._engine.url.set(query={})  # its text hides the password, but not the query's
        self.name = str(url.database if self._is_sqlite else url)
        with self.transaction() as connection:
            version = self._version(connection)
        if version is None and not create:
            raise NotALogError(f"the log {self.name} is empty: run `gfxtune tune` first")
        if version != FORMAT_VERSION:
            self._bring_up_to_date()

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
            with self._translated_errors(), self._engine.connect() as connection:
                connection.exec_driver_sql(statement)

    def shrink(self) -> None:
        """Gives freed space back, which PostgreSQL does by itself."""
        self._if_sqlite("VACUUM")

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            reason = str(error.orig).strip().partition("\n")[0]
            if any(sign in reason for sign in ("not a database", "malformed", "no such ")):
                raise NotALogError(f"{self.name} is damaged, or not a log: {reason}") from error
            if "unable to open" in reason or "readonly" in reason:
                reason += " (the file and its folder must be writable)"
            raise LogError(f"cannot use the log {self.name}: {reason}") from error

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Connection]:
        with self._translated_errors(), self._engine.begin() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            elif write:
                # One writer at a time, as in SQLite: writers read what they then build on.
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITER_LOCK})")
            else:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    def close(self) -> None:
        self._engine.dispose()
