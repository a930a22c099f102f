"""The public `Engine` loads a model, and makes videos with it."""

import gc
import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError

from splitreel.card import CardFile, ModelCard
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.device.target import Target
from splitreel.errors import OptionError, RankLost, SplitreelError
from splitreel.execution.denoise import DenoisePlan
from splitreel.execution.messages import RankCost
from splitreel.execution.model_runner import ModelRunner, RankResult
from splitreel.execution.networks import Networks
from splitreel.execution.observer import Observer
from splitreel.execution.rank_pool import RankPool
from splitreel.layers.routing_stats import RoutingStats
from splitreel.media.video import Video
from splitreel.options import EngineOptions
from splitreel.planning.parallel import ParallelMode
from splitreel.request import VideoRequest
from splitreel.sampling.state import ResumeState
from splitreel.schema import describe
from splitreel.stats import Stats, add_cache_uses
from splitreel.units import in_units

log = logging.getLogger(__name__)


class Engine:
    """Holds a loaded model. It makes one video at a time, and calls from other threads wait their turn.

    With several devices, this process is the first rank (the leader), and it starts a process for each of the others.
    """

    def __init__(
        self,
        options: EngineOptions,
        expected: VideoRequest | None = None,
        on_rank_lost: Callable[[RankLost], None] = lambda _: None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Places the weights for the `expected` request, which must fit. `checkpoint` saves opening the model again."""
        target = Target.choose(options)
        self.checkpoint = checkpoint or Checkpoint.open(options)
        self.parallel = ParallelMode.choose(options, self.checkpoint)
        self._lock = threading.Lock()
        if not isinstance(options.model_card, CardFile):  # otherwise, whoever read the card has logged it
            log.info("%s", self.card.summary())
        self._new_pool = partial(RankPool, options, self.checkpoint, target, expected, on_rank_lost)
        self._pool = self._new_pool()
        with target.current(), self._pool.starting() as context:
            self._runner: ModelRunner | None = ModelRunner(options, self.checkpoint, target, context, expected)
        self.target, self.budget, self.planner = self._runner.target, self._runner.budget, self._runner.planner
        log.info("%s on %s", options.model, self._describe())

    @classmethod
    def load(cls, model: str | Path = "demo", *, device: str | torch.device | None = None, **options: Any) -> Self:
        """`model` is a hub id, a folder or "demo". `options` are the fields of `EngineOptions`."""
        if device is not None and options.setdefault("devices", [device]) != [device]:
            raise OptionError("give device or devices, not both")
        try:
            checked = EngineOptions.model_validate({"model": model, **options})
        except ValidationError as error:
            raise OptionError(describe(error)) from error
        return cls(checked)

    def generate(
        self,
        request: VideoRequest,
        observer: Observer | None = None,
        resume: ResumeState | None = None,
        routing_stats: RoutingStats | None = None,
    ) -> Video:
        """Generates one video: encodes the text, denoises, decodes.

        `resume` is a state that an observer was given for the same resolved request. `routing_stats` is shown every
        routing decision of this rank.
        """
        with self._lock, self.target.current():
            runner = self._open_runner()
            plan = runner.plan(self.checkpoint.resolve(request), resume)
            if not self.ranks_alive:
                self._pool = self._new_pool()
                with self._pool.starting(self.budget) as context:
                    runner.context = context
            with self._pool.running(plan.request, resume) as follower_costs:
                result = runner.run(plan, observer or Observer(), routing_stats)
        assert result.frames is not None
        latents = result.state.latents.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return Video(result.frames, latents, plan.request, self._stats(plan, result, [result.cost, *follower_costs]))

    def close(self) -> None:
        """Gives the model's memory back, and ends the other ranks."""
        with self._lock:
            self._pool.close()
            if self._runner is not None:
                self._runner.networks.cache.close()
            self._runner = None
            gc.collect()  # the modules and the cache refer to each other
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def card(self) -> ModelCard:
        return self.checkpoint.card

    @property
    def networks(self) -> Networks:
        return self._open_runner().networks

    @property
    def ranks_alive(self) -> bool:
        """Is false once a failure has ended the other ranks. The next video starts them again."""
        return self._pool.alive

    def _open_runner(self) -> ModelRunner:
        if self._runner is None:
            raise SplitreelError("the engine is closed")
        return self._runner

    def _describe(self) -> str:
        devices, numbers, kernels = str(self.target.device), self.target.dtype_name, self.target.kernels
        if self.parallel.ranks > 1:
            devices += f" and {self.parallel.ranks - 1} more, by {self.parallel}"
        if self.checkpoint.fp8:
            numbers += " and FP8"
        budget = f"a memory budget of {in_units(self.budget)}"
        return f"{devices}: {numbers}, {kernels.name} kernels, {kernels.attention_name}, {budget}"

    def _stats(self, plan: DenoisePlan, result: RankResult, costs: list[RankCost]) -> Stats:
        stats = Stats(
            seconds=result.seconds,
            peak_memory_bytes=max(cost.peak_memory_bytes for cost in costs),
            planned_peak_bytes=max(memory.peak_bytes for memory in plan.memory),
            cache=add_cache_uses([cost.cache for cost in costs]),
            vae_tiles=len(plan.strips),
            expert_loads=RoutingStats(result.state.routing).read(),
        )
        if plan.request.preset == "fast":
            stats["skipped"] = plan.shortcuts.report(result.state.skipped)
        if self.checkpoint.fp8:
            stats["quantize"] = "fp8"
        if len(costs) > 1:
            stats["rank_peak_bytes"] = [cost.peak_memory_bytes for cost in costs]
            stats["bytes_exchanged"] = sum(cost.bytes_sent for cost in costs)
        return stats
