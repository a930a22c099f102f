"""One rank's networks, and its part in each stage of a video."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import GenerationError, OptionError, RequestError
from splitreel.models.runtime import Runtime
from splitreel.moe.tally import RoutingTally
from splitreel.observer import Observer, Stage
from splitreel.options import EngineOptions
from splitreel.placement.loading import load_networks
from splitreel.placement.memory import private_bytes
from splitreel.placement.planner import Plan, Planner, plan_ranks
from splitreel.placement.ranks.messages import Cost
from splitreel.placement.ranks.sharing import Ranks
from splitreel.placement.selftest import check_fp8, check_kernels
from splitreel.placement.target import Target, out_of_memory_as
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.sampling.denoise import Phase, Velocities, plan_phases
from splitreel.sampling.presets import Shortcuts
from splitreel.sampling.samplers import SAMPLERS, Sampler
from splitreel.sampling.state import ResumeState
from splitreel.sampling.step_cache import StepCache
from splitreel.video.decode import strip_rows
from splitreel_kernels.interruptible import interruptible
from splitreel_kernels.twins import TORCH

# A CPU gives freed memory back once it holds this many times the planned peak. Doing so all the time slows a step by
# a quarter, and the libraries' own buffers add a few per cent that cannot be given back.
TRIM_ABOVE = 1.06


class Course(NamedTuple):
    """What is left to do of one job."""

    request: ResolvedRequest
    sampler: Sampler
    phases: list[Phase]
    resume: ResumeState | None
    encodes: bool  # whether this rank runs the text encoder
    shortcuts: Shortcuts
    may_replay: bool

    @property
    def steps(self) -> dict[str, int]:
        return {phase.name: len(phase.steps) for phase in self.phases}


class Pipeline:
    def __init__(
        self,
        options: EngineOptions,
        checkpoint: Checkpoint,
        target: Target,
        ranks: Ranks,
        expected: VideoRequest | None,
    ) -> None:
        """Lays the weights out for `expected`, which must fit; without one, for the default request if that does."""
        head_widths = {each.width // each.num_attention_heads for each in checkpoint.transformers.values()}
        target = target.with_attention(head_widths)
        self._checkpoint, self.target, self.ranks, parallel = checkpoint, target, ranks, ranks.parallel
        self.budget = agree_on_budget(options, target, ranks)
        self.planners = Planner.for_ranks(checkpoint, str(target.device), target.dtype_name, self.budget, parallel)
        self.planner = self.planners[ranks.rank]
        plan = self._first_plans(expected)[ranks.rank]

        self._interpreter_bytes = private_bytes()
        checkpoint.download_weights(options)
        with out_of_memory_as(OptionError(f"{target.device} ran out of memory: lower the budget")):
            if checkpoint.fp8:
                check_fp8(list(checkpoint.transformers.values()), target)
            self.networks = load_networks(checkpoint, target, self.planner)
            self.networks.cache.arrange(plan.layout)
            if target.kernels is not TORCH:
                with torch.inference_mode():
                    check_kernels(self.networks, target, parallel.spread)

    def _first_plans(self, expected: VideoRequest | None) -> list[Plan]:
        card = self._checkpoint.card
        if expected is None:
            with contextlib.suppress(RequestError):
                return plan_ranks(self.planners, card.resolve(VideoRequest(prompt="any")))
            width, height = card.abilities.width_multiple, card.abilities.height_multiple
            expected = VideoRequest(prompt="the smallest", num_frames=1, guidance_scale=1, width=width, height=height)
        return plan_ranks(self.planners, card.resolve(expected))

    @contextlib.contextmanager
    def measure(self, plan: Plan) -> Iterator[Callable[[], Cost]]:
        """Gives a function for what the job in the block has cost this rank."""
        near_budget, sent = 2 * plan.peak_bytes > self.budget, self.ranks.bytes_sent
        ceiling = self._interpreter_bytes + int(TRIM_ABOVE * plan.peak_bytes) if near_budget else None
        with self.target.peak_memory(ceiling) as peak:
            yield lambda: Cost(peak_memory_bytes=peak(), cache=self._cache_use, bytes_sent=self.ranks.bytes_sent - sent)

    def check_files(self) -> None:
        """The leader does this for all ranks, which share its files."""
        for source in self.networks.sources if self.ranks.rank == 0 else ():
            source.check_unchanged()

    def begin(self, request: ResolvedRequest, plan: Plan, resume: ResumeState | None, encodes: bool) -> Course:
        """Puts the weights where the plan wants them, and starts on the first copies."""
        networks, checkpoint = self.networks, self._checkpoint
        self.check_files()
        sampler = SAMPLERS[request.sampler](checkpoint.scheduler, request, checkpoint.latent_shape(request))
        start = resume.done if resume else 0
        phases = plan_phases(networks.transformers, checkpoint.boundary, sampler.timesteps, request, start)
        # A CUDA graph holds memory of its own, and cannot wait for a transfer, a rank or the host.
        alone = self.target.device.type == "cuda" and self.target.kernels is not TORCH and len(self.planners) == 1
        may_replay = alone and 2 * plan.peak_bytes < self.budget and not plan.layout.streams
        may_replay &= not checkpoint.fp8  # a graph is recorded on a side stream, which the FP8 matmul may ignore
        shortcuts = Shortcuts.allowed(request, checkpoint)
        course = Course(request, sampler, phases, resume, encodes, shortcuts, may_replay)
        networks.cache.arrange(plan.layout)
        networks.cache.expect(encodes, course.steps)
        self._cache_use = networks.cache.use(False, {})  # which forgets an unfinished job's stalls
        return course

    @torch.inference_mode()
    def denoise(
        self, course: Course, texts: list[Tensor], observer: Observer, tally: RoutingTally | None = None
    ) -> ResumeState:
        """The state after the last step, with the routing of all ranks."""
        request, sampler, ranks, cache = course.request, course.sampler, self.ranks, self.networks.cache
        may_replay = course.may_replay and tally is None  # the caller's may look at values
        tally = tally or RoutingTally()
        state = course.resume or ResumeState(0, sampler.noise().to(self.target.device), {}, {})
        if course.resume:
            sampler.restore(state.done, state.history)
            # The ranks' tallies are summed, and each needs every key.
            tally.merge({key: row * (ranks.rank == 0) for key, row in state.tally.items()})
        timesteps, heartbeat = sampler.timesteps.to(self.target.device), ranks.deferring(observer.heartbeat)
        kernels = self.target.kernels
        if self.target.device.type == "cpu":
            kernels = interruptible(kernels, heartbeat)
        run = Runtime(kernels, expert_budget=request.expert_budget, tally=tally)
        observer.progress("denoise", state.done, len(timesteps))
        left = course.steps
        for phase in course.phases:
            if state.skipped:  # so the weights are needed sooner than was expected
                cache.expect(False, left)
            step_cache = StepCache(state.step_cache)
            velocities = Velocities(phase, texts, state.latents, run, ranks, course.shortcuts, step_cache, may_replay)
            for step in phase.steps:
                with ranks.stretch():
                    velocity, skipped = velocities.at(step, state.latents, timesteps[step], heartbeat)
                    latents, totals = sampler.step(step, velocity, state.latents), ranks.add_up(tally.totals)
                    finite = latents.isfinite().all().item()  # waits for the device, which makes the progress true
                self.check_files()  # so that no state is saved that other weights made
                if not finite and ranks.rank == 0:
                    raise GenerationError(f"the latents hold NaN or infinity after step {step + 1}", "nan")
                foresight = dict(step_cache.state) if step + 1 in phase.steps else {}
                all_skipped = (*state.skipped, step) if skipped else state.skipped
                state = ResumeState(step + 1, latents, sampler.history(), totals, foresight, all_skipped)
                observer.resumable(state)
                observer.progress("denoise", state.done, len(timesteps))
            del velocities, left[phase.name]  # the text's keys and values go before the next transformer makes its own
        computed = {phase.name: len(set(phase.steps) - set(state.skipped)) for phase in course.phases}
        self._cache_use = cache.use(course.encodes, computed)
        return state

    @torch.inference_mode()
    def decode(
        self, course: Course, latents: Tensor, most_rows: int | None, heartbeat: Callable[[], None]
    ) -> Iterator[Tensor]:
        """Each strip's frames, a latent frame at a time."""
        # The next job's first layers load meanwhile.
        self.networks.cache.expect(self.ranks.rank == 0, course.steps)
        for strip in strip_rows(latents.shape[3], most_rows):
            part, rows = latents[:, :, :, strip.start : strip.stop], self.ranks.rows(len(strip))
            frames = self.networks.vae(part, self.target.kernels, self.ranks.deferring(heartbeat), rows)
            for _ in range(latents.shape[2]):
                with self.ranks.stretch():
                    pixels = next(frames)
                yield pixels


def agree_on_budget(options: EngineOptions, target: Target, ranks: Ranks, settled: int | None = None) -> int:
    """Every rank gets what the poorest has. Ranks on a CPU share its memory."""
    sharers = ranks.parallel.ranks if target.device.type == "cpu" else 1
    budget = settled or min(options.memory_budget or sys.maxsize, target.free_memory() // sharers)
    return int(min(ranks.everyone.gather(torch.tensor([budget], device=target.device))))


def out_of_memory_in(stage: Stage, target: Target) -> contextlib.AbstractContextManager[None]:
    message = f"{target.device} ran out of memory in the {stage} stage: lower the memory budget"
    return out_of_memory_as(GenerationError(message, "out_of_memory"))
