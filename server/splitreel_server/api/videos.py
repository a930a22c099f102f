"""Serves the routes under /v1/videos."""

import asyncio
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import BaseModel, Field
from sse_starlette import EventSourceResponse

from splitreel.errors import RequestError
from splitreel.schema import Caseless, Frozen
from splitreel_server.api import bodies
from splitreel_server.api.errors import ApiError, ErrorBody
from splitreel_server.api.streams import changes, last_change, mp4_bytes
from splitreel_server.api.views import Deleted, VideoJob, VideoList, view
from splitreel_server.jobs.model import ServedModel
from splitreel_server.jobs.queue import JobQueue
from splitreel_server.storage.errors import DamagedFile
from splitreel_server.storage.folder import FILES, Variant
from splitreel_server.storage.job_store import JobFilter
from splitreel_server.storage.owners import Caller
from splitreel_server.storage.record import DAMAGED, ID_PATTERN, JobRecord, JobStatus

POLL_MS = 250
HEARTBEAT_SECONDS = 10
IdempotencyKey = Annotated[str | None, Header(max_length=255, description="A repeat gives the first request's job.")]
ERRORS: dict[int | str, dict[str, Any]] = {
    statuses: {"model": ErrorBody, "description": "An error that names its cause."} for statuses in ("4XX", "5XX")
}


BYTES = {"type": "string", "format": "binary"}
EVENT = {"type": "object", "properties": {"data": {"type": "string", "contentMediaType": bodies.JSON}}}


class ListQuery(Frozen):
    """Holds a list's parameters. An empty cursor or filter counts as left out, and an unknown parameter is refused."""

    after: str = Field("", pattern=f"^({ID_PATTERN})?$", description="A job's id.")
    limit: int = Field(20, ge=1, le=100)
    order: Caseless[Literal["asc", "desc"]] = "desc"
    status: Caseless[Literal[JobStatus, ""]] = ""
    model: str = Field("", max_length=1000, description="The name in the job's `model` field.")
    q: str = Field("", max_length=500, description="Words that must all occur in the prompt, in any case and order.")


def _caller_of(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


def _documented_response(*media_types: str, schema: dict[str, Any] = BYTES) -> dict[str, Any]:
    content = {kind: {"schema": schema} for kind in media_types}
    return {"response_class": Response, "responses": {200: {"content": content}}}


def _json(body: BaseModel) -> Response:
    return Response(body.model_dump_json(), headers={"openai-poll-after-ms": str(POLL_MS)}, media_type=bodies.JSON)


def _not_found() -> ApiError:
    return ApiError(404, "not_found", "there is no video with this id", param="video_id")


def _no_video_error(record: JobRecord) -> ApiError:
    if record.error == DAMAGED:
        return ApiError(500, DAMAGED.code, DAMAGED.message)
    if record.error is not None:
        return ApiError(409, record.error.code, f"the job has no video: {record.error.message}")
    return ApiError(409, "not_ready", "the video is not finished: poll the job, or open its stream")


async def _disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def video_routes(jobs: JobQueue, model: ServedModel) -> APIRouter:
    router = APIRouter(prefix="/v1/videos", tags=["videos"], responses=ERRORS)

    async def visible_job(request: Request, video_id: str) -> JobRecord:
        """Every route that names a job gets it from here, so none can show another owner's."""
        record = jobs.latest(video_id)
        if record is None or not _caller_of(request).may_see(record.owner):
            raise _not_found()
        return record

    named_job = Depends(visible_job)

    async def submit(request: Request, key: str | None) -> JobRecord:
        body, caller = await bodies.read_body(request), _caller_of(request)
        # This comes before the checks, which may have changed since the first request.
        if record := jobs.replay(caller, key, body.digest):
            return record
        asked = body.request(model)
        if model.rewriter is not None:
            jobs.check_room()  # before the rewriter is paid for a job that would be refused
            asked = await model.rewriter.rewrite(asked)
        resolved = await asyncio.to_thread(model.resolve, asked)
        return await jobs.submit(
            caller,
            resolved,
            key,
            body.digest,
            model=body.model or model.names[0],
            sent_prompt=None if asked.prompt == body.prompt else body.prompt,
            user=body.user,
            metadata=body.metadata,
        )

    async def checked_file(record: JobRecord, variant: Variant) -> Path:
        if not record.completed:
            raise _no_video_error(record)
        try:
            return await jobs.storage.checked_content(record, variant)
        except DamagedFile:
            if jobs.latest(record.id) is None:  # The job has just been deleted.
                raise _not_found() from None
            raise

    async def download(record: JobRecord, variant: Variant) -> Response:
        path, name = await checked_file(record, variant), f"{record.id}_{FILES[variant]}"
        return FileResponse(path, headers={"X-Video-Id": record.id}, filename=name, content_disposition_type="inline")

    @router.post("", response_model=VideoJob, openapi_extra=bodies.OPENAPI)
    async def create(request: Request, idempotency_key: IdempotencyKey = None) -> Response:
        """Answers once the job is on disk."""
        return _json(view(jobs, await submit(request, idempotency_key)))

    @router.post("/sync", openapi_extra=bodies.OPENAPI, **_documented_response("video/mp4"))
    async def create_and_wait(request: Request, idempotency_key: IdempotencyKey = None) -> Response:
        """Answers with the MP4. A client that leaves cancels the job, unless it gave an idempotency key."""
        record = await submit(request, idempotency_key)
        async with asyncio.TaskGroup() as tasks:
            ended, left = tasks.create_task(last_change(jobs, record)), tasks.create_task(_disconnected(request))
            ended.add_done_callback(lambda _: left.cancel())
            left.add_done_callback(lambda _: ended.cancel())
        if ended.cancelled():
            if not idempotency_key and record.id in jobs.active:
                await jobs.cancel(record)
            return Response(status_code=499)
        record = ended.result()
        if record.finished_at is None:
            retry_after = 5 if idempotency_key else None  # without a key, a retry would make a second job
            raise ApiError(503, "stopping", f"the server is stopping; {record.id} will resume", retry_after=retry_after)
        if record.error is not None and record.error.code != "cancelled":
            raise ApiError(500, record.error.code, f"{record.id} failed: {record.error.message}")
        return await download(record, "video")

    @router.get("/{video_id}", response_model=VideoJob)
    async def retrieve(record: Annotated[JobRecord, named_job]) -> Response:
        return _json(view(jobs, record))

    @router.get("", response_model=VideoList)
    async def list_videos(request: Request, query: Annotated[ListQuery, Query()]) -> Response:
        """The caller's jobs, or everyone's for an administrator."""
        for name in request.query_params:
            if len(set(request.query_params.getlist(name))) > 1:
                raise RequestError(f"{name} is given twice, with different values", name)
        caller, limit = _caller_of(request), query.limit
        search = JobFilter(
            owners=None if caller.admin else caller.owners,
            status=query.status or None,
            model=query.model or None,
            words=query.q,
            newest_first=query.order == "desc",
        )
        records = await jobs.search(search, query.after or None, limit + 1)
        page = [view(jobs, record) for record in records[:limit]]
        first, last = (page[0].id, page[-1].id) if page else (None, None)
        return _json(VideoList(data=page, has_more=len(records) > limit, first_id=first, last_id=last))

    @router.delete("/{video_id}")
    async def delete(record: Annotated[JobRecord, named_job]) -> Deleted:
        """Stops the job, and removes its record and files."""
        await jobs.delete(record)
        return Deleted(id=record.id)

    @router.post("/{video_id}/cancel")
    async def cancel(record: Annotated[JobRecord, named_job]) -> VideoJob:
        """Stops the job and keeps its record. A job that has already ended is returned as it is."""
        return view(jobs, await jobs.cancel(record))

    @router.get("/{video_id}/content", **_documented_response("video/mp4", "image/jpeg"))
    async def content(record: Annotated[JobRecord, named_job], variant: Caseless[Variant] = "video") -> Response:
        return await download(record, variant)

    @router.get("/{video_id}/stream", **_documented_response("video/mp4"))
    async def stream(request: Request, record: Annotated[JobRecord, named_job]) -> Response:
        """Fragmented MP4, sent while it is decoded. If the job fails or restarts, the connection is broken."""
        if request.scope["http_version"] == "1.0":
            message = "HTTP/1.0 cannot tell a broken stream from a whole one: use HTTP/1.1, in any proxy too"
            raise ApiError(505, "http_version_not_supported", message)
        if record.finished_at is not None:
            await checked_file(record, "video")  # while an error can still be the answer
        headers = {"X-Accel-Buffering": "no", "Cache-Control": "no-store"}
        return StreamingResponse(mp4_bytes(jobs, record), headers=headers, media_type="video/mp4")

    @router.get("/{video_id}/events", **_documented_response("text/event-stream", schema=EVENT))
    async def events(record: Annotated[JobRecord, named_job]) -> Response:
        """Server-sent events, each the whole job, until it ends."""
        updates = changes(jobs, record)
        return EventSourceResponse(
            (view(jobs, each).model_dump_json() async for each in updates), ping=HEARTBEAT_SECONDS
        )

    return router
