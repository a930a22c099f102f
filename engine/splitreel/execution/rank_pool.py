"""Starts the followers for the leader, hands them each job, and notices when one is gone."""

import contextlib
import os
import queue
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future

import torch
import torch.distributed as dist

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.device.target import Target
from splitreel.distributed.backends import host_store
from splitreel.distributed.context import ParallelContext
from splitreel.errors import GenerationError, OptionError, RankLost, SplitreelError
from splitreel.execution.messages import RANK_MESSAGES, RankCost, RankDone, RankFailed, RankHeartbeat, RunJob, StartRank
from splitreel.options import EngineOptions
from splitreel.planning.parallel import ParallelMode
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.sampling.state import ResumeState
from splitreel.subprocesses import KILL_SECONDS, ChildProcess, ProcessLost

Replies = queue.SimpleQueue[RankDone | None]  # None once the follower has ended
SILENT_SECONDS = 30
LAST_MESSAGE_SECONDS = 1
SMALL_SHARED_MEMORY = 2**30


class RankPool:
    """Owns the followers' processes. One rank cannot go on without the others, so when one fails, all are ended."""

    def __init__(
        self,
        options: EngineOptions,
        checkpoint: Checkpoint,
        target: Target,
        expected: VideoRequest | None,
        on_lost: Callable[[RankLost], None],
    ) -> None:
        """`on_lost` is called from another thread, even between jobs."""
        self._options, self._checkpoint, self._target, self._expected = options, checkpoint, target, expected
        self._on_lost, self._context = on_lost, ParallelContext(target.device, ParallelMode())
        self._followers: dict[ChildProcess, Replies] = {}
        self._ended, self._ending = threading.Event(), threading.Lock()
        self._cause: SplitreelError | None = None
        weakref.finalize(self, _kill, self._followers)

    @property
    def alive(self) -> bool:
        return not self._ended.is_set()

    @contextlib.contextmanager
    def starting(self, budget: int | None = None) -> Iterator[ParallelContext]:
        """Starts the followers and connects to them. They load the model while the block runs.

        Followers that replace others are given the leader's `budget`, because every rank must make the same plans.
        """
        mode = ParallelMode.choose(self._options, self._checkpoint)
        with self._ending_on_failure():
            if mode.ranks > 1:
                store = host_store()
                for rank in range(1, mode.ranks):
                    self._start_follower(rank, store.port, budget)
                self._replies()
                self._context = self._connect(mode, store)
                self._check_alive()  # if a follower has just died, `end` was too early to abort this context
            yield self._context
            self._replies()

    @contextlib.contextmanager
    def running(self, request: ResolvedRequest, resume: ResumeState | None) -> Iterator[list[RankCost]]:
        """The followers run the job while the block does. Afterwards, the list holds what it cost each of them."""
        costs: list[RankCost] = []
        stopped: BaseException | None = None
        with self._ending_on_failure():
            payload = resume.to_bytes() if resume and self._followers else b""
            for follower in self._followers:
                follower.send(RunJob(request=request, payload=payload))
            try:
                yield costs
            except BaseException as error:
                if not self._context.in_step:
                    raise
                stopped = error  # the followers are between two steps, so they can be told to stop
            self._context.synchronize(go_on=stopped is None)
            costs += [reply.cost for reply in self._replies() if reply.cost]
        if stopped is not None:
            try:
                raise stopped
            finally:
                del stopped  # its traceback holds this frame, and the job's tensors

    def end(self, cause: SplitreelError | None = None) -> None:
        """Kills the followers. Only the first cause is reported, since the others follow from it."""
        with self._ending:
            if not self.alive:
                return
            self._cause = cause
            self._ended.set()
        if isinstance(cause, RankLost):
            self._on_lost(cause)
        _kill(self._followers)  # all at once, and before NCCL's abort, which can block
        self._context.abort()
        for follower in list(self._followers):
            follower.exit_status(KILL_SECONDS)

    def close(self) -> None:
        """Also lets go of the process groups, with their sockets and threads."""
        self.end()
        self._context = ParallelContext(self._target.device, ParallelMode())
        self._followers.clear()

    def _start_follower(self, rank: int, port: int, budget: int | None) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        follower = ChildProcess("splitreel.execution.follower", RANK_MESSAGES, environment)
        self._followers[follower] = replies = Replies()
        threading.Thread(target=_listen, args=(weakref.ref(self), rank, follower, replies), daemon=True).start()
        start = StartRank(
            options=self._checkpoint.pinned(self._options),
            expected=self._expected,
            fingerprint=self._checkpoint.fingerprint,
            rank=rank,
            port=port,
            threads=self._target.threads or 1,
            budget=budget,
        )
        follower.send(start)

    def _connect(self, mode: ParallelMode, store: dist.Store) -> ParallelContext:
        """Connects on a thread, because nothing can interrupt it if another rank dies meanwhile."""
        device, connected = self._target.device, Future[ParallelContext]()

        def connect() -> None:
            try:
                with torch.cuda.device(device if device.type == "cuda" else -1):
                    connected.set_result(ParallelContext(device, mode, 0, store))
            except Exception as error:
                connected.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        while not futures.wait([connected], 0.1).done:
            self._check_alive()
        try:
            return connected.result()
        except dist.DistBackendError as error:
            advice = "NCCL_DEBUG=WARN says why"
            if shutil.disk_usage("/dev/shm").total < SMALL_SHARED_MEMORY:
                advice = "give the container more shared memory, as --shm-size=1g does"
            raise OptionError(f"the GPUs cannot connect ({str(error).splitlines()[0]}): {advice}") from error

    def _replies(self) -> list[RankDone]:
        """Waits for each follower's next reply."""
        replies = [reply for each in self._followers.values() if (reply := each.get()) is not None]
        self._check_alive()
        return replies

    def _check_alive(self) -> None:
        if not self.alive:
            raise self._cause or RankLost("the other ranks were stopped")

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """A failure in the block ends the followers. If one of them caused it, its error is raised instead."""
        try:
            yield
        except BaseException as error:
            if self._followers:
                if isinstance(error, RuntimeError | OSError) and not isinstance(error, SplitreelError):
                    self._ended.wait(LAST_MESSAGE_SECONDS)  # a broken collective: a follower may yet say why
                self.end()
            if self._cause is None or self._cause is error or not isinstance(error, Exception):
                raise
            raise self._cause from error


def _kill(followers: Iterable[ChildProcess]) -> None:
    for follower in list(followers):
        follower.kill(wait=False)


def _listen(pool: "weakref.ref[RankPool]", rank: int, follower: ChildProcess, replies: Replies) -> None:
    """Passes a follower's replies on until it ends. The reference is weak, so that an unused engine is freed."""
    cause: SplitreelError | None = None
    loaded = False  # importing libraries can keep a follower from sending heartbeats
    try:
        while cause is None:
            match message := follower.receive(SILENT_SECONDS if loaded else None):
                case RankHeartbeat():
                    loaded = message.loaded
                case RankDone():
                    replies.put(message)
                case RankFailed(code=None):
                    cause = RankLost(f"rank {rank}: {message.cause}")
                case RankFailed(code="refused"):
                    cause = OptionError(f"rank {rank}: {message.cause}")
                case RankFailed(code=str(code)):
                    cause = GenerationError(f"rank {rank}: {message.cause}", code)
    except ProcessLost as error:
        cause = RankLost(f"rank {rank} {error}")
    if (alive := pool()) is not None:
        alive.end(cause)
    replies.put(None)
