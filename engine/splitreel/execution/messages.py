"""The leader and a follower send each other these messages. Tensors travel through the collectives instead."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from splitreel.options import EngineOptions
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.schema import Frozen
from splitreel.stats import CacheUse
from splitreel.subprocesses import Message


class StartRank(Message):
    """Tells a new follower which model to load, and how to join the other ranks."""

    kind: Literal["start"] = "start"
    options: EngineOptions
    expected: VideoRequest | None
    fingerprint: str  # of the model that the leader holds
    rank: int
    port: int  # of the leader's store
    threads: int
    budget: int | None  # the leader's memory budget, if this follower replaces one that has ended


class RunJob(Message):
    """Starts a job. The payload is the state to resume from, if there is one."""

    kind: Literal["run"] = "run"
    request: ResolvedRequest


class RankCost(Frozen):
    """Reports what one job cost one rank."""

    peak_memory_bytes: int
    cache: CacheUse
    bytes_sent: int


class RankDone(Message):
    """A follower sends this once it can join the others, once it has loaded the model, and after each job."""

    kind: Literal["done"] = "done"
    cost: RankCost | None = None


class RankHeartbeat(Message):
    """Shows that a follower is alive while it has nothing else to say."""

    kind: Literal["heartbeat"] = "heartbeat"
    loaded: bool


class RankFailed(Message):
    """Says why a follower has given up."""

    kind: Literal["failed"] = "failed"
    cause: str
    code: str | None = None  # a GenerationError's code, "refused" for a wrong option, or None for a crash


RANK_MESSAGES: TypeAdapter[Message] = TypeAdapter(
    Annotated[StartRank | RunJob | RankDone | RankHeartbeat | RankFailed, Field(discriminator="kind")]
)
