"""Telling the operator's URL of each job that ends, at least once. What is owed is in the database."""

import asyncio
import contextlib
import json
import logging
import time
from datetime import UTC, datetime

import httpx
from standardwebhooks import Webhook

from splitreel_server import metrics
from splitreel_server.jobs.ledger import StorageError
from splitreel_server.jobs.queue import JobQueue
from splitreel_server.jobs.record import Record

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
LONGEST_PAUSE_SECONDS = 600
GIVE_UP_SECONDS = 72 * 3600


async def deliver_forever(jobs: JobQueue, url: str, key: bytes) -> None:
    signer = Webhook(key)

    async def send(record: Record) -> str | None:
        """None if the receiver took it, and otherwise why not."""
        event_id, now = record.id.replace("video_", "evt_"), datetime.now(UTC)
        kind = "video.completed" if record.completed else "video.failed"
        event = {"id": event_id, "object": "event", "created_at": int(record.finished_at or 0), "type": kind}
        body = json.dumps(event | {"data": {"id": record.id}})
        headers = {"content-type": "application/json", "webhook-id": event_id}
        headers |= {
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": signer.sign(event_id, now, body),
        }
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                client.stream("POST", url, content=body, headers=headers) as reply,
            ):
                return None if reply.is_success else f"status {reply.status_code}"
        except (httpx.HTTPError, TimeoutError) as error:
            return type(error).__name__  # the message may hold the URL, and that a token

    async def deliver(record: Record) -> None:
        problem, due = await send(record), None
        if problem and time.time() - (record.finished_at or 0) < GIVE_UP_SECONDS:
            due = time.time() + min(2**record.webhook_tries, LONGEST_PAUSE_SECONDS)
        outcome = "delivered" if not problem else "retried" if due else "abandoned"
        metrics.webhooks.labels(outcome).inc()
        if problem:
            log.warning("a webhook was not taken (%s), and is %s", problem, outcome, extra={"job": record.id})
        with contextlib.suppress(StorageError):  # it stays due, and is sent again
            await jobs.ledger.update([record.id], webhook_due=due, webhook_tries=record.webhook_tries + 1)

    async with httpx.AsyncClient(follow_redirects=False, timeout=None) as client:
        while True:
            due = jobs.ledger.store.webhooks_due(time.time(), limit=16)
            # A receiver that asks for the job must find it ended.
            await asyncio.gather(*(deliver(record) for record in due if record.id not in jobs.active))
            await asyncio.sleep(0.2)
