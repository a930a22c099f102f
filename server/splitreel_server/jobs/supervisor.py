"""Keeps one worker running, gives it jobs from the queue, and records what it reports."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Literal

from splitreel.errors import OptionError
from splitreel.subprocesses import Message
from splitreel_server import metrics
from splitreel_server.jobs.attempts import AttemptRecorder
from splitreel_server.jobs.job import Attempt
from splitreel_server.jobs.model import ServedModel
from splitreel_server.jobs.queue import JobQueue
from splitreel_server.settings import ServeSettings
from splitreel_server.storage.record import JobFailure
from splitreel_server.tasks import log_error
from splitreel_server.workers import protocol
from splitreel_server.workers.link import WorkerLink, WorkerLost

log = logging.getLogger(__name__)

WorkerState = Literal["waiting", "loading", "idle", "busy", "down"]
Launch = Callable[[], contextlib.AbstractAsyncContextManager[WorkerLink]]
SILENCE_SECONDS = 30  # A live process sends heartbeats even while its job is stuck.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 60


def is_hung(heartbeat: protocol.WorkerHeartbeat, device: str, settings: ServeSettings) -> bool:
    """On a CPU, one block of a large model can take longer than the default allows, so computing counts as progress.

    That does not hold for a GPU, where a process that waits for a stuck kernel keeps a core busy.
    """
    seconds = heartbeat.stalled_seconds
    if device.endswith("cpu") and "hang_timeout" not in settings.model_fields_set:
        seconds = min(seconds, heartbeat.idle_seconds)
    return seconds > settings.hang_timeout


class Supervisor:
    """Runs one worker, and starts it again after a growing pause whenever it dies or hangs."""

    def __init__(
        self, jobs: JobQueue, model: ServedModel, start: protocol.StartWorker, launch: Launch, tasks: asyncio.TaskGroup
    ) -> None:
        self._jobs, self._model, self._start, self._launch, self._tasks = jobs, model, start, launch, tasks
        self._recorder = AttemptRecorder(jobs)
        self.peers: list[Supervisor] = []
        self._waiting = False  # whether the launch is under way, which on Ray lasts until a node has room
        self._refused = False  # whether a worker has refused the model or the options
        self._link: WorkerLink | None = None
        self._devices: list[str] | None = None  # set while the worker is ready
        self._attempt: Attempt | None = None
        self._free = asyncio.Event()
        self._stopped = asyncio.Event()
        self._was_ready = False
        self._blameless = False  # whether the worker said that its job did not cause its end
        self._pause = FIRST_PAUSE_SECONDS

    @property
    def state(self) -> WorkerState:
        if self._link is None:
            return "waiting" if self._waiting else "down"
        if self._devices is None:
            return "loading"
        return "idle" if self._attempt is None else "busy"

    def stop(self) -> None:
        """Asks the worker to send its job's state and exit, after which `run` returns."""
        self._stopped.set()
        if self._link is not None:
            self._link.send(protocol.StopWorker())

    async def run(self) -> None:
        """Runs workers until `stop`. Raises OptionError if no worker can run with this model and these options."""
        while not self._stopped.is_set():
            cause = await self._run_worker()
            attempt, self._attempt, self._waiting = self._attempt, None, False
            job_id = attempt.job.record.id if attempt else None
            if not self._stopped.is_set():
                metrics.worker_restarts.inc()
                log.error(
                    "worker %d restarts in %g s: %s", self._start.index, self._pause, cause, extra={"job": job_id}
                )
            if attempt is not None:
                lost = JobFailure(code="worker_lost", message=cause)
                await self._recorder.interrupt(attempt, lost, counts_as_try=not self._blameless)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), self._pause)
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)

    async def _run_worker(self) -> str:
        """Starts a worker, handles its messages until it ends, and returns the cause of its end."""
        self._waiting, self._blameless = True, False
        try:
            async with self._launch() as link:
                self._waiting = False
                await self._handle_messages(link)
        except (WorkerLost, OSError) as error:
            return str(error)
        except OptionError as error:
            self._refused = True
            if self._another_node_may_work():
                return str(error)
            raise
        except Exception:
            log_error("supervisor")
        return "the server failed to drive the worker, and its log has the cause"

    def _another_node_may_work(self) -> bool:
        """On Ray, one node that is set up wrongly must not stop the others."""
        if self._jobs.settings.ray is None:
            return False
        return self._model.has_been_ready or not all(peer._refused or peer._waiting for peer in self.peers)

    async def _handle_messages(self, link: WorkerLink) -> None:
        """Loops until the worker is lost or refuses to start, and then raises WorkerLost or OptionError."""
        self._link = link
        sending: asyncio.Task[None] | None = None
        try:
            link.send(protocol.StopWorker() if self._stopped.is_set() else self._start)
            while True:
                match event := await self._receive(link):
                    case protocol.WorkerReady():
                        await self._accept_worker(event, link.location)
                        sending = asyncio.create_task(self._send_jobs(link))
                    case protocol.WorkerFailed():
                        self._blameless = event.blameless
                        cause = f"{event.cause} (a worker{link.location})" if link.location else event.cause
                        if event.permanent and not self._was_ready:
                            raise OptionError(cause)
                        raise WorkerLost(cause)
                    case protocol.WorkerHeartbeat() if self._devices and is_hung(
                        event, self._devices[0], self._jobs.settings
                    ):
                        raise WorkerLost(f"the worker made no progress for {event.stalled_seconds:.0f} s")
                    case protocol.AttemptEvent() if self._attempt and self._attempt.number == event.attempt:
                        await self._apply(self._attempt, event)
                if sending is not None and sending.done():
                    sending.result()  # raises the error that ended it
        finally:
            self._link = self._devices = None
            if sending is not None:
                sending.cancel()

    async def _receive(self, link: WorkerLink) -> Message:
        limit = min(SILENCE_SECONDS, self._jobs.settings.hang_timeout)
        if self.state == "loading":  # Importing a large library holds the GIL, which delays the heartbeats.
            limit = max(SILENCE_SECONDS, self._jobs.settings.hang_timeout)
        try:
            async with asyncio.timeout(limit):
                return await link.receive()
        except TimeoutError as error:
            raise WorkerLost(f"the worker was silent for {limit:g} s") from error

    async def _accept_worker(self, ready: protocol.WorkerReady, location: str) -> None:
        if ready.fingerprint != self._model.fingerprint or self._jobs.dtype not in (None, ready.dtype):
            raise OptionError("the model's files or the devices have changed under the server: start it again")
        self._jobs.check_model(ready.dtype)
        await self._jobs.confirm_start()
        self._model.report_budget(self._start.index, ready.devices[0], ready.dtype, ready.budget)
        log.info("worker %d is ready on %s%s", self._start.index, ",".join(ready.devices), location)
        # These become labels of a metric. Node names would make the number of labels grow without bound.
        prefix = f"worker{self._start.index}/" if location else ""
        self._devices, self._was_ready = [prefix + device for device in ready.devices], True

    async def _send_jobs(self, link: WorkerLink) -> None:
        while True:
            self._attempt = attempt = await self._jobs.take(
                lambda number: link.send(protocol.CancelAttempt(attempt=number))
            )
            job, state = attempt.job, await self._recorder.load_state(attempt)
            if attempt.is_current and not self._stopped.is_set():
                self._free.clear()
                link.send(
                    protocol.RunAttempt(job=job.record.id, attempt=attempt.number, request=job.request, payload=state)
                )
                del state
                await self._free.wait()
            self._attempt = None

    async def _apply(self, attempt: Attempt, event: protocol.AttemptEvent) -> None:
        match event:
            case protocol.StageProgress():
                attempt.advance(event.stage, event.done, event.total)
                self._jobs.notify(attempt.job.record.id)
                if event.stage == "denoise" and event.seconds is not None:
                    metrics.step_seconds.observe(event.seconds)
            case protocol.SavedState():
                await self._recorder.save_state(attempt, event.steps, event.payload)
            case protocol.VideoChunk():
                await self._recorder.append(attempt, event.payload)
            case protocol.AttemptEnded():
                if event.stats is not None:
                    peaks = event.stats.get("rank_peak_bytes", [event.stats["peak_memory_bytes"]])
                    for device, peak in zip(self._devices or (), peaks, strict=False):
                        metrics.device_memory.labels(device).set(peak)
                    self._tasks.create_task(self._recorder.complete(attempt, event.stats))
                elif event.error is not None and attempt.is_current:
                    self._jobs.end(attempt.job, event.error)
                self._attempt, self._pause = None, FIRST_PAUSE_SECONDS
                if not event.worker_leaves:
                    self._free.set()
