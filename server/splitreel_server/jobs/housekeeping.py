"""The chores that the server repeats for as long as it runs."""

import time

from splitreel_server.jobs.queue import JobQueue
from splitreel_server.storage.errors import StorageError
from splitreel_server.tasks import errors_logged

EXPIRY_BATCH = 100


async def keep_reserve(jobs: JobQueue) -> None:
    await jobs.storage.io(jobs.storage.folder.keep_reserve)


async def save_stats(jobs: JobQueue) -> None:
    """Stores the seconds of the running jobs, so that they still count if the server is killed."""
    running = {job_id: job.attempt.stats for job_id, job in jobs.active.items() if job.attempt}
    if running and jobs.storage.folder.has_room():
        await jobs.storage.write(jobs.storage.records.update_stats, running)


async def expire_jobs(jobs: JobQueue) -> None:
    """Deletes the jobs that are older than --ttl."""
    while (ttl := jobs.settings.ttl) is not None:
        expired = jobs.storage.records.finished_before(time.time() - ttl, limit=EXPIRY_BATCH)
        job_ids = [record.id for record in expired if record.id not in jobs.active]
        if not job_ids:
            return
        try:
            await jobs.storage.erase(job_ids)
        except StorageError:
            for job_id in job_ids:  # One job that cannot be removed must not keep the others.
                with errors_logged("expiry", job_id):
                    await jobs.storage.erase([job_id])
            return
        if len(expired) < EXPIRY_BATCH:
            return
