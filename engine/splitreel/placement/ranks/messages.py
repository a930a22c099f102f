"""What the leader and a follower say outside of the collectives, as JSON over a socket pair."""

from splitreel.options import EngineOptions
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.schema import Frozen
from splitreel.stats import CacheUse


class Start(Frozen):
    options: EngineOptions
    expected: VideoRequest | None
    fingerprint: str  # of the model that the leader holds
    rank: int
    port: int  # of the leader's store
    threads: int


class Job(Frozen):
    """Two more messages follow: the encoded texts, and the state to resume from or nothing."""

    request: ResolvedRequest
    strip_rows: int | None


class Cost(Frozen):
    peak_memory_bytes: int
    cache: CacheUse
    bytes_sent: int


class Answer(Frozen):
    """Sent once a follower can join, once it has loaded, and after each job. Trouble is its last."""

    cost: Cost | None = None
    trouble: str | None = None
    kind: str | None = None  # of the trouble: a GenerationError's code, `refused`, or None for a crash
