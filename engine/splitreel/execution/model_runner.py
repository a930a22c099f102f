"""Runs one rank's part in a video. The leader and the followers all call `ModelRunner.run`."""

import contextlib
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.device.host_memory import private_bytes
from splitreel.device.target import Target, out_of_memory_as
from splitreel.distributed.context import ParallelContext
from splitreel.errors import GenerationError, OptionError, RequestError
from splitreel.execution.denoise import DenoisePlan, Denoiser
from splitreel.execution.frames import FrameCollector
from splitreel.execution.kernel_check import check_fp8, check_kernels
from splitreel.execution.messages import RankCost
from splitreel.execution.networks import load_networks
from splitreel.execution.observer import Observer
from splitreel.layers.routing_stats import RoutingStats
from splitreel.layers.runtime import Runtime
from splitreel.media import Frames
from splitreel.models.prompts import branch_prompts
from splitreel.options import EngineOptions
from splitreel.planning.planner import MemoryPlan, Planner, plan_ranks
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.sampling.state import ResumeState
from splitreel.stats import Stage
from splitreel_kernels.cpu.interruptible import interruptible
from splitreel_kernels.reference import TORCH

# A CPU gives freed memory back once it holds this many times the planned peak. Doing so all the time slows a step by
# a quarter, and the libraries' own buffers add a few per cent that cannot be given back.
TRIM_ABOVE = 1.06


class RankResult(NamedTuple):
    """Holds what one rank has after a video. Only the leader collects the frames."""

    state: ResumeState
    frames: Frames | None
    seconds: dict[str, float]  # by stage
    cost: RankCost


class ModelRunner:
    """Holds one rank's share of the model, and runs the three stages of a video on it."""

    def __init__(
        self,
        options: EngineOptions,
        checkpoint: Checkpoint,
        target: Target,
        context: ParallelContext,
        expected: VideoRequest | None,
        budget: int | None = None,
    ) -> None:
        """Without a `budget`, the ranks agree on the largest one that each of them has room for."""
        head_widths = {each.width // each.num_attention_heads for each in checkpoint.transformers.values()}
        self._checkpoint, self.target, self.context = checkpoint, target.with_attention(head_widths), context
        sharers = context.mode.ranks if target.device.type == "cpu" else 1  # ranks on a CPU share its memory
        room = min(options.memory_budget or sys.maxsize, target.free_memory() // sharers)
        self.budget = budget or context.smallest(room)
        planners = Planner.for_ranks(checkpoint, str(target.device), target.dtype_name, self.budget, context.mode)
        self._plan_memory = partial(plan_ranks, planners, allow_strips=options.allows_strips)
        self.planner = planners[context.rank]
        layout = self._first_plans(expected)[context.rank].layout

        self._interpreter_bytes = private_bytes()
        checkpoint.download_weights()
        with out_of_memory_as(OptionError(f"{target.device} ran out of memory: lower the budget")):
            if checkpoint.fp8:
                check_fp8(list(checkpoint.transformers.values()), target)
            self.networks = load_networks(checkpoint, self.target, self.planner)
            self.networks.cache.arrange(layout)
            if target.kernels is not TORCH:
                check_kernels(self.networks, self.target, context.mode.expert_parallel)

    def _first_plans(self, expected: VideoRequest | None) -> list[MemoryPlan]:
        """With no expected request, plans for the default one if that fits, and otherwise for the smallest."""
        card = self._checkpoint.card
        if expected is None:
            with contextlib.suppress(RequestError):
                return self._plan_memory(card.resolve(VideoRequest(prompt="any")))
            width, height = card.abilities.width_multiple, card.abilities.height_multiple
            expected = card.resolve(VideoRequest(prompt="any", guidance_scale=1))
            expected = expected.model_copy(update={"num_frames": 1, "width": width, "height": height})
        return self._plan_memory(card.resolve(expected))

    def plan(self, request: ResolvedRequest, resume: ResumeState | None) -> DenoisePlan:
        """Plans a job. One that cannot run is refused here, before any rank has begun it."""
        self._check_files()
        return DenoisePlan.make(self._checkpoint, request, resume, self._plan_memory(request))

    @torch.inference_mode()
    def run(self, plan: DenoisePlan, observer: Observer, routing_stats: RoutingStats | None = None) -> RankResult:
        context, cache, memory = self.context, self.networks.cache, plan.memory[self.context.rank]
        seconds: dict[str, float] = {}
        sent_before, near_budget = context.bytes_sent, 2 * memory.peak_bytes > self.budget
        ceiling = self._interpreter_bytes + int(TRIM_ABOVE * memory.peak_bytes) if near_budget else None
        with self.target.peak_memory(ceiling) as peak_bytes:
            with self._stage("text", seconds):
                cache.arrange(memory.layout)
                cache.follow(2 * plan.order_of_use(self.planner.units))  # the next job will probably be like this one
                texts = self._encode(plan.request, observer)
            with self._stage("denoise", seconds):
                state = self._denoise(plan, texts, observer, routing_stats)
            with self._stage("decode", seconds):
                frames = self._decode(plan, state.latents, observer)
            use = cache.usage(plan.order_of_use(self.planner.units, state.skipped))
            cost = RankCost(peak_memory_bytes=peak_bytes(), cache=use, bytes_sent=context.bytes_sent - sent_before)
        return RankResult(state, frames, seconds, cost)

    @contextlib.contextmanager
    def _stage(self, stage: Stage, seconds: dict[str, float]) -> Iterator[None]:
        start = time.perf_counter()
        message = f"{self.target.device} ran out of memory in the {stage} stage: lower the memory budget"
        with out_of_memory_as(GenerationError(message, "out_of_memory")):
            yield
        self.target.synchronize()
        seconds[stage] = time.perf_counter() - start

    def _encode(self, request: ResolvedRequest, observer: Observer) -> list[Tensor]:
        """The leader encodes each guidance branch's prompt, and sends the results to the followers."""
        prompts = list(branch_prompts(request, self._checkpoint.text_encoder).values())
        observer.progress("text", 0, len(prompts))
        if self.networks.text is not None:
            texts = self.networks.text.encode_branches(prompts, observer.heartbeat)
        else:
            shape = 0, self._checkpoint.text_encoder.width
            texts = [torch.empty(shape, dtype=self.target.dtype, device=self.target.device)] * len(prompts)
        with self.context.lockstep():
            texts = [self.context.broadcast(text) for text in texts]
        for done in range(len(texts)):
            observer.progress("text", done + 1, len(texts))
        return texts

    def _denoise(
        self, plan: DenoisePlan, texts: list[Tensor], observer: Observer, routing_stats: RoutingStats | None
    ) -> ResumeState:
        """Returns the state after the last step, with the routing statistics of all ranks."""
        context, sampler, device = self.context, plan.sampler, self.target.device
        use_graphs = routing_stats is None and self._may_use_graphs(plan)  # the caller's statistics may read values
        routing_stats = routing_stats or RoutingStats()
        state = plan.resume or ResumeState(0, sampler.noise().to(device), {}, {})
        if plan.resume:
            sampler.restore(state.history)
            # The ranks' statistics are summed, so only the leader takes the old counts. Each rank needs every key.
            routing_stats.merge({key: row * context.is_leader for key, row in state.routing.items()})
        heartbeat, timesteps = context.deferring_errors(observer.heartbeat), sampler.timesteps.to(device)
        kernels = interruptible(self.target.kernels, heartbeat) if device.type == "cpu" else self.target.kernels
        run = Runtime(kernels, expert_budget=plan.request.expert_budget, routing_stats=routing_stats)
        observer.progress("denoise", state.done, len(timesteps))
        for phase in plan.phases:
            model = self.networks.transformers[phase.transformer]
            denoiser = Denoiser(model, phase, texts, state, run, context, plan.shortcuts, use_graphs)
            for step in phase.steps:
                with context.lockstep():
                    velocity = denoiser.velocity(step, state.latents, timesteps[step], heartbeat)
                    latents, routing = sampler.step(step, velocity, state.latents), context.sum(routing_stats.totals)
                    finite = latents.isfinite().all().item()  # this waits for the device, so the progress is true
                self._check_files()  # so that no state is saved that other weights made
                if not finite and context.is_leader:
                    raise GenerationError(f"the latents hold NaN or infinity after step {step + 1}", "nan")
                step_cache = dict(denoiser.step_cache.state) if step + 1 in phase.steps else {}
                state = ResumeState(step + 1, latents, sampler.history(), routing, step_cache, denoiser.skipped)
                observer.resumable(state)
                observer.progress("denoise", state.done, len(timesteps))
            del denoiser  # this frees the text's keys and values before the next transformer makes its own
        return state

    def _may_use_graphs(self, plan: DenoisePlan) -> bool:
        """A CUDA graph holds memory of its own, and cannot wait for a transfer or for another rank."""
        memory, *other_ranks = plan.memory
        if self.target.device.type != "cuda" or self.target.kernels is TORCH or other_ranks or memory.layout.streams:
            return False
        # A graph is captured on a side stream, which the FP8 matmul may ignore.
        return 2 * memory.peak_bytes < self.budget and not self._checkpoint.fp8

    def _decode(self, plan: DenoisePlan, latents: Tensor, observer: Observer) -> Frames | None:
        """Each rank decodes its rows of each latent frame, and the leader collects the pixels."""
        context, length = self.context, latents.shape[2]
        video = FrameCollector(plan.request, latents.shape[3]) if context.is_leader else None
        heartbeat, total = context.deferring_errors(observer.heartbeat), len(plan.strips) * length
        observer.progress("decode", 0, total)
        for number, strip in enumerate(plan.strips):
            part = latents[:, :, :, strip.start : strip.stop]
            decoded = self.networks.vae(part, self.target.kernels, heartbeat, context.rows(len(strip)))
            for index in range(length):
                with context.lockstep():
                    pixels = next(decoded)
                if video is not None:
                    frames = video.add(strip, pixels)
                    if strip is plan.strips[-1]:  # only then are the frames whole
                        observer.frames(frames)
                observer.progress("decode", number * length + index + 1, total)
        return None if video is None else video.frames

    def _check_files(self) -> None:
        """The leader does this for all ranks, which share its files."""
        if self.context.is_leader:
            for source in self.networks.sources:
                source.check_unchanged()
