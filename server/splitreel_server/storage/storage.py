"""Changes rows and files off the event loop, in an order that leaves them consistent after a crash at any point."""

import asyncio
import errno
import logging
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy.exc import DBAPIError

from splitreel_server.storage.database import Database, error_code
from splitreel_server.storage.errors import DamagedFile, StorageError
from splitreel_server.storage.folder import DataFolder, Keep, Variant
from splitreel_server.storage.integrity import TRANSIENT_ERRORS, check_by_decoding, check_file
from splitreel_server.storage.job_store import JobStore
from splitreel_server.storage.record import JobRecord
from splitreel_server.tasks import errors_logged

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_INTERRUPTIONS = 3
ENDING_FIELDS = {"finished_at", "error", "stats", "saved_steps", "file_checksums", "webhook_due"}


class Storage:
    """Joins the job database (`records`) and the data folder (`folder`), and turns their errors into StorageError."""

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder
        if not folder.has_room():
            folder.release_reserve()
        self.database = Database(folder.database, may_be_new=not folder.holds_jobs())
        self.records = JobStore(self.database)
        self.writable = asyncio.Event()  # Until this is set, the data folder is as the last server left it.

    def begin_writing(self) -> None:
        """Commits an upgrade of the database, and cleans up after the last server. The first write also does this."""
        if self.writable.is_set():
            return
        self.database.commit_upgrade()
        self.writable.set()
        self.database.truncate_log()  # The last server may have been killed in a delete.
        for job_id in self.folder.ids_with_work_folder():
            with errors_logged("cleanup", job_id):
                self._recover(job_id)

    def _recover(self, job_id: str) -> None:
        record = self.records.get(job_id)
        if record is None:
            self.folder.remove_empty_work_folder(job_id)
        elif record.request is None:
            pass  # A damaged row cannot say which files matter, so they stay until the job is deleted.
        elif record.finished_at is None:
            self.folder.clean_up(job_id, "state")
        elif not record.completed:
            self.folder.clean_up(job_id, "nothing")
        elif self.folder.content(job_id, "video").parent.exists():
            self.folder.clean_up(job_id, "video")
        else:  # A delete was cut short.
            self._erase([job_id])

    async def io(self, work: Callable[..., T], *args: Any) -> T:
        """Runs `work` on another thread. It is repeated after a transient error, which is no reason to fail a job."""
        interruptions = 0
        while True:
            try:
                return await asyncio.to_thread(work, *args)
            except OSError as error:
                if error.errno == errno.EINTR:  # A signal that was meant for the server reached ffmpeg.
                    interruptions += 1
                if error.errno not in TRANSIENT_ERRORS or interruptions > MAX_INTERRUPTIONS:
                    raise StorageError(str(error.strerror), error.errno in (errno.ENOSPC, errno.EDQUOT)) from error
            except DBAPIError as error:
                raise StorageError(str(error.orig), error_code(error) == sqlite3.SQLITE_FULL) from error
            await asyncio.sleep(0.5)

    async def write(self, work: Callable[..., None], *args: Any) -> None:
        self.begin_writing()
        await self.io(work, *args)

    async def write_even_if_full(self, work: Callable[..., None], *args: Any) -> None:
        """Writes, and gives up the disk's reserve if the write fails without it."""
        try:
            await self.write(work, *args)
        except StorageError:
            await self.io(self.folder.release_reserve)
            await self.io(self.database.truncate_log)
            await self.write(work, *args)

    async def update(self, job_ids: list[str], **values: Any) -> None:
        await self.write_even_if_full(self.records.update, job_ids, values)

    async def clean_up(self, job_id: str, keep: Keep) -> None:
        """Removes a job's files except for `keep`. An error is only logged, and the next start tries again."""
        with errors_logged("cleanup", job_id):
            await self.write(self.folder.clean_up, job_id, keep)

    async def finish(self, record: JobRecord) -> None:
        """Stores a job's end. A failed job's files are removed first, to make room, and a completed job's last."""
        if not record.completed:
            await self.clean_up(record.id, "nothing")
        await self.update([record.id], **record.model_dump(include=ENDING_FIELDS))
        if record.completed:
            await self.clean_up(record.id, "video")

    async def erase(self, job_ids: list[str]) -> None:
        await self.write_even_if_full(self._erase, job_ids)

    def _erase(self, job_ids: list[str]) -> None:
        for job_id in job_ids:
            self.folder.remove_video(job_id)  # On a full disk, this makes room for removing the row.
        self.records.delete(job_ids)
        for job_id in job_ids:
            self.folder.clean_up(job_id, "nothing")

    async def checked_content(self, record: JobRecord, variant: Variant) -> Path:
        """Returns the path of a completed job's file. Raises DamagedFile unless the file is whole."""
        path, checksums = self.folder.content(record.id, variant), record.file_checksums or {}
        try:
            if variant in checksums:
                await self.io(check_file, path, checksums[variant])
                return path
            frames = record.request.num_frames if record.request and variant == "video" else 1
            checksum = await self.io(check_by_decoding, path, frames)
        except DamagedFile as error:
            log.error("%s", error, extra={"job": record.id})
            raise
        if self.writable.is_set():
            with errors_logged("checksums", record.id):
                await self.write(self.records.update, [record.id], {"file_checksums": checksums | {variant: checksum}})
        return path
