"""Queries the jobs table. A damaged row is read as a failed job, and affects no other."""

import logging
import re
import sqlite3
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from splitreel_server.storage.database import Database, error_code
from splitreel_server.storage.record import ID_PATTERN, JobRecord, JobStatus, PartialStats
from splitreel_server.storage.rows import COLUMNS, from_row, searchable, to_columns, to_row

log = logging.getLogger(__name__)

# The columns have no types here, so that `rows.py` sees each value exactly as it is stored.
JOBS = sa.table("jobs", *map(sa.column, COLUMNS))
ROWID = sa.column("rowid", sa.Integer)
BY_ID = JOBS.select().where(JOBS.c.id == sa.bindparam("id"))
HAS_VALID_ID = JOBS.c.id.op("GLOB", is_comparison=True)("video_" + "[0-9a-f]" * 46)


@dataclass(frozen=True)
class JobFilter:
    """Selects and orders the jobs of a list."""

    owners: list[str] | None = None  # None stands for every owner
    status: JobStatus | None = None
    model: str | None = None
    words: str = ""
    newest_first: bool = True


class JobStore:
    """Reads and writes job records. Its writes wait for the disk, so they are called through `Storage.write`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reported: set[str] = set()  # the ids of damaged rows that are already in the log

    def get(self, job_id: str) -> JobRecord | None:
        return next(iter(self._read(BY_ID, id=job_id)), None)

    def with_idempotency_key(self, key: str) -> JobRecord | None:
        return next(iter(self._read(JOBS.select().where(JOBS.c.idempotency_key == key))), None)

    def newest_id(self) -> str | None:
        return self._database.reader.scalar(
            sa.select(JOBS.c.id).where(HAS_VALID_ID).order_by(JOBS.c.id.desc()).limit(1)
        )

    async def page(self, search: JobFilter, after: str | None, limit: int, running: Collection[str]) -> list[JobRecord]:
        """Returns the jobs after the id `after`. That job need not exist, so a client may delete while it pages."""
        job_id = JOBS.c.id
        query = JOBS.select().where(HAS_VALID_ID, *_conditions(search, running)).limit(limit)
        query = query.order_by(job_id.desc() if search.newest_first else job_id)
        if after is not None:
            query = query.where(job_id < after if search.newest_first else job_id > after)
        return await self._database.scan(lambda connection: self._read(query, connection))

    def unfinished(self) -> list[JobRecord]:
        return self._read(JOBS.select().where(JOBS.c.finished_at.is_(None)))

    def finished_before(self, moment: float, limit: int) -> list[JobRecord]:
        return self._read(JOBS.select().where(JOBS.c.finished_at <= moment).limit(limit))

    def webhooks_due(self, moment: float, limit: int) -> list[JobRecord]:
        due = JOBS.c.webhook_due
        return self._read(JOBS.select().where(due <= moment).order_by(due).limit(limit))

    def insert(self, record: JobRecord) -> None:
        self._database.write(JOBS.insert().values(to_row(record)))

    def update(self, job_ids: list[str], values: dict[str, Any]) -> None:
        self._database.write(JOBS.update().where(JOBS.c.id.in_(job_ids)).values(to_columns(values)))

    def update_stats(self, stats_by_id: Mapping[str, PartialStats]) -> None:
        """Stores the seconds of running jobs. A job that has ended in the meantime keeps its final figures."""
        unfinished = JOBS.update().where(JOBS.c.finished_at.is_(None))
        updates = [
            unfinished.where(JOBS.c.id == job_id).values(to_columns({"stats": stats}))
            for job_id, stats in stats_by_id.items()
        ]
        self._database.write(*updates)

    def delete(self, job_ids: list[str]) -> None:
        try:
            self._database.write(JOBS.delete().where(JOBS.c.id.in_(job_ids)))
        except sa.exc.DatabaseError as error:
            if error_code(error) != sqlite3.SQLITE_CORRUPT:
                raise
            self._rewrite_without(job_ids)
        self._database.truncate_log()

    def _rewrite_without(self, job_ids: list[str]) -> None:
        """SQLite cannot delete a row that it cannot parse or that disagrees with an index, but it can empty a table."""
        log.warning("rewriting the jobs table to remove a damaged row")
        copy = (
            "CREATE TEMP TABLE kept AS SELECT * FROM jobs WHERE rowid NOT IN (SELECT rowid FROM jobs WHERE id IN :ids)"
        )
        self._database.write(
            sa.text(copy).bindparams(sa.bindparam("ids", job_ids, expanding=True)),
            sa.text("DELETE FROM jobs"),
            sa.text("INSERT INTO jobs SELECT * FROM kept"),
            sa.text("DROP TABLE kept"),
        )

    def _read(
        self, query: sa.Select[Any], connection: sa.Connection | None = None, **parameters: Any
    ) -> list[JobRecord]:
        connection = connection or self._database.reader
        try:
            rows = [row._asdict() for row in connection.execute(query, parameters)]
        except sa.exc.DatabaseError as error:
            if error_code(error) != sqlite3.SQLITE_CORRUPT:
                raise
            rowids = connection.scalars(query.with_only_columns(ROWID, maintain_column_froms=True), parameters).all()
            rows = [_salvage(connection, rowid) for rowid in rowids]
        records = []
        for row in rows:
            if isinstance(row["id"], str) and re.fullmatch(ID_PATTERN, row["id"]):
                record, damaged = from_row(row)
                records.append(record)
                self.report_damage(record.id, damaged)
            else:
                self.report_damage(ascii(row["id"])[:80], {"id"})
        return records

    def report_damage(self, job_id: str, columns: set[str]) -> None:
        if columns and job_id not in self._reported:
            self._reported.add(job_id)
            names = ", ".join(sorted(columns))
            log.error("the row of %s in the database is damaged (%s)", job_id, names, extra={"job": job_id})


def _conditions(search: JobFilter, running: Collection[str]) -> list[sa.ColumnElement[bool]]:
    conditions = [sa.func.instr(JOBS.c.search_text, word) > 0 for word in set(searchable(search.words).split())]
    if search.owners is not None:
        conditions.append(JOBS.c.owner.in_(search.owners))
    if search.model is not None:
        conditions.append(JOBS.c.model == search.model)
    error = sa.func.coalesce(JOBS.c.error, "null")  # Release 0.1.0 stored JSON's null.
    match search.status:
        case "queued":
            conditions += [JOBS.c.finished_at.is_(None), JOBS.c.id.not_in(running)]
        case "in_progress":
            conditions.append(JOBS.c.id.in_(running))
        case "completed":
            conditions += [JOBS.c.finished_at.is_not(None), error == "null"]
        case "failed":
            conditions.append(error != "null")
    return conditions


def _salvage(connection: sa.Connection, rowid: int) -> dict[str, Any]:
    """Reads one row. If SQLite cannot parse it, only its id and owner are left, in the index on those two."""
    try:
        return connection.execute(JOBS.select().where(ROWID.in_([rowid]))).one()._asdict()
    except (sa.exc.DatabaseError, sa.exc.NoResultFound):
        # The plus sign keeps SQLite from looking the row up in the table.
        query = "SELECT id, owner FROM jobs INDEXED BY ix_jobs_owner_id WHERE +rowid = ?"
        return dict.fromkeys(COLUMNS) | connection.exec_driver_sql(query, (rowid,)).one()._asdict()
