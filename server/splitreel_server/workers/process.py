"""A worker subprocess's main thread. It only listens, so that it hears a cancel while the model runs."""

import os
import signal
import socket
import sys
from collections.abc import Iterator

from splitreel_server import logs
from splitreel_server.workers.protocol import SIZES, Message, decode, encode
from splitreel_server.workers.worker import Worker

NICENESS = 10  # on a CPU the model takes every core, and the API must still answer


def commands(connection: socket.socket) -> Iterator[Message]:
    with connection.makefile("rb") as stream:
        while len(sizes := stream.read(SIZES.size)) == SIZES.size:
            text_size, payload_size = SIZES.unpack(sizes)
            yield decode(stream.read(text_size), stream.read(payload_size))


def main() -> None:
    logs.configure()
    os.nice(NICENESS)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)

    def send(message: Message) -> None:
        for part in encode(message):
            connection.sendall(part)

    worker = Worker(send, leave=lambda: os._exit(0))
    signal.signal(signal.SIGTERM, lambda *_: worker.stop())  # service managers signal every process of a service
    try:
        for command in commands(connection):
            worker.handle(command)
    finally:
        os._exit(0)  # the API process is gone: free the device now, whatever the model's thread is doing


if __name__ == "__main__":
    main()
