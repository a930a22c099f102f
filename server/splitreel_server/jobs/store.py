"""The job database: SQLite in WAL mode.

A read takes microseconds and never waits for a writer, so it runs on the event loop. A write waits for the
disk, so it belongs on another thread.
"""

import contextlib
import threading
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from splitreel.errors import OptionError
from splitreel_server.jobs.record import Record

# FULL: a commit survives a power cut. secure_delete: a deleted prompt does not linger in a free page.
PRAGMAS = ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON")


class Store:
    def __init__(self, path: Path) -> None:
        url = sa.URL.create("sqlite", database=str(path))
        self._engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", hide_parameters=True)
        sa.event.listen(self._engine, "connect", lambda raw, _: [raw.execute(f"PRAGMA {each}") for each in PRAGMAS])
        self._write_lock = threading.Lock()
        try:
            self._writer, self._reader = self._engine.connect(), self._engine.connect()
            self._migrate()
        except CommandError as error:
            raise OptionError(f"{path} was written by a newer Splitreel: upgrade ({error})") from error
        except sa.exc.DBAPIError as error:
            raise OptionError(f"cannot open {path}: {error.orig}") from error
        self._jobs = sa.Table("jobs", sa.MetaData(), autoload_with=self._reader)  # the migrations define it
        self._by_id = self._jobs.select().where(self._jobs.c.id == sa.bindparam("id"))
        self.truncate_log()  # the last server may have been killed in a delete

    def _migrate(self) -> None:
        config = Config(attributes={"connection": self._writer})
        config.set_main_option("script_location", "splitreel_server.jobs:migrations")
        self._writer.exec_driver_sql("BEGIN IMMEDIATE")  # a migration happens whole or not at all
        command.upgrade(config, "head")
        self._writer.exec_driver_sql("COMMIT")

    def close(self) -> None:
        with self._write_lock:
            self._reader.close()
            self._writer.close()
            self._engine.dispose()

    def _read(self, query: sa.Select[Any], **parameters: Any) -> list[Record]:
        return [Record.model_validate(row._asdict()) for row in self._reader.execute(query, parameters).all()]

    def get(self, job_id: str) -> Record | None:
        return next(iter(self._read(self._by_id, id=job_id)), None)

    def with_idempotency_key(self, key: str) -> Record | None:
        return next(iter(self._read(self._jobs.select().where(self._jobs.c.idempotency_key == key))), None)

    def page(self, after: str | None, limit: int, newest_first: bool) -> list[Record]:
        """`after` need not exist any more, so that a client may delete while it pages."""
        job_id = self._jobs.c.id
        query = self._jobs.select().order_by(job_id.desc() if newest_first else job_id).limit(limit)
        return self._read(query if after is None else query.where(job_id < after if newest_first else job_id > after))

    def unfinished(self) -> list[Record]:
        return self._read(self._jobs.select().where(self._jobs.c.finished_at.is_(None)))

    def finished_before(self, moment: float, limit: int) -> list[Record]:
        return self._read(self._jobs.select().where(self._jobs.c.finished_at <= moment).limit(limit))

    def webhooks_due(self, moment: float, limit: int) -> list[Record]:
        due = self._jobs.c.webhook_due
        return self._read(self._jobs.select().where(due <= moment).order_by(due).limit(limit))

    def insert(self, record: Record) -> None:
        with self._write_lock:
            self._writer.execute(self._jobs.insert(), record.model_dump(mode="json"))

    def update(self, job_ids: list[str], values: dict[str, Any]) -> None:
        with self._write_lock:
            self._writer.execute(self._jobs.update().where(self._jobs.c.id.in_(job_ids)).values(values))

    def delete(self, job_ids: list[str]) -> None:
        with self._write_lock:
            self._writer.execute(self._jobs.delete().where(self._jobs.c.id.in_(job_ids)))
        self.truncate_log()

    def truncate_log(self) -> None:
        """The write-ahead log takes space, and keeps old copies of rows. On a full disk this may have to wait."""
        with self._write_lock, contextlib.suppress(sa.exc.OperationalError):
            self._writer.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()
