"""Takes each job from its acceptance to its end. Every change of a job's state happens on the event loop."""

import asyncio
import bisect
import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

from splitreel.errors import OptionError
from splitreel.request import ResolvedRequest
from splitreel.stats import Stats
from splitreel_server import metrics
from splitreel_server.jobs.job import Attempt, Job
from splitreel_server.jobs.model import ServedModel
from splitreel_server.settings import ServeSettings
from splitreel_server.storage.errors import StorageError
from splitreel_server.storage.job_store import JobFilter
from splitreel_server.storage.owners import Caller, stored_idempotency_key
from splitreel_server.storage.record import DAMAGED, JobFailure, JobRecord, JobStatus
from splitreel_server.storage.storage import Storage
from splitreel_server.tasks import errors_logged, retry_until_done

log = logging.getLogger(__name__)

CANCELLED = JobFailure(code="cancelled", message="the job was cancelled")
MODEL_CHANGED = JobFailure(code="model_changed", message="the server was restarted with another model or dtype")
CANCEL_SECONDS = 20  # how long a client waits for a cancel to reach the disk


class QueueFull(Exception):
    """As many jobs are waiting as --max-queue allows."""


class IdempotencyConflict(Exception):
    """The caller has already used this Idempotency-Key with another request."""


class JobQueue:
    """Holds the unfinished jobs in memory, gives them to workers in order, and stores each change."""

    def __init__(self, storage: Storage, settings: ServeSettings, model: ServedModel) -> None:
        self.storage, self.settings, self._model = storage, settings, model
        self.dtype: str | None = None
        with storage.database.required_to_start():
            unfinished, newest = storage.records.unfinished(), storage.records.newest_id()
        self.active = {record.id: Job(record, record.request) for record in unfinished if record.request}
        self.waiting = sorted(self.active)  # the ids of the jobs that no worker has, with the next one first
        self.closed = False
        self.decode_rate = 0.0  # the seconds per pixel that the last video took to decode
        self._damaged = [record.id for record in unfinished if record.request is None]
        self._admission = asyncio.Lock()  # held while a job is accepted
        self._arrival = asyncio.Event()
        self._changes: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self._clock = int(newest[6:20], 16) if newest else 0  # the time in the newest id, in microseconds

    def latest(self, job_id: str) -> JobRecord | None:
        """Returns the job's present record, from memory if it is unfinished and otherwise from the database."""
        if job_id in self.active:
            return self.active[job_id].record
        record = self.storage.records.get(job_id)
        if record is not None and record.finished_at is None:  # The start did not find this row, so it will never run.
            self.storage.records.report_damage(job_id, {"id", "finished_at"})
            return record.as_damaged()
        return record

    def status(self, record: JobRecord) -> JobStatus:
        if (job := self.active.get(record.id)) is not None:
            return "queued" if job.attempt is None else "in_progress"
        if record.finished_at is None:  # The job has ended since this record was read.
            return "in_progress"
        return "completed" if record.error is None else "failed"

    async def search(self, wanted: JobFilter, after: str | None, limit: int) -> list[JobRecord]:
        """Returns a page of jobs. Rows are read on another thread, so each job's status is checked again afterwards."""
        found: list[JobRecord] = []
        while len(found) < limit:
            rows = await self.storage.records.page(wanted, after, limit, list(self.running()))
            for row in rows:
                record = self.latest(row.id) if row.finished_at is None else row
                if record is not None and wanted.status in (None, self.status(record)):
                    found.append(record)
            if len(rows) < limit:
                break
            after = rows[-1].id
        return found[:limit]

    def running(self) -> dict[str, Attempt]:
        """Returns the attempts that workers have, by job id. The metrics call this from another thread."""
        return {job.record.id: attempt for job in list(self.active.values()) if (attempt := job.attempt)}

    def position(self, job_id: str) -> int | None:
        """Returns a waiting job's place in the queue, which is 1 for the job that goes next."""
        index = bisect.bisect_left(self.waiting, job_id)
        return index + 1 if self.waiting[index : index + 1] == [job_id] else None

    def next_change(self, job_id: str) -> asyncio.Event:
        """Returns an event that is set when the job changes or the queue closes. Take it before looking at the job."""
        return self._changes.setdefault(job_id, asyncio.Event())

    def notify(self, *job_ids: str) -> None:
        for job_id in job_ids:
            if (event := self._changes.pop(job_id, None)) is not None:
                event.set()

    def _notify_unfinished(self) -> None:
        self.notify(*(job_id for job_id in list(self._changes) if job_id in self.active))

    def close(self) -> None:
        self.closed = True
        self.notify(*list(self._changes))

    def check_model(self, dtype: str | None) -> None:
        """Refuses the start if unfinished jobs need another model or dtype, unless they may be failed instead.

        `dtype` is None while `auto` has not been settled by a worker. This stores nothing.
        """
        if self.settings.on_model_change == "refuse" and (others := self._incompatible_jobs(dtype)):
            record = others[0].record
            raise OptionError(
                f"{len(others)} unfinished jobs belong to another model or dtype ({record.model}, "
                f"{record.dtype or 'auto'}): serve that until they end, or give --on-model-change fail"
            )
        self.dtype = dtype

    def _incompatible_jobs(self, dtype: str | None) -> list[Job]:
        return [
            job
            for job in self.active.values()
            if not self._model.can_finish(job.record) or (dtype and job.record.dtype not in (None, dtype))
        ]

    async def confirm_start(self) -> None:
        """Fails the jobs that cannot run here, and stores the dtype of the others.

        This waits until a worker has accepted the model, so that a start that is refused loses no job.
        """
        self.storage.begin_writing()
        async with self._admission:
            await asyncio.gather(*(self.end(job, MODEL_CHANGED) for job in self._incompatible_jobs(self.dtype)))
            if unsettled := [job for job in self.active.values() if job.record.dtype is None]:
                await self.storage.update([job.record.id for job in unsettled], dtype=self.dtype)
                for job in unsettled:
                    job.record.dtype = self.dtype
        while self._damaged:
            job_id = self._damaged.pop()
            with errors_logged("ending a job", job_id):
                await self.storage.update([job_id], error=DAMAGED.model_dump(), **self._ending_times(announce=True))
            metrics.finished.labels("failed", DAMAGED.code).inc()

    def replay(self, caller: Caller, idempotency_key: str | None, body_digest: str) -> JobRecord | None:
        """Returns the job that this caller has already made with the idempotency key, if there is one."""
        if not idempotency_key:
            return None
        for owner in caller.owners:
            record = self.storage.records.with_idempotency_key(stored_idempotency_key(owner, idempotency_key))
            if record is not None:
                if record.request is not None and record.body_digest != body_digest:
                    raise IdempotencyConflict
                return record
        return None

    def check_room(self) -> None:
        if len(self.waiting) >= self.settings.max_queue:
            raise QueueFull
        if not self.storage.folder.has_room():
            raise StorageError("its disk is nearly full", full=True)

    async def submit(
        self, caller: Caller, request: ResolvedRequest, idempotency_key: str | None, body_digest: str, **fields: Any
    ) -> JobRecord:
        """Stores a new job and queues it. `fields` are the record's other fields that come from the client."""
        async with self._admission:
            if record := self.replay(caller, idempotency_key, body_digest):
                return record
            self.check_room()
            self._clock = max(self._clock + 1, time.time_ns() // 1000)
            record = JobRecord(
                id=f"video_{self._clock:014x}{secrets.token_hex(16)}",
                owner=caller.owner,
                fingerprint=self._model.fingerprint,
                demo_variant=self._model.demo_variant,
                dtype=self.dtype,
                request=request,
                created_at=time.time(),
                idempotency_key=stored_idempotency_key(caller.owner, idempotency_key) if idempotency_key else None,
                body_digest=body_digest if idempotency_key else None,
                **fields,
            )
            self.active[record.id] = job = Job(record, request)  # A list may show the row before the insert returns.
            async with job.files_lock:
                try:
                    await self.storage.write(self.storage.records.insert, record)
                except Exception:
                    del self.active[record.id]
                    raise
            log.info("accepted", extra={"job": record.id})
            self.enqueue(job)
        return record

    def enqueue(self, job: Job) -> None:
        if job.ending is None:
            job.attempt = None
            bisect.insort(self.waiting, job.record.id)
            self._arrival.set()
            self._notify_unfinished()

    async def take(self, send_cancel: Callable[[int], None]) -> Attempt:
        """Waits for the next job, and for room on the disk."""
        while not self.waiting or self.closed or not self.storage.folder.has_room():
            self._arrival.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._arrival.wait()
        job = self.active[self.waiting.pop(0)]
        if not job.started:
            job.started = True
            metrics.queue_seconds.observe(time.time() - job.record.created_at)
        earlier_seconds = job.record.stats["seconds"] if job.record.stats else {}
        job.attempt = Attempt(job, send_cancel, self.decode_rate * job.pixels, earlier_seconds)
        self._notify_unfinished()
        return job.attempt

    def end(self, job: Job, error: JobFailure | None, announce: bool = True, **fields: Any) -> asyncio.Task[None]:
        """Ends the job at once, unless it has ended already. The returned task is done when the end is on disk."""
        if job.ending is None:
            if position := self.position(job.record.id):
                del self.waiting[position - 1]
            if job.attempt is not None and error is not None:
                job.attempt.send_cancel(job.attempt.number)
            changes = job.work_done() | self._ending_times(announce) | {"error": error} | fields
            job.ending = asyncio.create_task(self._record_end(job, job.record.model_copy(update=changes)))
        return job.ending

    def _ending_times(self, announce: bool) -> dict[str, Any]:
        now = time.time()
        return {"finished_at": now, "webhook_due": now if announce and self.settings.webhook_url else None}

    async def _record_end(self, job: Job, ended: JobRecord) -> None:
        async with job.files_lock:
            await retry_until_done("ending a job", partial(self.storage.finish, ended), ended.id)
        self._notify_unfinished()
        job.record = ended
        self.active.pop(ended.id, None)
        with errors_logged("metrics", ended.id):
            _report_end(ended)

    async def cancel(self, record: JobRecord, announce: bool = True) -> JobRecord:
        """Cancels the job and returns its record. A job that has ended stays as it is."""
        if (job := self.active.get(record.id)) is None:
            return self.latest(record.id) or record
        written, _ = await asyncio.wait([self.end(job, CANCELLED, announce)], timeout=CANCEL_SECONDS)
        if not written:
            raise StorageError("the job has stopped, but its end is not on disk yet", full=False)
        return job.record

    async def delete(self, record: JobRecord) -> None:
        await self.cancel(record, announce=False)
        await self.storage.erase([record.id])
        log.info("deleted", extra={"job": record.id})


def _report_end(record: JobRecord) -> None:
    about = {"job": record.id}
    if record.error is None:
        log.info("completed", extra=about)
        metrics.finished.labels("completed", "").inc()
        metrics.observe_video(cast(Stats, record.stats))
    elif record.error == CANCELLED:
        log.info("cancelled", extra=about)
        metrics.finished.labels("cancelled", CANCELLED.code).inc()
    else:
        log.info("failed: %s", record.error.message, extra=about)
        metrics.finished.labels("failed", record.error.code).inc()
