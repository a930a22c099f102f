"""Calls another HTTP server, for the webhooks and the prompt rewriter."""

import re
import ssl
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx

LONGEST_RETRY_AFTER_SECONDS = 72 * 3600


def new_client(verify: ssl.SSLContext | bool = True) -> httpx.AsyncClient:
    """Makes a client that follows no redirect. The caller sets the time limit, for a whole exchange."""
    return httpx.AsyncClient(timeout=None, verify=verify, event_hooks={"response": [_drop_location]})


async def _drop_location(reply: httpx.Response) -> None:
    """httpx parses a redirect's address even when it does not follow it, and raises if that is malformed."""
    reply.headers.pop("location", None)


def retry_after(reply: httpx.Response) -> float | None:
    """Returns the seconds that the reply's Retry-After asks for, or None if it is absent, unreadable or absurd."""
    value = reply.headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        seconds = float(value)
    else:
        try:
            date = parsedate_to_datetime(value)
        except (ValueError, OverflowError):
            return None
        seconds = (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return max(seconds, 0) if seconds <= LONGEST_RETRY_AFTER_SECONDS else None
