"""Defines the messages between the API process and a worker. The two share no disk and no database."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from splitreel.options import EngineOptions
from splitreel.request import ResolvedRequest
from splitreel.stats import Stage, Stats
from splitreel.subprocesses import Message
from splitreel_server.storage.record import JobFailure


class StartWorker(Message):
    """Tells a new worker to load the model."""

    kind: Literal["start"] = "start"
    options: EngineOptions
    index: int
    workers_on_host: int = 1  # the workers that share its machine's cores, itself included
    host_memory_share: int | None = None  # its share of the bytes that were free before any of them started
    save_every: float


class RunAttempt(Message):
    """Tells the worker to run a job. The payload is the state to resume from, if there is one."""

    kind: Literal["run"] = "run"
    job: str
    attempt: int
    request: ResolvedRequest


class CancelAttempt(Message):
    """Tells the worker to stop an attempt, if it is still running it."""

    kind: Literal["cancel"] = "cancel"
    attempt: int


class StopWorker(Message):
    """Tells the worker to send the running job's last state, and exit."""

    kind: Literal["stop"] = "stop"


class WorkerReady(Message):
    """Reports that the model is loaded, and with what memory budget."""

    kind: Literal["ready"] = "ready"
    fingerprint: str
    dtype: str
    devices: list[str]
    budget: int


class WorkerHeartbeat(Message):
    """Reports that the process is alive, and how long its job has been without progress."""

    kind: Literal["heartbeat"] = "heartbeat"
    stalled_seconds: float  # since the running job last finished a block
    idle_seconds: float = 0  # since the worker last used a second of CPU time


class WorkerFailed(Message):
    """Reports why the worker cannot continue."""

    kind: Literal["fatal"] = "fatal"
    cause: str
    permanent: bool  # The fault is in the model or the options, so a restart will not help.
    blameless: bool = False  # The running job did not cause this, so it does not count as one of its tries.


class AttemptEvent(Message):
    """Is the base of the reports about one attempt at a job."""

    attempt: int


class StageProgress(AttemptEvent):
    """Reports how many of a stage's steps or chunks are done."""

    kind: Literal["progress"] = "progress"
    stage: Stage
    done: int
    total: int
    seconds: float | None  # the time that the last step or chunk took


class SavedState(AttemptEvent):
    """Carries, as its payload, the state from which the job can resume."""

    kind: Literal["state"] = "state"
    steps: int


class VideoChunk(AttemptEvent):
    """Carries, as its payload, the next bytes of the fragmented MP4."""

    kind: Literal["chunk"] = "chunk"


class AttemptEnded(AttemptEvent):
    """Reports the result. An attempt with neither stats nor an error was cancelled."""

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
