"""Changes to rows and files, off the event loop, in an order that a crash at any point cannot spoil."""

import asyncio
import errno
import sqlite3
from collections.abc import Callable
from typing import Any

from sqlalchemy.exc import OperationalError

from splitreel_server.errors import ApiError
from splitreel_server.jobs.folder import DataFolder
from splitreel_server.jobs.record import Record
from splitreel_server.jobs.store import Store

MAX_INTERRUPTIONS = 3


class StorageError(ApiError):
    def __init__(self, cause: str, full: bool) -> None:
        code = "disk_full" if full else "storage_error"
        super().__init__(503, code, f"the server's data folder cannot be written: {cause}", retry_after=30)


class Ledger:
    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder
        if not folder.has_room():
            folder.release_reserve()
        self.store = Store(folder.database)
        for job_id in folder.marked():
            record = self.store.get(job_id)
            if record is not None and record.completed and not folder.content(job_id, "video").exists():
                self.store.delete([job_id])  # a delete that was cut short
                record = None
            unfinished = record is not None and record.finished_at is None
            folder.tidy(job_id, "state" if unfinished else "video" if record and record.completed else "nothing")

    async def io(self, work: Callable[..., Any], *args: Any) -> Any:
        """Work that may be repeated. Trouble that passes is waited out, since it is no reason to fail a job."""
        interruptions = 0
        while True:
            try:
                return await asyncio.to_thread(work, *args)
            except OSError as error:
                interruptions += error.errno == errno.EINTR  # a signal that was meant for the server reached ffmpeg
                if error.errno not in (errno.EMFILE, errno.ENFILE, errno.EINTR) or interruptions > MAX_INTERRUPTIONS:
                    raise StorageError(str(error.strerror), error.errno in (errno.ENOSPC, errno.EDQUOT)) from error
            except OperationalError as error:
                full = getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
                raise StorageError(str(error.orig), full) from error
            await asyncio.sleep(0.5)

    async def _essential(self, work: Callable[..., Any], *args: Any) -> None:
        try:
            await self.io(work, *args)
        except StorageError:
            await self.io(self.folder.release_reserve)
            await self.io(self.store.truncate_log)
            await self.io(work, *args)

    async def insert(self, record: Record) -> None:
        await self.io(self.store.insert, record)

    async def update(self, job_ids: list[str], **values: Any) -> None:
        await self._essential(self.store.update, job_ids, values)

    async def finish(self, record: Record) -> None:
        """A failed job's files go first, to make room for its row. A completed job's go last."""
        if not record.completed:
            await self.io(self.folder.tidy, record.id, "nothing")
        await self.update([record.id], **record.model_dump(include={"finished_at", "error", "stats", "webhook_due"}))
        if record.completed:
            await self.io(self.folder.tidy, record.id, "video")

    async def erase(self, job_ids: list[str]) -> None:
        def erase() -> None:
            for job_id in job_ids:
                self.folder.withdraw(job_id)  # first, since on a full disk that makes room for the row's removal
            self.store.delete(job_ids)
            for job_id in job_ids:
                self.folder.tidy(job_id, "nothing")

        await self._essential(erase)
