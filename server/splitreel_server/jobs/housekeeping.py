"""Repeats the server's periodic tasks: keeping the disk's reserve, saving statistics, expiry and webhooks."""

import asyncio
import time
from functools import partial

from splitreel_server.jobs.queue import JobQueue
from splitreel_server.jobs.webhooks import deliver_forever
from splitreel_server.storage.errors import StorageError
from splitreel_server.tasks import errors_logged, repeat, retry_until_done

EXPIRY_BATCH = 100


async def run_periodic_tasks(jobs: JobQueue) -> None:
    """Runs until it is cancelled. Every task writes to the data folder, so none begins before that is allowed."""
    storage = jobs.storage
    await storage.writable.wait()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(repeat("reserve", partial(storage.io, storage.folder.keep_reserve)))
        tasks.create_task(repeat("progress", partial(save_stats, jobs)))
        tasks.create_task(repeat("expiry", partial(expire_jobs, jobs)))
        if jobs.settings.webhook_url is not None:
            tasks.create_task(retry_until_done("webhooks", partial(deliver_forever, jobs)))


async def save_stats(jobs: JobQueue) -> None:
    """Stores the seconds of the running jobs, so that they still count if the server is killed."""
    running = {job_id: attempt.stats for job_id, attempt in jobs.running().items()}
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
