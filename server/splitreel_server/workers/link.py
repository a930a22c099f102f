"""Defines how the API process talks to a worker, and starts a worker as its own child process."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from splitreel.subprocesses import ChildProcess, Message, ProcessLost
from splitreel_server.workers.protocol import WORKER_MESSAGES


class WorkerLost(Exception):
    """The worker has died or hung, or can no longer be reached."""


class WorkerLink(Protocol):
    """Carries messages to and from one worker, wherever it runs."""

    location: str  # for the log: empty, or such as " of node 1a2b3c4d"

    def send(self, message: Message) -> None:
        """Queues a message without waiting. If the worker is gone, `receive` says so."""

    async def receive(self) -> Message:
        """Waits for the next message, or raises WorkerLost."""


class LocalLink:
    """Links to a worker that is a child of this process."""

    location = ""

    def __init__(self, child: ChildProcess) -> None:
        self._child, self._reader = child, ThreadPoolExecutor(1)

    def send(self, message: Message) -> None:
        self._child.send(message)

    async def receive(self) -> Message:
        try:
            return await asyncio.wrap_future(self._reader.submit(self._child.receive))
        except ProcessLost as error:
            raise WorkerLost(f"the worker {error}") from error


@contextlib.asynccontextmanager
async def local_worker() -> AsyncIterator[LocalLink]:
    """Starts a worker in a session of its own, so Ctrl-C does not reach it, and its ranks and ffmpeg end with it."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SPLITREEL_")}
    # By default torch's threads spin for milliseconds between operations. When anything else wants a core, such as
    # this process or ffmpeg, the spinning starves the thread that is being waited for.
    environment.setdefault("GOMP_SPINCOUNT", "2000")
    child = ChildProcess("splitreel_server.workers.process", WORKER_MESSAGES, environment, own_session=True)
    try:
        yield LocalLink(child)
    finally:
        await asyncio.to_thread(child.kill)
