"""How many workers one API process can serve. The server is real; the workers are simulated, and all in one process.

Each is in a 720p job: a heartbeat every half second, a step every 15 s, and 77 MB of state every 30 s.
"""

import contextlib
import itertools
import multiprocessing
import selectors
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil

from server import Server, until
from service import load, summary
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.options import EngineOptions
from splitreel.subprocesses import Channel
from splitreel_server import cli
from splitreel_server.api.videos import POLL_MS
from splitreel_server.commands import serve
from splitreel_server.workers import protocol
from splitreel_server.workers.link import LocalLink

STATE_BYTES, STEP_SECONDS, SAVE_SECONDS, BEAT_SECONDS = 77_000_000, 15, 30, 0.5


def simulate(address, count, saves):
    state, numbers = memoryview(bytes(STATE_BYTES)), itertools.count()
    ready = protocol.WorkerReady(
        fingerprint=Checkpoint.open(EngineOptions()).fingerprint, dtype="float32", devices=["cpu"], budget=2**40
    )

    def work(connection):
        channel = Channel(connection, protocol.WORKER_MESSAGES)
        channel.read()
        channel.write(ready)
        with selectors.DefaultSelector() as selector:
            selector.register(connection, selectors.EVENT_READ)
            while not selector.select(BEAT_SECONDS):
                channel.write(protocol.WorkerHeartbeat(stalled_seconds=0))
        attempt, began = channel.read().attempt, time.monotonic()
        first = round(next(numbers) / count * SAVE_SECONDS / BEAT_SECONDS)  # the workers' saves are spread evenly
        for beat in itertools.count(first + 1):
            time.sleep(max(0, began + (beat - first) * BEAT_SECONDS - time.monotonic()))
            channel.write(protocol.WorkerHeartbeat(stalled_seconds=0))
            step = int(beat * BEAT_SECONDS / STEP_SECONDS)
            if beat * BEAT_SECONDS % STEP_SECONDS == 0:
                progress = {"stage": "denoise", "done": step, "total": 40, "seconds": STEP_SECONDS}
                channel.write(protocol.StageProgress(attempt=attempt, **progress))
            if beat * BEAT_SECONDS % SAVE_SECONDS == 0:
                channel.write(protocol.SavedState(attempt=attempt, steps=step, payload=state))
                with saves.get_lock():
                    saves.value += 1

    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor(count) as threads:
        listener.bind(address)
        listener.listen(1024)
        for _ in range(count):
            threads.submit(work, listener.accept()[0])


class Crowded(Server):
    def command(self, *more):
        return [sys.executable, __file__, self.data.with_name("socket"), *super().command(*more)[1:]]


def rows(counts=(8, 32, 64, 128, 256)):
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            saves, address = multiprocessing.Value("i"), Path(folder, "socket")
            workers = multiprocessing.Process(target=simulate, args=(str(address), count, saves), daemon=True)
            workers.start()
            until(address.exists)
            with Crowded(folder, "--workers", count) as server:
                until(lambda: server.metric("splitreel_workers", state="idle") == count)  # noqa: B023
                paths, api = [f"/v1/videos/{server.create()}" for _ in range(count)], psutil.Process(server.process.pid)
                time.sleep(2)
                api.cpu_percent()
                before, latencies = saves.value, load(server, paths, 100, POLL_MS / 1000, SAVE_SECONDS)
                yield summary(f"a poll, with 100 clients and {count} workers", latencies) | {
                    "saves_taken": (saves.value - before) / count,
                    "api_cpu_percent": api.cpu_percent(),
                    "api_mib": api.memory_info().rss / 2**20,
                    "restarts": server.metric("splitreel_worker_restarts_total"),
                }
                workers.kill()


if __name__ == "__main__":  # the server, whose every worker is a connection to the simulation

    @contextlib.asynccontextmanager
    async def simulated_worker():
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(ADDRESS)
            channel = Channel(connection, protocol.WORKER_MESSAGES)
            yield LocalLink(SimpleNamespace(send=channel.write, receive=channel.read))

    ADDRESS, serve.local_worker = sys.argv.pop(1), simulated_worker
    cli.main()
