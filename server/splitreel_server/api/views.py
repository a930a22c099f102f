"""Defines the JSON that clients receive."""

from typing import Literal

from pydantic import BaseModel, Field

from splitreel.card import Abilities, Limits
from splitreel.request import ResolvedRequest, VideoSettings
from splitreel.stats import Stats
from splitreel_server.jobs.job import percent
from splitreel_server.jobs.queue import JobQueue
from splitreel_server.metrics import JobStage
from splitreel_server.storage.record import JobFailure, JobRecord, JobStatus, PartialStats


class VideoJob(BaseModel):
    """Describes a job with the fields of OpenAI's video object, and our own."""

    id: str
    object: Literal["video"] = "video"
    model: str
    owner: str
    user: str | None
    metadata: dict[str, str] | None
    status: JobStatus
    progress: int = Field(ge=0, le=100)
    created_at: int
    completed_at: int | None
    expires_at: int | None
    prompt: str
    seconds: str = Field(description="From the first frame to the last.")
    size: str
    error: JobFailure | None
    request: ResolvedRequest | None = Field(description="Null only if the job's row is damaged.")
    stage: JobStage | None
    step: int = Field(description="Denoising steps done.")
    queue_position: int | None = Field(description="1 for the job that goes next.")
    eta_seconds: float | None
    stats: Stats | PartialStats | None = Field(description="Once the job has ended. Only `seconds` if it failed.")


class VideoList(BaseModel):
    """Holds one page of jobs."""

    object: Literal["list"] = "list"
    data: list[VideoJob]
    has_more: bool
    first_id: str | None
    last_id: str | None


class Deleted(BaseModel):
    """Confirms that a job has been deleted."""

    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: Literal[True] = True


class ModelEntry(BaseModel):
    """Describes the served model under one of its names."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "splitreel"
    defaults: VideoSettings
    limits: Limits
    abilities: Abilities


class ModelList(BaseModel):
    """Lists the served model under each of its names."""

    object: Literal["list"] = "list"
    data: list[ModelEntry]


class Status(BaseModel):
    """Answers a health or readiness probe."""

    status: Literal["ok"] = "ok"


def view(jobs: JobQueue, record: JobRecord) -> VideoJob:
    job = jobs.active.get(record.id)
    record, attempt = (job.record, job.attempt) if job else (record, None)
    request, ended, ttl = record.request, record.finished_at, jobs.settings.ttl
    total_steps = request.num_inference_steps if request else 1
    steps = total_steps if record.completed else min(record.saved_steps, total_steps)
    if attempt is not None and attempt.stage != "text":
        steps, progress = attempt.steps_done, percent(attempt.stage, attempt.done, attempt.total)
    else:
        progress = 100 if record.completed else percent("denoise", steps, total_steps)
    eta = attempt.eta_seconds if attempt else None
    return VideoJob(
        id=record.id,
        model=record.model,
        owner=record.owner,
        user=record.user,
        metadata=record.metadata,
        status=jobs.status(record),
        progress=progress,
        created_at=int(record.created_at),
        completed_at=None if ended is None else int(ended),
        expires_at=None if ended is None or ttl is None else int(ended + ttl),
        prompt=record.prompt,
        seconds=f"{max(request.num_frames - 1, 1) / request.fps:.6g}" if request else "",
        size=f"{request.width}x{request.height}" if request else "",
        error=record.error,
        request=request,
        stage=attempt.stage if attempt else None,
        step=steps,
        queue_position=jobs.position(record.id),
        eta_seconds=None if eta is None else round(eta, 2),
        stats=None if ended is None else record.stats,
    )
