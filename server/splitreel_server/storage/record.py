"""Defines a job as it is stored. Whether a worker has it is not stored, so a crash leaves nothing to repair."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat
from typing_extensions import TypedDict

from splitreel.request import ResolvedRequest
from splitreel.stats import Stats
from splitreel_server.storage.owners import DEFAULT_OWNER

ID_PATTERN = "video_[0-9a-f]{46}"  # 14 digits of the time in microseconds, and 32 random ones
Dtype = Annotated[str, Field(pattern="^(float32|bfloat16)$")]
JobStatus = Literal["queued", "in_progress", "completed", "failed"]


class JobFailure(BaseModel):
    """Says why a job has no video."""

    code: str
    message: str


DAMAGED = JobFailure(
    code="damaged", message="the job's row in the database is damaged: delete the job and make it again"
)


class PartialStats(TypedDict):
    """Holds the time that has been spent on a job that is not complete."""

    seconds: dict[str, FiniteFloat]  # by stage, over all tries


class JobRecord(BaseModel):
    """Holds one row of the jobs table."""

    id: str  # ids sort in the order of acceptance
    owner: str = DEFAULT_OWNER
    model: str
    fingerprint: str
    demo_variant: str | None = None  # see ServedModel.demo_variant
    dtype: Dtype | None = None  # None while `auto` has not been settled by a worker
    request: ResolvedRequest | None  # None if the row is damaged
    sent_prompt: str | None = None  # the client's own text, if a rewriter made the request's prompt
    user: str | None = None
    metadata: dict[str, str] | None = None
    created_at: FiniteFloat = 0
    idempotency_key: str | None = None  # see stored_idempotency_key
    body_digest: str | None = None  # the hash of the request that was sent with that key
    tries: int = Field(default=0, ge=0)  # interruptions in a row, with no further step saved
    saved_steps: int = Field(default=0, ge=0)  # once the job has ended, the steps that were done
    finished_at: FiniteFloat | None = None
    error: JobFailure | None = None
    stats: Stats | PartialStats | None = None
    file_checksums: dict[str, str] | None = None  # by variant; a video of release 0.1.0 has none until it is read
    webhook_due: FiniteFloat | None = None
    webhook_tries: int = Field(default=0, ge=0, le=1_000_000)

    @property
    def completed(self) -> bool:
        return self.finished_at is not None and self.error is None

    @property
    def prompt(self) -> str:
        """Gives the prompt as the client sent it."""
        return self.sent_prompt or (self.request.prompt if self.request else "")

    def as_damaged(self) -> "JobRecord":
        """Returns a failed job that shows nothing of what the client sent, since that can no longer be trusted."""
        kept = self.model_dump(include={"id", "owner", "model", "created_at", "webhook_due", "webhook_tries"})
        finished_at = self.finished_at or self.created_at
        return JobRecord(**kept, fingerprint="", request=None, finished_at=finished_at, error=DAMAGED)
