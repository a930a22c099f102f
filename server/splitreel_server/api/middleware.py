"""Checks who sent each request, and counts the responses."""

import re
import time

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitreel_server import metrics
from splitreel_server.api.errors import ApiError
from splitreel_server.api.keys import ApiKeys, bearer_digest
from splitreel_server.api.sessions import Sessions
from splitreel_server.settings import is_loopback
from splitreel_server.storage.owners import Caller

PROBES = ("/health", "/ready")
METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")


class AccessGuard:
    """Refuses a request, or puts its sender in `request.state.caller`."""

    def __init__(self, app: ASGIApp, keys: ApiKeys | None, sessions: Sessions, origins: tuple[str, ...]) -> None:
        self._app, self._keys, self._sessions, self._origins = app, keys, sessions, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(HTTPConnection(scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> ApiError | None:
        path, headers = request.scope["path"], request.headers
        # With no key, any site could point its own name at 127.0.0.1, and its pages would count as ours.
        if self._keys is None and not is_loopback(re.sub(r":[0-9]*$", "", headers.get("host", "")).strip("[]")):
            return ApiError(403, "wrong_host", "a server with no --api-key answers only to localhost's names")
        if path in (*PROBES, "/") or path.startswith("/static/"):
            return None
        if self._is_foreign(request):
            return ApiError(403, "wrong_origin", "pages of this origin are refused: --cors-origins does not name it")
        request.state.caller = self._caller_of(request)
        if request.state.caller is None:
            return ApiError(401, "invalid_api_key", "send a valid key in the header Authorization: Bearer KEY")
        return None

    def _caller_of(self, request: HTTPConnection) -> Caller | None:
        if self._keys is None:
            return Caller()
        digest = bearer_digest(request.headers.get("authorization", ""))
        if digest is None and (token := request.cookies.get(self._sessions.cookie_name)):
            digest = self._sessions.digest_of_key(token)
        return self._keys.callers.get(digest or "")

    def _is_foreign(self, request: HTTPConnection) -> bool:
        """Says whether a browser sent this for a page that is neither ours nor allowed."""
        headers = request.headers
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin in self._origins or site in ("same-origin", "none"):
            return False
        if site is None:  # not a browser, or one on plain HTTP, where it sends only the origin
            return origin is not None and origin.partition("://")[2] != headers.get("host")
        followed_a_link = request.scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        return not followed_a_link


class ResponseMetrics:
    """Counts and times each response, and adds the headers that all responses share."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()

        async def measured(message: Message) -> None:
            if message["type"] == "http.response.start":
                method = scope["method"] if scope["method"] in METHODS else "other"
                route = getattr(scope.get("route"), "path", "other")
                metrics.http_requests.labels(method, route, message["status"]).inc()
                metrics.http_seconds.labels(method, route).observe(time.perf_counter() - began)
                headers = MutableHeaders(scope=message)
                headers.setdefault("x-content-type-options", "nosniff")
                headers.setdefault("cache-control", "private, no-cache")  # jobs change, and so does the page's code
            await send(message)

        await self._app(scope, receive, measured)
