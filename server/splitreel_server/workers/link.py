"""The local transport: a worker as a subprocess, on the other end of a socket pair."""

import asyncio
import contextlib
import mmap
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from typing import Protocol

from splitreel_server.tasks import errors_logged
from splitreel_server.workers.protocol import SIZES, Message, Payload, decode, encode

LARGE = 2**20


class WorkerLost(Exception):
    pass


class Link(Protocol):
    place: str  # where the worker is, to follow a device's name

    def send(self, message: Message) -> None:
        """Never waits. If the worker is gone, `receive` says so."""

    async def receive(self) -> Message:
        """Raises WorkerLost."""


class LocalLink:
    place = ""

    def __init__(self, process: asyncio.subprocess.Process, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._process, self._connection, self._loop = process, connection, asyncio.get_running_loop()
        self._outbox: asyncio.Queue[Message] = asyncio.Queue()

    def send(self, message: Message) -> None:
        self._outbox.put_nowait(message)

    async def deliver(self) -> None:
        with errors_logged("worker link"), contextlib.suppress(ConnectionError):
            while True:
                for part in encode(await self._outbox.get()):
                    await self._loop.sock_sendall(self._connection, part)
                del part
        # A worker that can hear nothing more must exit, or its job would wait for ever.
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    async def receive(self) -> Message:
        return decode(*await self.receive_raw())

    async def receive_raw(self) -> tuple[bytes, Payload]:
        try:
            text_size, payload_size = SIZES.unpack(await self._read(SIZES.size))
            return bytes(await self._read(text_size)), await self._read(payload_size)
        except ConnectionError as error:
            status = await self._process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise WorkerLost(f"the worker {how}") from error

    async def _read(self, size: int) -> Payload:
        """Straight into its place: copying a state of 77 MB, or even zeroing room for it, would hold up every poll."""
        buffer = left = memoryview(bytearray(size) if size < LARGE else mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        while left:
            if not (count := await self._loop.sock_recv_into(self._connection, left)):
                raise ConnectionResetError
            left = left[count:]
            await asyncio.sleep(0)
        return buffer


@contextlib.asynccontextmanager
async def local_worker() -> AsyncIterator[LocalLink]:
    """It gets a session of its own: Ctrl-C does not reach it, and killing it also kills its ranks and ffmpeg."""
    ours, theirs = socket.socketpair()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SPLITREEL_")}
    # By default torch's threads spin for milliseconds between operations. When anything else wants a core, such as
    # this process or ffmpeg, the spinning starves the thread that is being waited for.
    environment.setdefault("GOMP_SPINCOUNT", "2000")
    with ours:
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "splitreel_server.workers.process", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        delivering = asyncio.create_task((link := LocalLink(process, ours)).deliver())
        try:
            yield link
        finally:
            delivering.cancel()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(TimeoutError):  # a process stuck in a driver outlives even SIGKILL
                await asyncio.wait_for(process.wait(), 2)
