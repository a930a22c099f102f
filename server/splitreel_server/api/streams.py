"""Follows a job as it runs. Each client reads the job's state or file at its own pace, and holds nobody up."""

import asyncio
import contextlib
import hashlib
import tempfile
from collections.abc import AsyncIterator
from typing import IO

from splitreel.errors import GenerationError
from splitreel.media.mp4 import copy_as_fragments
from splitreel_server.jobs.job import Attempt
from splitreel_server.jobs.queue import JobQueue
from splitreel_server.storage.errors import DamagedFile, StorageError
from splitreel_server.storage.record import JobRecord

READ_BYTES = 2**16


class StreamAborted(Exception):
    """Is raised to make uvicorn break the connection, which alone tells a client that its video is not whole."""


async def changes(jobs: JobQueue, record: JobRecord) -> AsyncIterator[JobRecord]:
    """Yields the job now and after each change, until it ends or the server stops."""
    job = jobs.active.get(record.id)
    while not jobs.closed:
        changed = jobs.next_change(record.id)
        # The job may have ended, or been deleted, between the request and the start of its response.
        record = job.record if job else (jobs.latest(record.id) or record)
        yield record
        if record.finished_at is not None or job is None:
            return
        await changed.wait()


async def last_change(jobs: JobQueue, record: JobRecord) -> JobRecord:
    async for latest in changes(jobs, record):
        record = latest
    return record


async def mp4_bytes(jobs: JobQueue, accepted: JobRecord) -> AsyncIterator[bytes]:
    """Yields the fragmented MP4 of one attempt from its start. It ends cleanly only once the job is complete."""
    folder, job = jobs.storage.folder, jobs.active.get(accepted.id)
    file: IO[bytes] | None = None
    followed: Attempt | None = None
    sent = hashlib.sha256()
    try:
        with contextlib.ExitStack() as files:
            async for record in changes(jobs, accepted):
                attempt = job.attempt if job else None
                if record.error is not None or followed not in (None, attempt):
                    break
                if file is None and record.completed:
                    file = files.enter_context(tempfile.TemporaryFile())
                    video = await jobs.storage.checked_content(record, "video")
                    await asyncio.to_thread(copy_as_fragments, video, file)
                    file.seek(0)
                elif file is None and attempt is not None and attempt.is_current and attempt.streamed_bytes:
                    file, followed = files.enter_context(folder.open_stream(record.id, attempt.number)), attempt
                while file is not None and (data := await asyncio.to_thread(file.read, READ_BYTES)):
                    sent.update(data)
                    yield data
                if record.completed:
                    if followed is None or sent.digest() == followed.stream_hash.digest():
                        return
                    break  # The stream's file was damaged or replaced while this client read it.
    except (
        FileNotFoundError,
        GenerationError,
        StorageError,
        DamagedFile,
    ) as error:  # The job's files are gone or damaged.
        raise StreamAborted from error
    raise StreamAborted
