"""A job as it is stored. Whether a worker has it now is not stored, so a crash leaves nothing to repair."""

from pydantic import BaseModel

from splitreel.request import ResolvedRequest
from splitreel.stats import Stats

ID_PATTERN = "video_[0-9a-f]{46}"  # 14 digits of the time in microseconds, and 32 random ones


class Failure(BaseModel):
    code: str
    message: str


class Record(BaseModel):
    id: str  # ids sort in the order of acceptance
    owner: str = "default"
    model: str
    fingerprint: str
    dtype: str | None  # None while `auto` has not been settled by a worker
    request: ResolvedRequest
    sent_prompt: str | None = None  # when a rewriter made the request's
    created_at: float
    idempotency_key: str | None = None  # a hash of it
    body_digest: str | None = None  # of what was sent with that key
    tries: int = 0  # workers lost in a row, with no further step saved
    saved_steps: int = 0
    finished_at: float | None = None
    error: Failure | None = None
    stats: Stats | None = None
    webhook_due: float | None = None
    webhook_tries: int = 0

    @property
    def completed(self) -> bool:
        return self.finished_at is not None and self.error is None
