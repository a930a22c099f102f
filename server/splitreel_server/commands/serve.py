"""`splitreel serve`: starts the parts of the API process, and stops them in the right order."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import get_args

from prometheus_client import make_asgi_app

from splitreel.device.host_memory import host_available
from splitreel.errors import OptionError, SplitreelError
from splitreel_server import logs, metrics
from splitreel_server.api.app import create_app
from splitreel_server.api.connections import HttpServer
from splitreel_server.api.keys import ApiKeys
from splitreel_server.api.streams import StreamAborted
from splitreel_server.jobs.housekeeping import run_periodic_tasks
from splitreel_server.jobs.model import ServedModel
from splitreel_server.jobs.queue import JobQueue
from splitreel_server.jobs.supervisor import Supervisor, WorkerState
from splitreel_server.settings import ServeSettings
from splitreel_server.storage.errors import StorageError
from splitreel_server.storage.folder import DataFolder
from splitreel_server.storage.storage import Storage
from splitreel_server.tasks import repeat
from splitreel_server.workers.cluster import RayCluster, connect
from splitreel_server.workers.link import local_worker
from splitreel_server.workers.protocol import StartWorker

log = logging.getLogger(__name__)

SAVE_SECONDS = 5  # how long a stopping server waits for the workers to send their state
EXIT_SECONDS = 9  # After this long, a stopping server exits whatever it is doing.


def serve(settings: ServeSettings) -> None:
    logs.configure()
    logging.getLogger("uvicorn.error").addFilter(_is_unexpected)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each client that follows a job holds a socket.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    keys = ApiKeys(settings.api_key, settings.api_key_file) if settings.needs_key else None
    model = ServedModel(settings)
    storage = Storage(DataFolder(settings.data_dir, settings.min_free))
    log.info("%s", model.card.summary())
    try:
        with contextlib.nullcontext() if settings.ray is None else connect(settings) as cluster:
            asyncio.run(_run(settings, model, storage, keys, cluster))
    except* (SplitreelError, StorageError) as failures:
        raise OptionError(str(failures.exceptions[0])) from failures
    finally:
        storage.database.close()
        storage.folder.close()


def _is_unexpected(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], StreamAborted))


def _start_messages(settings: ServeSettings, model: ServedModel, cluster: RayCluster | None) -> Iterator[StartWorker]:
    share = host_available() // settings.workers // len(model.options.devices)
    for index in range(settings.workers):
        devices = settings.worker_devices(index) if cluster is None else (cluster.device,) * settings.ranks
        options = model.options.model_copy(update={"devices": devices})
        start = StartWorker(options=options, index=index, save_every=settings.save_every)
        if cluster is None:
            start.workers_on_host, start.host_memory_share = settings.workers, share
        yield start


async def _run(
    settings: ServeSettings, model: ServedModel, storage: Storage, keys: ApiKeys | None, cluster: RayCluster | None
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    listener = _listen(settings.host, settings.port)
    metrics_listener = None if settings.metrics_port is None else _listen(settings.host, settings.metrics_port)
    jobs = JobQueue(storage, settings, model)
    jobs.check_model(None if settings.dtype == "auto" else settings.dtype)
    if not storage.database.upgrading:  # An upgrade waits for a worker, which may yet refuse the model.
        storage.begin_writing()

    async with asyncio.TaskGroup() as tasks:
        launch = local_worker if cluster is None else cluster.worker
        starts = _start_messages(settings, model, cluster)
        supervisors = [Supervisor(jobs, model, start, launch, tasks) for start in starts]
        for supervisor in supervisors:
            supervisor.peers = supervisors
        _register_gauges(jobs, supervisors)
        app = create_app(jobs, model, keys, lambda: any(each.state in ("idle", "busy") for each in supervisors))
        http, exporter = HttpServer(app), HttpServer(make_asgi_app())
        tasks.create_task(http.serve([listener]))
        if metrics_listener is not None:
            tasks.create_task(exporter.serve([metrics_listener]))
            log.info("metrics on port %d", metrics_listener.getsockname()[1])
        workers = [tasks.create_task(each.run()) for each in supervisors]
        periodic = [tasks.create_task(run_periodic_tasks(jobs))]
        if keys is not None:
            periodic.append(tasks.create_task(repeat("key file", keys.reload, pause_seconds=0.5)))
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("serving %s at http://%s:%d", model.names[0], host, listener.getsockname()[1])
        log.info("%d unfinished jobs in %s", len(jobs.active), storage.folder.root)

        await stop.wait()
        log.info("stopping: unfinished jobs resume at the next start")
        deadline = threading.Timer(EXIT_SECONDS, os._exit, [0])  # The data folder is consistent at every moment.
        deadline.daemon = True
        deadline.start()
        jobs.close()
        for supervisor in supervisors:
            supervisor.stop()
        if running := [task for task, each in zip(workers, supervisors, strict=True) if each.state != "waiting"]:
            await asyncio.wait(running, timeout=SAVE_SECONDS)
        http.should_exit = exporter.should_exit = True
        for task in workers + periodic:
            task.cancel()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise a body lags its headers by 40 ms.
    except OSError as error:
        raise OptionError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    return listener


def _register_gauges(jobs: JobQueue, supervisors: list[Supervisor]) -> None:
    """Sets the functions that give the gauges' values. They are called at each scrape, from another thread."""

    def oldest_queued() -> float:
        first = [jobs.active.get(job_id) for job_id in jobs.waiting[:1]]
        return max((time.time() - job.record.created_at for job in first if job), default=0)

    def count(state: WorkerState) -> int:
        return sum(each.state == state for each in supervisors)

    metrics.jobs.labels("queued").set_function(lambda: len(jobs.waiting))
    metrics.jobs.labels("in_progress").set_function(lambda: len(jobs.running()))
    metrics.oldest_queued.set_function(oldest_queued)
    metrics.data_free.set_function(jobs.storage.folder.free_bytes)
    for state in get_args(WorkerState):
        metrics.workers.labels(state).set_function(partial(count, state))
