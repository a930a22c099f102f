"""Runs the application in uvicorn, with limits on each connection.

uvicorn limits neither the size of a request's headers nor the time that a request takes to arrive, and middleware
sees a request only once its headers are in memory. So this file extends uvicorn's protocol class, which is not part of
its public API. No other file imports uvicorn, and pyproject.toml bounds its version for this one.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from http import HTTPStatus

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from splitreel_server.api.errors import ApiError

DRAIN_SECONDS = 2  # how long responses get to end when the server stops
HEADER_SECONDS = 10
BODY_SECONDS = 30
MAX_HEADER_BYTES = 2**16  # including the URL
MAX_PIPELINED = 100  # requests that wait behind the one being answered
PIECE_BYTES = 2**12  # The limits are checked after each piece of this size.


class LimitedProtocol(HttpToolsProtocol):
    """Closes a connection whose request is too large or too slow. No clock runs while a response is awaited."""

    _timer: asyncio.TimerHandle | None = None
    _reading_body = False
    _header_bytes = 0  # since the parser last gave out headers or body, so it also counts a chunked body's trailers

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()

    def data_received(self, data: bytes) -> None:
        for start in range(0, len(data), PIECE_BYTES):
            if self.transport.is_closing():
                return
            piece = data[start : start + PIECE_BYTES]
            self._header_bytes += len(piece)
            super().data_received(piece)
            if self._header_bytes > MAX_HEADER_BYTES:
                message = f"a request's URL and headers may have {MAX_HEADER_BYTES} bytes"
                self._refuse(ApiError(431, "headers_too_large", message))
            elif len(self.pipeline) > MAX_PIPELINED:
                self.transport.abort()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._reading_body, self._header_bytes = True, 0
        self._restart_timer()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._reading_body, self._header_bytes = False, 0
        self._restart_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._restart_timer()

    @property
    def _all_answered(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _restart_timer(self) -> None:
        self._stop_timer()
        if self.pipeline or self.transport.is_closing():
            return
        if self._reading_body:
            self._timer = self.loop.call_later(BODY_SECONDS, self._time_out, "body", BODY_SECONDS)
        elif self._all_answered:
            self._timer = self.loop.call_later(HEADER_SECONDS, self._time_out, "headers", HEADER_SECONDS)

    def _time_out(self, part: str, seconds: float) -> None:
        if self._reading_body or self._header_bytes:
            message = f"the request's {part} did not arrive within {seconds:g} s"
            self._refuse(ApiError(408, "request_timeout", message, retry_after=1))
        else:
            self.transport.close()  # An idle client would take a reply for the answer to its next request.

    def _may_answer(self) -> bool:
        """An error can be sent only if it would not be mixed up with another response."""
        if self.transport.is_closing() or self.pipeline:
            return False
        if self._reading_body:
            return not self.cycle.response_started
        return self._all_answered

    def _refuse(self, error: ApiError) -> None:
        if self._may_answer():
            response = error.response()
            lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode(), b"connection: close"]
            lines += [name + b": " + value for name, value in response.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.close()


class HttpServer(uvicorn.Server):
    """Runs uvicorn with those limits, and leaves signals and logging to the caller."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=LimitedProtocol,
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=DRAIN_SECONDS,
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` handles signals itself, so that jobs are saved before connections close
