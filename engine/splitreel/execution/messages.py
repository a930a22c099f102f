"""What the leader and a follower say to each other outside of the collectives."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from splitreel.options import EngineOptions
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.schema import Frozen
from splitreel.stats import CacheUse
from splitreel.subprocesses import Message


class StartRank(Message):
    kind: Literal["start"] = "start"
    options: EngineOptions
    expected: VideoRequest | None
    fingerprint: str  # of the model that the leader holds
    rank: int
    port: int  # of the leader's store
    threads: int


class RunJob(Message):
    """The payload is the state to resume from, if there is one."""

    kind: Literal["run"] = "run"
    request: ResolvedRequest


class RankCost(Frozen):
    peak_memory_bytes: int
    cache: CacheUse
    bytes_sent: int


class RankDone(Message):
    """A follower sends this once it can join the others, once it has loaded the model, and after each job."""

    kind: Literal["done"] = "done"
    cost: RankCost | None = None


class RankHeartbeat(Message):
    kind: Literal["heartbeat"] = "heartbeat"
    loaded: bool


class RankFailed(Message):
    """A follower's last message. `code` is a GenerationError's, "refused" for a wrong option, or None for a crash."""

    kind: Literal["failed"] = "failed"
    cause: str
    code: str | None = None


RANK_MESSAGES: TypeAdapter[Message] = TypeAdapter(
    Annotated[StartRank | RunJob | RankDone | RankHeartbeat | RankFailed, Field(discriminator="kind")]
)
