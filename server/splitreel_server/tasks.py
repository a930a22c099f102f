"""Runs background tasks so that an error in one is logged and does not end the server."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator

from splitreel_server import metrics

log = logging.getLogger(__name__)

RETRY_SECONDS = 1


def log_error(task: str, job_id: str | None = None) -> None:
    """Logs and counts the exception that is being handled."""
    metrics.task_errors.labels(task).inc()
    log.exception("the %s task failed", task, extra={"job": job_id})


@contextlib.contextmanager
def errors_logged(task: str, job_id: str | None = None) -> Iterator[None]:
    """Logs and counts an exception in the block, and lets the caller continue."""
    try:
        yield
    except Exception:
        log_error(task, job_id)


async def retry_until_done(task: str, work: Callable[[], Awaitable[None]], job_id: str | None = None) -> None:
    """Runs `work` again after each error, until it returns."""
    while True:
        with errors_logged(task, job_id):
            return await work()
        await asyncio.sleep(RETRY_SECONDS)


async def repeat(task: str, work: Callable[[], Awaitable[None]], pause_seconds: float = 1) -> None:
    """Runs `work` for as long as the server does, with a pause after each run."""
    while True:
        await retry_until_done(task, work)
        await asyncio.sleep(pause_seconds)
