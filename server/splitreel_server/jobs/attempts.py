"""Stores what a worker reports about its attempt at a job. No error here leaves a job stuck or ends the server."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

from splitreel.errors import GenerationError
from splitreel.stats import Stats
from splitreel_server.jobs.job import Attempt, Job
from splitreel_server.jobs.queue import JobQueue
from splitreel_server.storage.errors import DamagedFile, StorageError
from splitreel_server.storage.record import JobFailure
from splitreel_server.tasks import errors_logged, log_error

log = logging.getLogger(__name__)

MAX_TRIES = 3
INTERNAL_ERROR = JobFailure(code="internal_error", message="the server failed, and its log has the cause")


class AttemptRecorder:
    """Stores the resume state, video bytes and result of an attempt, unless the attempt has been superseded."""

    def __init__(self, jobs: JobQueue) -> None:
        self._jobs, self._storage, self._folder = jobs, jobs.storage, jobs.storage.folder

    @contextlib.asynccontextmanager
    async def _using_files(self, attempt: Attempt) -> AsyncIterator[None]:
        """Holds the lock on the job's files. An error in the block interrupts the attempt, and the job tries again."""
        job = attempt.job
        try:
            async with job.files_lock:
                yield
            return
        except GenerationError as error:  # ffmpeg cannot use these frames, and would fail on them again.
            self._jobs.end(job, JobFailure(code=error.code, message=str(error)))
            return
        except (StorageError, DamagedFile) as error:
            failure = JobFailure(code=error.code, message=str(error))
            log.error("%s", error, extra={"job": job.record.id})
        except Exception:
            failure = INTERNAL_ERROR
            log_error("job files", job.record.id)
        attempt.send_cancel(attempt.number)
        await self.interrupt(attempt, failure)

    async def load_state(self, attempt: Attempt) -> bytes:
        job_id = attempt.job.record.id
        async with self._using_files(attempt):
            try:
                return await self._storage.io(self._folder.read_state, job_id)
            except StorageError as error:
                log.warning("starts again, since its saved state cannot be read: %s", error, extra={"job": job_id})
                if attempt.is_current:
                    await self._storage.clean_up(job_id, "nothing")
        return b""

    async def save_state(self, attempt: Attempt, steps: int, data: bytes | memoryview) -> None:
        async with self._using_files(attempt):
            if attempt.is_current:
                await self._storage.io(self._folder.write_state, attempt.job.record.id, data)
                attempt.made_progress = True
                await self._save_progress(attempt.job, saved_steps=steps, tries=0, stats=attempt.stats)

    async def append(self, attempt: Attempt, data: bytes | memoryview) -> None:
        async with self._using_files(attempt):
            if attempt.is_current:
                await self._storage.io(self._folder.append, attempt.job.record.id, attempt.number, data)
                attempt.stream_hash.update(data)
                attempt.streamed_bytes += len(data)
                self._jobs.notify(attempt.job.record.id)

    async def complete(self, attempt: Attempt, stats: Stats) -> None:
        """Makes the job's files from its stream and ends the job. The worker is already on its next job meanwhile."""
        job, began = attempt.job, time.perf_counter()
        async with self._using_files(attempt):
            if attempt.is_current:
                self._jobs.decode_rate = stats["seconds"]["decode"] / job.pixels
                attempt.advance("encode", 0, 1)
                self._jobs.notify(job.record.id)
                frames, checksum = job.request.num_frames, attempt.stream_hash.hexdigest()
                checksums = await self._storage.io(
                    self._folder.publish, job.record.id, attempt.number, frames, checksum
                )
                seconds = stats["seconds"] | {"encode": time.perf_counter() - began}
                stats["seconds"] = attempt.with_earlier_seconds(seconds)
                self._jobs.end(job, None, stats=stats, file_checksums=checksums)

    async def interrupt(self, attempt: Attempt, cause: JobFailure, counts_as_try: bool = True) -> None:
        """Puts the job back at its old place in the queue, or fails it if MAX_TRIES in a row made no progress."""
        if not attempt.is_current:
            return
        job, attempt.interrupted = attempt.job, True
        tries = job.record.tries
        if counts_as_try and not attempt.made_progress and not self._jobs.closed:
            tries += 1
            if tries >= MAX_TRIES:
                message = f"{MAX_TRIES} tries in a row got no further: {cause.message}"
                self._jobs.end(job, JobFailure(code=cause.code, message=message))
                return
        async with job.files_lock:
            if job.ending is None:
                await self._storage.clean_up(job.record.id, "state")  # This comes first, to free a full disk.
                await self._save_progress(job, tries=tries, stats=attempt.stats)
        self._jobs.enqueue(job)

    async def _save_progress(self, job: Job, **values: Any) -> None:
        """Stores figures that the job can continue without, so an error here is only logged."""
        job.record = job.record.model_copy(update=values)
        with errors_logged("progress", job.record.id):
            await self._storage.write(self._storage.records.update, [job.record.id], values)
