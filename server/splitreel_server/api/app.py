"""Builds the FastAPI application, with the routes about the server itself and about sessions."""

import time
from collections.abc import Callable
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

import splitreel
from splitreel_server import metrics
from splitreel_server.api.errors import ApiError, add_error_handlers
from splitreel_server.api.keys import ApiKeys, bearer_digest
from splitreel_server.api.middleware import METHODS, AccessGuard, ResponseMetrics
from splitreel_server.api.sessions import COOKIE_SECONDS, Sessions
from splitreel_server.api.videos import ERRORS, video_routes
from splitreel_server.api.views import ModelEntry, ModelList, Status
from splitreel_server.jobs.model import ServedModel
from splitreel_server.jobs.queue import JobQueue

WEB = Path(__file__).parents[1] / "web"
PAGE_POLICY = "default-src 'self'; media-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
EXPOSED_HEADERS = ["openai-poll-after-ms", "retry-after", "x-should-retry", "x-video-id"]


def create_app(jobs: JobQueue, model: ServedModel, keys: ApiKeys | None, has_worker: Callable[[], bool]) -> FastAPI:
    app: FastAPI = FastAPIOffline(title="Splitreel", version=splitreel.__version__, redoc_url=None)
    sessions = Sessions(jobs.storage)
    app.include_router(video_routes(jobs, model))
    app.include_router(_server_routes(jobs, model, keys, has_worker))
    app.include_router(_session_routes(keys, sessions))
    app.mount("/static", StaticFiles(directory=WEB))
    add_error_handlers(app)

    origins = jobs.settings.cors_origins
    app.add_middleware(AccessGuard, keys=keys, sessions=sessions, origins=origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=METHODS,
            allow_headers=["*"],
            expose_headers=EXPOSED_HEADERS,
        )
    app.add_middleware(ResponseMetrics)
    return app


def _server_routes(
    jobs: JobQueue, model: ServedModel, keys: ApiKeys | None, has_worker: Callable[[], bool]
) -> APIRouter:
    router, started = APIRouter(tags=["server"], responses=ERRORS), int(time.time())

    def entry(name: str) -> ModelEntry:
        card = model.card
        return ModelEntry(
            id=name, created=started, defaults=card.defaults, limits=card.limits, abilities=card.abilities
        )

    @router.get("/v1/models")
    @router.get("/v1/models/", include_in_schema=False)
    async def models() -> ModelList:
        """The served model's card, under each of its names."""
        return ModelList(data=[entry(name) for name in model.names])

    @router.get("/v1/models/{model_id:path}")
    async def retrieve_model(model_id: str) -> ModelEntry:
        """One entry of the list. The slash in a hub id may be sent as it is, or as %2F."""
        if model_id not in model.names:
            message = f"this server has no such model: it serves {model.names[0]!r}"
            raise ApiError(404, "model_not_found", message, param="model")
        return entry(model_id)

    @router.get("/health")
    async def health() -> Status:
        """The API is alive."""
        return Status()

    def unready() -> ApiError | None:
        if jobs.closed or not has_worker():
            return ApiError(503, "not_ready", "no worker has the model loaded", retry_after=1)
        if not jobs.storage.folder.has_room():
            return ApiError(503, "disk_full", "the data folder's disk is nearly full", retry_after=30)
        if keys is not None and not keys.callers:
            return ApiError(503, "no_keys", "the key file holds no key that can be used", retry_after=1)
        return None

    metrics.ready.set_function(lambda: unready() is None)

    @router.get("/ready")
    async def ready() -> Status:
        """A worker has the model loaded, the disk has room, and the key file has not locked everyone out."""
        if error := unready():
            raise error
        return Status()

    @router.get("/metrics", response_class=PlainTextResponse)
    def scrape() -> Response:
        return Response(generate_latest(REGISTRY), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(WEB / "index.html", headers={"Content-Security-Policy": PAGE_POLICY})

    return router


def _session_routes(keys: ApiKeys | None, sessions: Sessions) -> APIRouter:
    router, name = APIRouter(tags=["server"], responses=ERRORS), sessions.cookie_name

    async def close_session(request: Request) -> None:
        if token := request.cookies.get(name):
            await sessions.close(token)

    @router.post("/session", status_code=204)
    async def sign_in(request: Request, response: Response) -> None:
        """Trades the key in the Authorization header for a cookie, since a video element cannot send a header."""
        if keys is not None:
            if (digest := bearer_digest(request.headers.get("authorization", ""))) is None:
                raise ApiError(401, "invalid_api_key", "a cookie is given only for a key")
            await close_session(request)  # The browser drops its old cookie, and so could never sign that out.
            secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
            token = await sessions.open(digest)
            response.set_cookie(name, token, COOKIE_SECONDS, secure=secure, httponly=True, samesite="strict")

    @router.delete("/session", status_code=204)
    async def sign_out(request: Request, response: Response) -> None:
        """Ends the session, so that no copy of its cookie works any more."""
        await close_session(request)
        response.delete_cookie(name, httponly=True, samesite="strict")

    return router
