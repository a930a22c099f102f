"""What the API process and a worker say to each other. They share nothing else: no disk and no database."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from splitreel.options import EngineOptions
from splitreel.request import ResolvedRequest
from splitreel.stats import Stage, Stats
from splitreel.subprocesses import Message
from splitreel_server.storage.record import JobFailure


class StartWorker(Message):
    kind: Literal["start"] = "start"
    options: EngineOptions
    index: int
    workers_on_host: int = 1  # the workers that share its machine's cores, itself included
    host_memory_share: int | None = None  # of the memory that was free before any of them started
    save_every: float


class RunAttempt(Message):
    """The payload is the state to resume from, if there is one."""

    kind: Literal["run"] = "run"
    job: str
    attempt: int
    request: ResolvedRequest


class CancelAttempt(Message):
    kind: Literal["cancel"] = "cancel"
    attempt: int


class StopWorker(Message):
    """Send the running job's last state, and exit."""

    kind: Literal["stop"] = "stop"


class WorkerReady(Message):
    kind: Literal["ready"] = "ready"
    fingerprint: str
    dtype: str
    devices: list[str]
    budget: int


class WorkerHeartbeat(Message):
    kind: Literal["heartbeat"] = "heartbeat"
    stalled_seconds: float  # since the running job last finished a block
    idle_seconds: float = 0  # since the worker last used a second of CPU time


class WorkerFailed(Message):
    """A worker's last words. `permanent` is for a fault in the model or the options, which a restart will not mend."""

    kind: Literal["fatal"] = "fatal"
    cause: str
    permanent: bool
    blameless: bool = False  # The running job did not cause this, so it does not count as one of its tries.


class AttemptEvent(Message):
    attempt: int


class StageProgress(AttemptEvent):
    kind: Literal["progress"] = "progress"
    stage: Stage
    done: int
    total: int
    seconds: float | None  # that the last unit took


class SavedState(AttemptEvent):
    kind: Literal["state"] = "state"
    steps: int


class VideoChunk(AttemptEvent):
    """The payload is the next bytes of the fragmented MP4."""

    kind: Literal["chunk"] = "chunk"


class AttemptEnded(AttemptEvent):
    """With neither stats nor an error, the attempt was cancelled."""

    kind: Literal["end"] = "end"
    stats: Stats | None = None
    error: JobFailure | None = None
    worker_leaves: bool = False  # The worker must be started again, so it takes no further job.


WORKER_MESSAGES: TypeAdapter[Message] = TypeAdapter(
    Annotated[
        StartWorker
        | RunAttempt
        | CancelAttempt
        | StopWorker
        | WorkerReady
        | WorkerHeartbeat
        | WorkerFailed
        | StageProgress
        | SavedState
        | VideoChunk
        | AttemptEnded,
        Field(discriminator="kind"),
    ]
)
