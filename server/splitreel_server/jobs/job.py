"""Describes an unfinished job in memory, and the progress of one worker's attempt at it."""

import asyncio
import hashlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from splitreel.request import ResolvedRequest
from splitreel_server.metrics import JobStage
from splitreel_server.storage.record import JobRecord, PartialStats

# The percentages at which each stage begins and ends.
PROGRESS: dict[JobStage, tuple[int, int]] = {"text": (0, 0), "denoise": (0, 90), "decode": (90, 99), "encode": (99, 99)}


@dataclass(eq=False)
class Job:
    """Holds an unfinished job's record, and its attempt while a worker has it."""

    record: JobRecord
    request: ResolvedRequest
    attempt: "Attempt | None" = None
    started: bool = False
    ending: asyncio.Task[None] | None = None  # stores the job's end; it is set only once
    files_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def pixels(self) -> int:
        return self.request.width * self.request.height * self.request.num_frames

    def work_done(self) -> dict[str, Any]:
        """Returns the record's fields that say how far the job has got, including its running attempt."""
        if self.attempt is None:
            return {}
        return {"saved_steps": self.attempt.steps_done, "stats": self.attempt.stats}


@dataclass(eq=False)
class Attempt:
    """Tracks one run of a job on one worker. A job that is interrupted gets a new attempt."""

    job: Job
    send_cancel: Callable[[int], None]  # tells the worker to stop the attempt of this number
    decode_estimate: float  # seconds, from the last video's rate
    earlier_seconds: dict[str, float]  # by stage, over the job's earlier attempts
    number: int = field(default_factory=itertools.count(1).__next__)
    stage: JobStage = "text"
    done: int = 0
    total: int = 1
    streamed_bytes: int = 0
    stream_hash: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    made_progress: bool = False  # whether this attempt has saved a resume state
    interrupted: bool = False
    _finished_stages: dict[str, float] = field(default_factory=dict)
    _stage_began: float | None = None  # None until the worker reports that it has begun
    _done_at_start: int = 0
    _unit_seconds: float | None = None  # the mean time of a step or a decoded chunk in this stage

    @property
    def is_current(self) -> bool:
        """Says whether the worker's reports about this attempt still count."""
        return not self.interrupted and self.job.ending is None

    def advance(self, stage: JobStage, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self.stage or self._stage_began is None:
            self._finished_stages = self._own_seconds()
            self._stage_began, self._done_at_start, self._unit_seconds = now, done, None
        elif stage != "text" and done > self._done_at_start:
            self._unit_seconds = (now - self._stage_began) / (done - self._done_at_start)
        self.stage, self.done, self.total = stage, done, total

    def _own_seconds(self) -> dict[str, float]:
        if self._stage_began is None:
            return {}
        return self._finished_stages | {self.stage: time.monotonic() - self._stage_began}

    def with_earlier_seconds(self, seconds: dict[str, float]) -> dict[str, float]:
        earlier = self.earlier_seconds
        return {stage: earlier.get(stage, 0) + seconds.get(stage, 0) for stage in earlier | seconds}

    @property
    def stats(self) -> PartialStats:
        """Gives the job's seconds so far, over all of its attempts."""
        return PartialStats(seconds=self.with_earlier_seconds(self._own_seconds()))

    @property
    def steps_done(self) -> int:
        if self.stage == "text":
            return self.job.record.saved_steps
        return self.done if self.stage == "denoise" else self.job.request.num_inference_steps

    @property
    def eta_seconds(self) -> float | None:
        """Estimates the time that is left. It is None until a step has been timed."""
        if self._unit_seconds is None:
            return {"decode": self.decode_estimate, "encode": 0.0}.get(self.stage)
        return (self.total - self.done) * self._unit_seconds + (self.decode_estimate if self.stage == "denoise" else 0)


def percent(stage: JobStage, done: int, total: int) -> int:
    start, end = PROGRESS[stage]
    return start + (end - start) * min(done, total) // total  # Heun's scheduler runs more steps than were asked for.
