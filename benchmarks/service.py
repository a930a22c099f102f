"""The HTTP service under load, with a real server process and the dense shapes model."""

import asyncio
import json
import random
import sqlite3
import statistics
import tempfile
import time
from datetime import datetime

import psutil

from server import PROMPT, QUICK, Server
from splitreel_server.api.videos import POLL_MS


def summary(work, seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return {"work": work, "samples": len(seconds), "median_ms": cuts[49] * 1e3, "p99_ms": cuts[98] * 1e3}


async def client(port, paths, pause, seconds):
    """A bare socket, since an HTTP library would spend more time than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.sleep(random.uniform(0, pause))
    latencies, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        writer.write(f"GET {random.choice(paths)} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise AssertionError(head)
        await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
        latencies.append(time.perf_counter() - start)
        await asyncio.sleep(pause)
    writer.close()
    return latencies


def load(server, paths, clients, pause, seconds):
    async def run():
        return await asyncio.gather(*(client(server.port, paths, pause, seconds) for _ in range(clients)))

    return [latency for each in asyncio.run(run()) for latency in each]


def polls_while_generating(server):
    ids = [server.create(seed=seed) for seed in range(40)]
    latencies = load(server, [f"/v1/videos/{job_id}" for job_id in ids], 100, POLL_MS / 1000, 20)
    for job_id in ids:
        server.http.post(f"/v1/videos/{job_id}/cancel")
    return summary("a poll, with 100 clients, while generating and encoding", latencies)


def between_jobs(server):
    """From one job's start to the next, less the time that the engine spent on it."""
    ids = [server.create(seed=seed) for seed in range(21)]
    time.sleep(20)
    stages = [server.await_end(job_id)["stats"]["seconds"] for job_id in ids]
    entries = map(json.loads, server.log_path.read_text().splitlines())
    starts = {e["job"]: datetime.fromisoformat(e["time"]).timestamp() for e in entries if e["message"] == "started"}
    busy = [seconds["text"] + seconds["denoise"] + seconds["decode"] for seconds in stages]
    return summary("between two jobs", [starts[ids[i + 1]] - starts[ids[i]] - busy[i] for i in range(20)])


def memory_over_jobs(server):
    draw, resident = random.Random(0), {}
    for done in range(1, 201):
        size = {"width": 16 * draw.randint(2, 6), "height": 16 * draw.randint(2, 6)}
        body = size | {"prompt": PROMPT, "num_frames": 4 * draw.randint(0, 12) + 1, "num_inference_steps": 4}
        server.http.post("/v1/videos/sync", json=body).raise_for_status()
        if done % 50 == 0:
            processes = psutil.Process(server.process.pid), *server.workers()
            resident[done] = [round(process.memory_info().rss / 2**20) for process in processes]
    return {"work": "resident MiB of the API and the worker, over jobs of mixed sizes", "after_jobs": resident}


def with_stored_jobs(server):
    server.video(original := server.create(**QUICK))
    for count in (1000, 100_000):
        server.kill()
        ids = [f"video_{index:046x}" for index in range(count)]
        with sqlite3.connect(server.data / "jobs.sqlite3") as database:
            row = database.execute("SELECT * FROM jobs WHERE id = ?", [original]).fetchone()
            statement = f"INSERT OR IGNORE INTO jobs VALUES ({', '.join('?' * len(row))})"
            database.executemany(statement, ((job_id, *row[1:]) for job_id in ids))
        database.close()
        server.start()
        for work, path in [("a poll", "/v1/videos/{}"), ("a page of 20", "/v1/videos?after={}")]:
            yield summary(f"{work}, {count} jobs stored", load(server, list(map(path.format, ids)), 1, 0, 2))


def rows():
    from synthetic import DENSE_DEMO  # This imports torch, which must stay out of the server that crowd.py measures.

    with tempfile.TemporaryDirectory() as folder, Server(folder, "--model", DENSE_DEMO) as server:
        yield polls_while_generating(server)
        yield between_jobs(server)
        yield memory_over_jobs(server)
        yield from with_stored_jobs(server)
