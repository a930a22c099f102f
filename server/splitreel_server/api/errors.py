"""Answers every kind of error with an HTTP status and a body in the form of the OpenAI API."""

import logging
import math
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from splitreel.errors import RequestError
from splitreel_server.jobs.attempts import INTERNAL_ERROR
from splitreel_server.jobs.queue import IdempotencyConflict, QueueFull
from splitreel_server.jobs.rewriter import RewriterError
from splitreel_server.storage.errors import DamagedFile, StorageError

log = logging.getLogger(__name__)

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(BaseModel):
    """Names an error's cause, and the parameter at fault if there is one."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    """Is the body of every response that reports an error."""

    error: ErrorDetail


class ApiError(Exception):
    """Refuses a request with this status, code and message."""

    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.retry_after = status, code, param, retry_after

    def response(self) -> Response:
        kind = TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        body = ErrorBody(error=ErrorDetail(message=str(self), type=kind, param=self.param, code=self.code))
        # The openai package retries a 409 or a 5xx unless it is told that the answer will stay the same.
        headers = {"Retry-After": str(self.retry_after)} if self.retry_after else {"x-should-retry": "false"}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return Response(body.model_dump_json(), self.status, headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    """Starlette logs a traceback for an error that only the handler for `Exception` takes, so each kind is named."""
    from_requests = ApiError, RequestError, RequestValidationError, HTTPException, ClientDisconnect
    from_jobs = QueueFull, IdempotencyConflict, RewriterError, StorageError, DamagedFile, DBAPIError
    for kind in (*from_requests, *from_jobs, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    response = _as_api_error(error).response()
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, "invalid_request", str(error), param=error.param)
        case RequestValidationError():
            problem = error.errors()[0]
            name, message = problem["loc"][-1], problem["msg"]
            if problem["type"] == "extra_forbidden":
                name, message = ascii(name)[1:-1][:80], "unknown parameter"
            return ApiError(400, "invalid_request", f"{name}: {message}", param=name)
        case HTTPException():
            return ApiError(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail)
        case IdempotencyConflict():
            return ApiError(409, "idempotency_conflict", "this Idempotency-Key was used with another request")
        case QueueFull():
            return ApiError(429, "queue_full", "the queue is full", retry_after=5)
        case RewriterError():
            retry_after = None if error.pause is None else max(1, math.ceil(error.pause))
            return ApiError(502, error.code, str(error), param="prompt", retry_after=retry_after)
        case StorageError():
            return ApiError(503, error.code, str(error), retry_after=30)
        case DamagedFile():
            return ApiError(500, error.code, str(error))
        case DBAPIError():
            message = f"the job database cannot be read: {error.orig}"
            log.error("%s", message)
            return ApiError(500, "storage_error", message)
    return ApiError(500, INTERNAL_ERROR.code, INTERNAL_ERROR.message)
