"""Runs a module in a child process, and exchanges messages with it. The server's workers and a video's ranks use this.

A message crosses a socket pair as two lengths, its JSON, and a payload of bytes. The child sends a heartbeat whenever
it has nothing else to say, and exits as soon as its parent is gone.
"""

import contextlib
import logging
import mmap
import os
import queue
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

log = logging.getLogger(__name__)

Payload = bytes | memoryview
LENGTHS = struct.Struct("!IQ")
HEARTBEAT_SECONDS = 0.5
KILL_SECONDS = 2  # a process that is stuck in a driver outlives SIGKILL, so the wait for it is limited
LARGE_PAYLOAD_BYTES = 2**20


class Message(BaseModel):
    """Is sent as JSON, apart from its payload, which follows as raw bytes."""

    model_config = ConfigDict(arbitrary_types_allowed=True)
    payload: Payload = Field(default=b"", exclude=True, repr=False)


class ProcessLost(Exception):
    """The child has ended or fallen silent. The message completes a sentence such as "the worker ..."."""


class Channel:
    """Reads and writes messages at one end of the socket pair. `messages` decodes those that arrive."""

    def __init__(self, connection: socket.socket, messages: TypeAdapter[Any]) -> None:
        self.connection, self._messages = connection, messages

    def write(self, message: Message) -> None:
        text = message.model_dump_json().encode()
        self.connection.sendall(LENGTHS.pack(len(text), len(message.payload)) + text)
        if message.payload:
            self.connection.sendall(message.payload)

    def read(self) -> Message:
        text_length, payload_length = LENGTHS.unpack(self._read_bytes(LENGTHS.size))
        message: Message = self._messages.validate_json(bytes(self._read_bytes(text_length)))
        message.payload = self._read_bytes(payload_length)
        return message

    def _read_bytes(self, size: int) -> memoryview:
        # Zeroing room for a resume state of 77 MB would hold the interpreter's lock. Mapped pages come zeroed.
        large = size >= LARGE_PAYLOAD_BYTES
        buffer = left = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE) if large else bytearray(size))
        while left:
            if not (count := self.connection.recv_into(left, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            left = left[count:]
        return buffer


class ChildProcess:
    """Starts a child and talks to it. With `own_session`, Ctrl-C does not reach it, and `kill` ends its children."""

    def __init__(
        self, module: str, messages: TypeAdapter[Any], environment: dict[str, str], own_session: bool = False
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=own_session,
            )
        self._channel, self._own_session = Channel(ours, messages), own_session
        self._outbox = queue.SimpleQueue[Message | None]()
        threading.Thread(target=_write_to_child, args=(self._channel, self._outbox), daemon=True).start()
        weakref.finalize(self, self._outbox.put, None)
        weakref.finalize(self, ours.close)

    def send(self, message: Message) -> None:
        """Never waits. If the child is gone, `receive` says so."""
        self._outbox.put(message)

    def receive(self, silent_seconds: int | None = None) -> Message:
        """Waits for the next message, or raises ProcessLost."""
        if silent_seconds is not None:
            (poller := select.poll()).register(self._channel.connection, select.POLLIN)
            # Counting polls, and not time, lets a program be suspended and continued without losing its children.
            if not any(poller.poll(1000) for _ in range(silent_seconds)):
                raise ProcessLost(f"was silent for {silent_seconds} s")
        try:
            return self._channel.read()
        except OSError as error:
            status = self.exit_status(seconds=5)
            if status is None:
                raise ProcessLost("closed its connection") from error
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise ProcessLost(cause) from error

    def kill(self, wait: bool = True) -> None:
        if self._own_session:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._outbox.put(None)
        with contextlib.suppress(OSError):  # it is closed already
            self._channel.connection.shutdown(socket.SHUT_RDWR)
        if wait:
            self.exit_status(KILL_SECONDS)

    def exit_status(self, seconds: float) -> int | None:
        """Waits for the child to end. Returns None if it has not after this long."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None


def _write_to_child(channel: Channel, outbox: queue.SimpleQueue[Message | None]) -> None:
    try:
        while (message := outbox.get()) is not None:
            channel.write(message)
            del message  # a payload can be large
    except Exception as error:
        if not isinstance(error, OSError):
            log.exception("cannot send a message to a child process")
        with contextlib.suppress(OSError):
            channel.connection.shutdown(socket.SHUT_WR)  # a child that can hear nothing more exits


class ParentProcess:
    """Lets a child talk to its parent. One thread sends, the main thread listens, and a third does the work."""

    def __init__(self, messages: TypeAdapter[Any]) -> None:
        connection = socket.socket(fileno=int(sys.argv[1]))
        connection.set_inheritable(False)
        self._channel = Channel(connection, messages)
        self._outbox: queue.SimpleQueue[Message | Callable[[], Message | None]] = queue.SimpleQueue()

    def send(self, message: Message | Callable[[], Message | None]) -> None:
        """Never waits. A function is called on the sending thread when its turn comes, and may give a message."""
        self._outbox.put(message)

    def exit_when_sent(self) -> None:
        self.send(lambda: os._exit(0))

    def listen(self, handle: Callable[[Message], None], heartbeat: Callable[[], Message]) -> NoReturn:
        threading.Thread(target=self._send_forever, args=[heartbeat], daemon=True).start()
        with _then_exit():
            while True:
                handle(self._channel.read())

    def _send_forever(self, heartbeat: Callable[[], Message]) -> None:
        with _then_exit():
            while True:
                try:
                    item = self._outbox.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    item = heartbeat
                if message := (item if isinstance(item, Message) else item()):
                    self._channel.write(message)
                del item, message  # a payload can be large


@contextlib.contextmanager
def _then_exit() -> Iterator[None]:
    """Without its parent, a child frees its device at once, whatever its working thread is doing."""
    try:
        yield
    except ConnectionError:
        pass
    except Exception:
        log.exception("cannot talk to the parent process")
        os._exit(1)
    finally:
        os._exit(0)
