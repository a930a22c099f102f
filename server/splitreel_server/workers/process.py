"""Runs a worker as a child process of the server, or of an actor on Ray."""

import os
import signal

from splitreel.subprocesses import ParentProcess
from splitreel_server import logs
from splitreel_server.workers.protocol import WORKER_MESSAGES
from splitreel_server.workers.worker import Worker

NICENESS = 10  # On a CPU the model takes every core, and the API must still answer.


def main() -> None:
    logs.configure()
    os.nice(NICENESS)
    server = ParentProcess(WORKER_MESSAGES)
    worker = Worker(server)
    signal.signal(signal.SIGTERM, lambda *_: worker.stop())  # Service managers signal every process of a service.
    server.listen(worker.handle, worker.heartbeat)


if __name__ == "__main__":
    main()
