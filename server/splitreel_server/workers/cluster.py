"""Runs workers on Ray. Each gets a placement group with its devices, where an actor starts it as a child process."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from splitreel.errors import OptionError
from splitreel.subprocesses import Message
from splitreel_server.settings import ServeSettings
from splitreel_server.tasks import errors_logged
from splitreel_server.workers.link import WorkerLost, local_worker
from splitreel_server.workers.private_ray import private_cluster
from splitreel_server.workers.protocol import WORKER_MESSAGES

log = logging.getLogger(__name__)

CLEANUP_SECONDS = 3


def _encode(message: Message) -> tuple[bytes, bytes]:
    return message.model_dump_json().encode(), bytes(message.payload)


def _decode(text: bytes, payload: bytes) -> Message:
    return WORKER_MESSAGES.validate_json(text).model_copy(update={"payload": payload})


class RelayActor:
    """Starts a worker on its Ray node and passes messages on, which cross Ray as JSON and bytes."""

    async def start(self) -> str:
        import ray

        self._stack = contextlib.AsyncExitStack()
        self._link = await self._stack.enter_async_context(local_worker())
        return str(ray.get_runtime_context().get_node_id())

    async def send(self, text: bytes, payload: bytes) -> None:
        self._link.send(_decode(text, payload))

    async def receive(self) -> tuple[bytes, bytes] | str:
        """Returns the worker's next message, or the cause of its end."""
        try:
            return _encode(await self._link.receive())
        except WorkerLost as error:
            return str(error)

    async def close(self) -> None:
        await self._stack.aclose()


class RayLink:
    """Links to a worker through its RelayActor."""

    def __init__(self, actor: Any, node: str) -> None:
        self._actor, self.location = actor, f" of node {node[:8]}"
        self._outbox: asyncio.Queue[Message] = asyncio.Queue()
        self._broken = False

    def send(self, message: Message) -> None:
        self._outbox.put_nowait(message)

    async def deliver(self) -> None:
        """Sends the messages one at a time, since an asynchronous actor does not keep the order of calls."""
        with errors_logged("worker link"), contextlib.suppress(WorkerLost), _as_worker_lost():
            while True:
                message = await self._outbox.get()
                await self._actor.send.remote(*_encode(message))
                del message
        self._broken = True

    async def receive(self) -> Message:
        with _as_worker_lost():
            answer = await self._actor.receive.remote()
        if isinstance(answer, str):
            raise WorkerLost(answer)
        if self._broken:
            raise WorkerLost("a message could not be sent to the worker")
        return _decode(*answer)


@contextlib.contextmanager
def _as_worker_lost() -> Iterator[None]:
    from ray.exceptions import RayError

    try:
        yield
    except RayError as error:
        raise WorkerLost(f"Ray lost the worker: {' '.join(str(error).split())[-300:]}") from error


@dataclass(frozen=True)
class RayCluster:
    """Starts workers of one size on the cluster that this process is connected to."""

    device: str  # cpu or cuda
    resources: dict[str, float]  # of one worker

    @contextlib.asynccontextmanager
    async def worker(self) -> AsyncIterator[RayLink]:
        """Starts a worker, and waits for as long as no node has room for it."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        async with contextlib.AsyncExitStack() as stack:
            with _as_worker_lost():
                group = await asyncio.to_thread(ray.util.placement_group, [self.resources])
                stack.push_async_callback(_best_effort, asyncio.to_thread, ray.util.remove_placement_group, group)
                asked = {f"num_{name.lower()}s": amount for name, amount in self.resources.items()}
                relay: Any = ray.remote(RelayActor)
                actor = relay.options(**asked, scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
                link = RayLink(actor, await actor.start.remote())
            stack.push_async_callback(_best_effort, actor.close.remote)
            stack.callback(asyncio.create_task(link.deliver()).cancel)
            yield link


async def _best_effort(start: Any, *arguments: Any) -> None:
    """Runs a step of the cleanup, which may fail or time out because the node is gone."""
    with contextlib.suppress(WorkerLost, TimeoutError), _as_worker_lost():
        async with asyncio.timeout(CLEANUP_SECONDS):
            await start(*arguments)


@contextlib.contextmanager
def connect(settings: ServeSettings) -> Iterator[RayCluster]:
    with contextlib.ExitStack() as stack:
        try:
            if settings.ray == "local":
                stack.enter_context(private_cluster())
            import ray
        except ImportError as error:
            raise OptionError("--ray needs Ray: in Splitreel's folder, run pip install '.[ray]'") from error
        options: dict[str, Any] = {"include_dashboard": False} if settings.ray == "local" else {}
        try:
            ray.init(settings.ray, configure_logging=False, log_to_driver=False, **options)
        except Exception as error:  # The kind of error depends on the address's scheme.
            raise OptionError(f"cannot use Ray at {settings.ray}: {' '.join(str(error).split())[:300]}") from error
        stack.callback(ray.shutdown)
        yield _size_workers(settings, [node["Resources"] for node in ray.nodes() if node["Alive"]])


def _size_workers(settings: ServeSettings, nodes: list[dict[str, float]]) -> RayCluster:
    """Chooses each worker's resources once, since another device or thread count would change a resumed video."""
    (device,), ranks = settings.devices, settings.ranks
    if device == "auto":
        device = "cuda" if any(node.get("GPU") for node in nodes) else "cpu"
    cores = [node["CPU"] for node in nodes if node.get("CPU")]
    share = int(min(cores, default=0))
    while share > ranks and sum(count // share for count in cores) < settings.workers:
        share -= 1  # A worker cannot span two nodes.
    resources = {"GPU": float(ranks), "CPU": ranks} if device == "cuda" else {"CPU": float(max(ranks, share))}
    if settings.ray == "local":  # No node will ever join, so a worker must not wait for one.
        needed, gpus = settings.workers * ranks, int(sum(node.get("GPU", 0) for node in nodes))
        if device == "cuda" and needed > gpus:
            raise OptionError(f"{settings.workers} workers of {ranks} ranks need {needed} GPUs, and Ray finds {gpus}")
        if needed > sum(cores):
            resources["CPU"] = 0.001  # The workers share the cores.
    log.info("each worker asks Ray for %s", ", ".join(f"{amount:g} {name}" for name, amount in resources.items()))
    return RayCluster(device, resources)
