"""A refusal, in the form of the OpenAI API."""

from pydantic import BaseModel
from starlette.responses import Response

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


class ApiError(Exception):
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
