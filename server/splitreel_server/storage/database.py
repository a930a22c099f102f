"""Connects to SQLite, in WAL mode, and upgrades an older database.

A read by key takes microseconds and never waits for a writer, so it runs on the event loop. A write waits for the
disk, so it belongs on another thread.
"""

import asyncio
import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.util import CommandError

from splitreel.errors import OptionError

T = TypeVar("T")

# FULL: a commit survives a power cut. secure_delete: a deleted prompt does not linger in a free page.
PRAGMAS = ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON")
RESTORE_ADVICE = "restore it from a backup, or give another --data-dir. Nothing has been deleted"


class Database:
    """Holds the connections. An upgrade waits for `commit_upgrade`, so that a refused start changes nothing."""

    def __init__(self, path: Path, may_be_new: bool) -> None:
        self.path = path
        lost = OptionError(f"{path} is missing or empty, but its folder holds jobs' files: {RESTORE_ADVICE}")
        if not may_be_new and not (path.is_file() and path.stat().st_size):
            raise lost  # Opening it would make SQLite discard the write-ahead log.
        if not path.exists():
            path.touch(0o600)
        url = sa.URL.create("sqlite", database=str(path))
        self._engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", hide_parameters=True, max_overflow=-1)
        sa.event.listen(self._engine, "connect", _configure)
        self._write_lock = threading.Lock()
        with self.required_to_start(), contextlib.ExitStack() as on_failure:
            on_failure.callback(self._engine.dispose)
            self._writer, self._reader = (on_failure.enter_context(self._engine.connect()) for _ in range(2))
            found = self._revision()
            if found is None and not may_be_new:
                raise lost
            self._writer.exec_driver_sql("BEGIN IMMEDIATE")
            self._migrate()
            self.upgrading = True
            if found in (None, self._revision()):
                self.commit_upgrade()
            on_failure.pop_all()

    @contextlib.contextmanager
    def required_to_start(self) -> Iterator[None]:
        """Turns a database error in the block into a refusal to start."""
        try:
            yield
        except sa.exc.DBAPIError as error:
            raise OptionError(f"cannot use {self.path} ({error.orig}). If it is damaged, {RESTORE_ADVICE}") from error

    def _revision(self) -> str | None:
        return MigrationContext.configure(self._writer).get_current_revision()

    def _migrate(self) -> None:
        config = Config(attributes={"connection": self._writer})
        config.set_main_option("script_location", "splitreel_server.storage:migrations")
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise OptionError(f"{self.path} was written by a newer Splitreel: upgrade ({error})") from error

    def commit_upgrade(self) -> None:
        if self.upgrading:
            with self.required_to_start():
                self._writer.exec_driver_sql("COMMIT")
            self.upgrading = False

    def close(self) -> None:
        """Rolls back an upgrade that has not been committed."""
        with self._write_lock:
            self._reader.close()
            self._writer.close()
            self._engine.dispose()

    @property
    def reader(self) -> sa.Connection:
        """Gives the connection for the event loop. Only the writer can see an upgrade that is not yet committed."""
        return self._writer if self.upgrading else self._reader

    async def scan(self, read: Callable[[sa.Connection], T]) -> T:
        """Runs a read that may go through the whole table, on another thread where that is possible."""

        def on_own_connection() -> T:
            with self._engine.connect() as connection:
                return read(connection)

        return read(self.reader) if self.upgrading else await asyncio.to_thread(on_own_connection)

    def write(self, *statements: sa.Executable) -> None:
        """Runs the statements in one transaction."""
        with self._write_lock:
            self._writer.exec_driver_sql("BEGIN IMMEDIATE")
            try:
                for statement in statements:
                    self._writer.execute(statement)
                self._writer.exec_driver_sql("COMMIT")
            except Exception:
                self._writer.rollback()
                raise

    def truncate_log(self) -> None:
        """Empties the write-ahead log, which takes space and keeps deleted rows. On a full disk it may do nothing."""
        with self._write_lock, contextlib.suppress(sa.exc.OperationalError):
            self._writer.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()


def error_code(error: sa.exc.DBAPIError) -> int:
    """Returns SQLite's primary result code, which is the low byte of the extended one."""
    return getattr(error.orig, "sqlite_errorcode", 0) & 0xFF


def _configure(connection: sqlite3.Connection, _pool_entry: Any) -> None:
    connection.text_factory = _text_or_bytes
    for pragma in PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _text_or_bytes(data: bytes) -> str | bytes:
    """Keeps a value that is not UTF-8 as bytes. By default, one such value would fail the whole query."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
