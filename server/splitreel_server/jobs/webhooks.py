"""Announces each job that ends to the operator's URL, at least once, as Standard Webhooks specifies.

The database records when each announcement is next due, so a restart loses none.
"""

import asyncio
import json
import logging
import random
import time
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

import httpx
from standardwebhooks import Webhook

from splitreel_server import metrics
from splitreel_server.jobs.outbound import new_client, retry_after
from splitreel_server.jobs.queue import JobQueue
from splitreel_server.storage.errors import StorageError
from splitreel_server.storage.record import JobRecord
from splitreel_server.tasks import repeat

log = logging.getLogger(__name__)

MAX_CONCURRENT = 16
POLL_SECONDS = 0.2
TIMEOUT_SECONDS = 10
LONGEST_PAUSE_SECONDS = 600
GIVE_UP_SECONDS = 72 * 3600
JITTER = 0.25  # Each pause grows by a random share, up to this one.
OVERLOADED = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT)
LONGEST_THROTTLE_SECONDS = 60
STORAGE_PAUSE_SECONDS = 10


class DeliveryFailure(NamedTuple):
    """Says why the receiver did not take a webhook."""

    cause: str
    status: int | None = None
    retry_after: float | None = None


async def deliver_forever(jobs: JobQueue) -> None:
    async with new_client() as client:
        await repeat("webhooks", WebhookSender(jobs, client).deliver_due, POLL_SECONDS)


def retry_pause(earlier_tries: int, asked_for: float | None) -> float:
    """Backs off exponentially, and never returns less than the receiver asked for."""
    backoff: float = min(2**earlier_tries, LONGEST_PAUSE_SECONDS)
    return max(backoff, asked_for or 0) * random.uniform(1, 1 + JITTER)


class WebhookSender:
    """Sends the webhooks that are due, and stores when to try each failed one again."""

    def __init__(self, jobs: JobQueue, client: httpx.AsyncClient) -> None:
        self._jobs, self._client = jobs, client
        self._url, self._signer = str(jobs.settings.webhook_url), Webhook(jobs.settings.webhook_key)
        self._disabled = False
        self._paused_until = 0.0  # on the monotonic clock

    async def deliver_due(self) -> None:
        if self._disabled or time.monotonic() < self._paused_until:
            return
        due = self._jobs.storage.records.webhooks_due(time.time(), limit=MAX_CONCURRENT)
        # A receiver that asks for the job must find it ended.
        await asyncio.gather(*(self._deliver(record) for record in due if record.id not in self._jobs.active))

    async def _deliver(self, record: JobRecord) -> None:
        failure = await self._send(record)
        if failure is None:
            outcome, due = "delivered", None
        else:
            self._note_receiver_status(failure)
            due = _next_try(record, failure)
            outcome = "abandoned" if due is None else "retried"
            log.warning("a webhook was not taken (%s), and is %s", failure.cause, outcome, extra={"job": record.id})
        metrics.webhooks.labels(outcome).inc()
        try:
            await self._jobs.storage.update([record.id], webhook_due=due, webhook_tries=record.webhook_tries + 1)
        except StorageError:  # The webhook stays due, and would otherwise be sent again at once.
            self._pause(STORAGE_PAUSE_SECONDS)

    async def _send(self, record: JobRecord) -> DeliveryFailure | None:
        event_id, now = record.id.replace("video_", "evt_"), datetime.now(UTC)
        event = {
            "id": event_id,
            "object": "event",
            "created_at": int(record.finished_at or 0),
            "type": "video.completed" if record.completed else "video.failed",
            "data": {"id": record.id, "owner": record.owner},
        }
        body = json.dumps(event)
        headers = {
            "content-type": "application/json",
            "webhook-id": event_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(event_id, now, body),
        }
        self._client.cookies.clear()  # One reply must not affect the next request.
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                self._client.stream("POST", self._url, content=body, headers=headers) as reply,
            ):
                if reply.is_success:
                    return None
                return DeliveryFailure(f"status {reply.status_code}", reply.status_code, retry_after(reply))
        except Exception as error:  # httpx does not wrap every error that a reply can cause.
            return DeliveryFailure(type(error).__name__)  # The message may hold the URL, and that may hold a token.

    def _note_receiver_status(self, failure: DeliveryFailure) -> None:
        """Some statuses are about the receiver as a whole, and so apply to the other webhooks too."""
        if failure.status == HTTPStatus.GONE and not self._disabled:
            self._disabled = True
            log.error("the webhook receiver answered 410 Gone: later webhooks are held until the server restarts")
        elif failure.status in OVERLOADED:
            self._pause(min(failure.retry_after or 1, LONGEST_THROTTLE_SECONDS))

    def _pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)


def _next_try(record: JobRecord, failure: DeliveryFailure) -> float | None:
    now = time.time()
    if failure.status == HTTPStatus.GONE or now - (record.finished_at or 0) >= GIVE_UP_SECONDS:
        return None
    return now + retry_pause(record.webhook_tries, failure.retry_after)
