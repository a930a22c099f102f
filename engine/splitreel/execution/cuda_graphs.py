"""Replays a step as one CUDA graph, for work so small that launching its kernels takes longer than running them."""

import contextlib
import dataclasses
import functools
import gc
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from splitreel.layers.routing_stats import RoutingStats
from splitreel.layers.runtime import Runtime

Step = Callable[[Tensor, Tensor, Runtime, Callable[[], None]], Tensor]  # latents, timestep, runtime, heartbeat
MOST_WORK = 10**10  # rows · width² of a layer: under half a millisecond on an H100


_recording_stream = functools.cache(torch.cuda.Stream)  # torch's own is on whichever device recorded first
_recording = threading.Lock()


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector could destroy an old graph or unpin memory, and CUDA allows neither during a capture."""
    with _recording:  # so that one engine's capture does not turn the collector on during another's
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


class GraphedStep:
    """The first call runs as usual, the second is recorded, and the others are replays. It lives for one phase."""

    def __init__(self, step: Step) -> None:
        self._step, self._routing_stats = step, RoutingStats()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []

    def __call__(self, latents: Tensor, timestep: Tensor, run: Runtime, heartbeat: Callable[[], None]) -> Tensor:
        if not self._inputs:  # libraries make their plans and workspaces at first use, which cannot be recorded
            self._inputs = [latents.clone(), timestep.clone()]
            return self._step(latents, timestep, run, heartbeat)
        self._inputs[0].copy_(latents)
        self._inputs[1].copy_(timestep)
        self._graph = self._graph or self._record(dataclasses.replace(run, routing_stats=self._routing_stats))
        self._graph.replay()
        if run.routing_stats is not None:
            run.routing_stats.merge(self._routing_stats.totals)
        heartbeat()
        return self._velocity.clone()

    def _record(self, run: Runtime) -> torch.cuda.CUDAGraph:
        """The capture is thread-local, because another thread may be copying a state to the host."""
        graph, stream = torch.cuda.CUDAGraph(), _recording_stream(self._inputs[0].device)
        with _without_garbage_collection(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._velocity = self._step(self._inputs[0], self._inputs[1], run, lambda: None)
        return graph
