"""An unfinished job in memory, and one worker's attempt at it."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from splitreel_server.jobs.record import Record

Stage = Literal["text", "denoise", "decode", "encode"]
PROGRESS: dict[Stage, tuple[int, int]] = {"text": (0, 0), "denoise": (0, 90), "decode": (90, 99), "encode": (99, 99)}


@dataclass(eq=False)
class Job:
    record: Record
    attempt: "Attempt | None" = None
    started: bool = False
    ending: asyncio.Task[None] | None = None  # set once: the first end to be decided is the job's end
    files: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(eq=False)
class Attempt:
    job: Job
    abandon: Callable[[int], None]  # tells the worker to stop the attempt of this number
    decode_estimate: float  # seconds, from the last video's rate
    number: int = field(default_factory=itertools.count(1).__next__)
    stage: Stage = "text"
    done: int = 0
    total: int = 1
    streamed_bytes: int = 0
    got_further: bool = False
    _stage_began: float = 0
    _began_at: int = 0
    _unit_seconds: float | None = None

    @property
    def current(self) -> bool:
        return self.job.attempt is self and self.job.ending is None

    def advance(self, stage: Stage, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self.stage:
            self._stage_began, self._began_at, self._unit_seconds = now, done, None
        elif stage != "text" and done > self._began_at:
            self._unit_seconds = (now - self._stage_began) / (done - self._began_at)
        self.stage, self.done, self.total = stage, done, total

    @property
    def steps_done(self) -> int:
        record = self.job.record
        return {"text": record.saved_steps, "denoise": self.done}.get(self.stage, record.request.num_inference_steps)

    @property
    def eta_seconds(self) -> float | None:
        """None until a step has been timed."""
        if self._unit_seconds is None:
            return {"decode": self.decode_estimate, "encode": 0.0}.get(self.stage)
        return (self.total - self.done) * self._unit_seconds + (self.decode_estimate if self.stage == "denoise" else 0)


def percent(stage: Stage, done: int, total: int) -> int:
    start, end = PROGRESS[stage]
    return start + (end - start) * done // total
