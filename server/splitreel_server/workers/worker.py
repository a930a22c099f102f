"""Runs the model on a thread of its own, so that the worker can receive a cancel while it computes."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from splitreel.errors import CheckpointError, HubUnreachable, RankLost, SplitreelError, one_line
from splitreel.execution.observer import Observer
from splitreel.media import Frames
from splitreel.media.mp4 import Mp4Stream
from splitreel.request import VideoRequest
from splitreel.startup import long_lived
from splitreel.stats import Stage
from splitreel.subprocesses import Message, ParentProcess
from splitreel_server.storage.record import JobFailure
from splitreel_server.workers import protocol

if TYPE_CHECKING:
    from splitreel.engine import Engine
    from splitreel.sampling.state import ResumeState

log = logging.getLogger(__name__)


class AttemptCancelled(Exception):
    """Is raised inside the engine to stop a video that is no longer wanted."""


class AttemptObserver(Observer):
    """Watches the engine during one attempt, and sends its progress, states and video to the API process."""

    def __init__(self, run: protocol.RunAttempt, save_every: float, server: ParentProcess) -> None:
        self.run, self._save_every, self._server = run, save_every, server
        self.cancelled = False
        self.state_label = ""  # binds the saved states to this job and to the worker's weights
        self.last_beat = self._last_save = self._last_progress = time.monotonic()
        self._stage: Stage | None = None
        self._states: list[ResumeState] = []  # the latest one, until it is sent
        request = run.request
        self.stream = Mp4Stream(request.width, request.height, request.fps, self._forward)

    def _forward(self, data: bytes) -> None:
        self._server.send(protocol.VideoChunk(attempt=self.run.attempt, payload=data))

    def heartbeat(self) -> None:
        self.last_beat = time.monotonic()
        if self.cancelled:
            raise AttemptCancelled

    def progress(self, stage: Stage, done: int, total: int) -> None:
        self.heartbeat()
        seconds = self.last_beat - self._last_progress if stage == self._stage else None
        self._stage, self._last_progress = stage, self.last_beat
        self._server.send(
            protocol.StageProgress(attempt=self.run.attempt, stage=stage, done=done, total=total, seconds=seconds)
        )

    def resumable(self, state: "ResumeState") -> None:
        self._states[:] = [state]
        if time.monotonic() - self._last_save >= self._save_every:
            self._last_save = time.monotonic()
            self._server.send(self.latest_state)

    def latest_state(self) -> protocol.SavedState | None:
        """Serialises the newest state on the sending thread, so no step waits, and a slow disk skips states."""
        if not self._states:
            return None
        state = self._states.pop()
        return protocol.SavedState(attempt=self.run.attempt, steps=state.done, payload=state.to_bytes(self.state_label))

    def frames(self, frames: Frames) -> None:
        self.stream.write(frames)


class Worker:
    """Carries out the API process's commands, with one engine and one job at a time."""

    def __init__(self, server: ParentProcess) -> None:
        self._server = server
        self._attempts: queue.SimpleQueue[AttemptObserver] = queue.SimpleQueue()
        self._attempt: AttemptObserver | None = None
        self._save_every = 0.0
        self._computed_at, self._cpu_seconds = time.monotonic(), time.process_time()

    def handle(self, command: Message) -> None:
        match command:
            case protocol.StartWorker():
                self._save_every = command.save_every
                threading.Thread(target=self._work_forever, args=[command], daemon=True).start()
            case protocol.RunAttempt():
                self._attempt = AttemptObserver(command, self._save_every, self._server)
                self._attempts.put(self._attempt)
            case protocol.CancelAttempt() if (attempt := self._attempt) and attempt.run.attempt == command.attempt:
                attempt.cancelled = True
            case protocol.StopWorker():
                self.stop()

    def stop(self) -> None:
        """Exits once the state of the last finished step is sent, without waiting for the step under way."""
        if attempt := self._attempt:
            self._server.send(attempt.latest_state)
        self._server.exit_when_sent()

    def heartbeat(self) -> protocol.WorkerHeartbeat:
        attempt, now = self._attempt, time.monotonic()
        if time.process_time() > self._cpu_seconds + 1:
            self._computed_at, self._cpu_seconds = now, time.process_time()
        stalled = now - attempt.last_beat if attempt else 0
        return protocol.WorkerHeartbeat(stalled_seconds=stalled, idle_seconds=now - self._computed_at)

    def _work_forever(self, start: protocol.StartWorker) -> None:
        try:
            engine = _load(
                start, lambda lost: self._server.send(protocol.WorkerFailed(cause=str(lost), permanent=False))
            )
            target, fingerprint = engine.target, engine.checkpoint.fingerprint
            self._server.send(
                protocol.WorkerReady(
                    fingerprint=fingerprint,
                    dtype=target.dtype_name,
                    devices=list(map(str, target.devices)),
                    budget=engine.budget,
                )
            )
            while True:
                end = _run(engine, self._attempts.get())
                self._attempt, end.worker_leaves = None, not engine.ranks_alive
                self._server.send(end)
                if end.worker_leaves:
                    raise RankLost("a job failed in the middle of a step, so its ranks must start again")
        except CheckpointError as error:
            permanent = not isinstance(error, HubUnreachable)
            self._server.send(protocol.WorkerFailed(cause=str(error), permanent=permanent, blameless=True))
        except SplitreelError as error:
            self._server.send(protocol.WorkerFailed(cause=str(error), permanent=not isinstance(error, RankLost)))
        except Exception as error:  # After an error such as CUDA's, nothing in this process can be trusted.
            log.exception("the worker failed", extra={"job": self._attempt and self._attempt.run.job})
            self._server.send(protocol.WorkerFailed(cause=one_line(error), permanent=False))


@long_lived()
def _load(start: protocol.StartWorker, on_rank_lost: Callable[[RankLost], None]) -> "Engine":
    import torch  # This takes seconds, so it is done here, while the main thread can still receive a stop.

    from splitreel.device.target import Target
    from splitreel.engine import Engine

    options = start.options
    if set(options.devices) <= {"auto", "cuda"} and start.workers_on_host > 1 and torch.cuda.device_count():
        ranks = len(options.devices)
        options = options.model_copy(update={"devices": tuple(f"cuda:{start.index * ranks + r}" for r in range(ranks))})
    target = Target.choose(options)
    if target.device.type == "cpu" and start.workers_on_host > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // start.workers_on_host))
        budget = options.memory_budget or start.host_memory_share
        options = options.model_copy(update={"memory_budget": budget, "vae_strips": options.allows_strips})
    target.cap_memory(options.memory_budget)
    return Engine(options, VideoRequest(prompt="the default request"), on_rank_lost)


def _run(engine: "Engine", attempt: AttemptObserver) -> protocol.AttemptEnded:
    from splitreel.sampling.state import ResumeState

    run = attempt.run
    attempt.state_label = f"{run.job} {engine.checkpoint.fingerprint} {engine.target.dtype_name}"
    state = ResumeState.from_bytes(bytes(run.payload), engine.target.device, attempt.state_label)
    if state is not None:
        log.info("resumed after step %d", state.done, extra={"job": run.job})
    elif run.payload:
        cause = "its saved state is damaged, or from another version or other weights"
        log.warning("started again: %s", cause, extra={"job": run.job})
    else:
        log.info("started", extra={"job": run.job})
    run.payload = b""
    try:
        with attempt.stream:
            stats = engine.generate(run.request, attempt, state).stats
        return protocol.AttemptEnded(attempt=run.attempt, stats=stats)
    except AttemptCancelled:
        return protocol.AttemptEnded(attempt=run.attempt)
    except (RankLost, CheckpointError):
        raise  # The worker cannot continue, but the job can on another one.
    except SplitreelError as error:
        failure = JobFailure(code=getattr(error, "code", "invalid_request"), message=str(error))
        return protocol.AttemptEnded(attempt=run.attempt, error=failure)
