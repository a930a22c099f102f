"""The way of one video: text, denoising, decoding."""

import contextlib
import gc
import logging
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import Tensor

from splitreel.card import ModelCard
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import GenerationError, OptionError, RequestError, SplitreelError
from splitreel.models.runtime import Runtime
from splitreel.moe.tally import RoutingTally
from splitreel.observer import Observer, Stage
from splitreel.options import EngineOptions
from splitreel.placement.loading import Networks, load_networks
from splitreel.placement.memory import private_bytes
from splitreel.placement.planner import Plan, Planner, in_units
from splitreel.placement.selftest import check_kernels
from splitreel.placement.target import Target
from splitreel.prompts import branch_prompts, check_prompts
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.sampling.denoise import Phase, denoise, draw_noise, plan_phases
from splitreel.sampling.samplers import UniPC
from splitreel.sampling.state import ResumeState
from splitreel.schema import describe
from splitreel.stats import Stats
from splitreel.video.decode import decode, strip_rows
from splitreel.video.result import Video
from splitreel_kernels.twins import TORCH

log = logging.getLogger(__name__)

# A CPU gives freed memory back once it holds this many times the planned peak. Doing so all the time slows a step by
# a quarter, and the libraries' own buffers add a few per cent that cannot be given back.
TRIM_ABOVE = 1.06


class Engine:
    """A loaded model. It makes one video at a time; calls from other threads wait their turn."""

    def __init__(self, options: EngineOptions, expected: VideoRequest | None = None) -> None:
        """Lays the weights out for `expected`, which must fit; without one, for the default request if that does."""
        self.target = target = Target.choose(options)
        self.checkpoint = Checkpoint.open(options)
        self.budget = min(options.memory_budget or sys.maxsize, target.free_memory())
        self.planner = Planner(self.checkpoint, str(target.device), target.dtype_name, self.budget)
        plan = self._first_plan(expected)
        running = f"{target.dtype_name}, {target.kernels.name} kernels, a memory budget of {in_units(self.budget)}"
        log.info("%s on %s: %s", options.model, target.device, running)
        log.info("%s", self.card.summary())

        self._lock, self._interpreter_bytes = threading.Lock(), private_bytes()
        self.checkpoint.download_weights(options)
        with target.current(), _out_of_memory_as(OptionError(f"{target.device} ran out of memory: lower the budget")):
            self._networks: Networks | None = load_networks(self.checkpoint, target, self.planner.units)
            self._networks.cache.arrange(plan.layout)
            if target.kernels is not TORCH:
                with torch.inference_mode():
                    check_kernels(self._networks, target)

    def _first_plan(self, expected: VideoRequest | None) -> Plan:
        if expected is None:
            with contextlib.suppress(RequestError):
                return self.planner.plan(self.card.resolve(VideoRequest(prompt="any")))
            width, height = self.card.abilities.width_multiple, self.card.abilities.height_multiple
            expected = VideoRequest(prompt="the smallest", num_frames=1, guidance_scale=1, width=width, height=height)
        return self.planner.plan(self.card.resolve(expected))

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives the model's memory back."""
        with self._lock:
            if self._networks is not None:
                self._networks.cache.close()
            self._networks = None
            gc.collect()  # the modules and the cache refer to each other
            torch.cuda.empty_cache()

    @property
    def card(self) -> ModelCard:
        return self.checkpoint.card

    @property
    def networks(self) -> Networks:
        if self._networks is None:
            raise SplitreelError("the engine is closed")
        return self._networks

    def generate(
        self, request: VideoRequest, observer: Observer | None = None, resume: ResumeState | None = None
    ) -> Video:
        """`resume` is a state that an observer was given for the same resolved request."""
        resolved, observer = self.card.resolve(request), observer or Observer()
        tally = RoutingTally(resume.tally if resume else None)
        seconds: dict[str, float] = {}

        @contextlib.contextmanager
        def timed(stage: Stage) -> Iterator[None]:
            start = time.perf_counter()
            message = f"{self.target.device} ran out of memory in the {stage} stage: lower the memory budget"
            with _out_of_memory_as(GenerationError(message, "out_of_memory")):
                yield
            self.target.synchronize()
            seconds[stage] = time.perf_counter() - start

        plan = self.planner.plan(resolved)
        near_budget = 2 * plan.peak_bytes > self.budget
        ceiling = self._interpreter_bytes + int(TRIM_ABOVE * plan.peak_bytes) if near_budget else None
        with self._lock, self.target.current(), self.target.peak_memory(ceiling) as peak_memory:
            networks = self.networks
            check_prompts(resolved, networks.text.count_tokens, self.card.abilities.max_prompt_tokens)
            sampler, prompts = UniPC(self.checkpoint.scheduler, resolved), branch_prompts(resolved)
            start = resume.done if resume else 0
            phases = plan_phases(networks.transformers, self.checkpoint.boundary, sampler.timesteps, resolved, start)
            steps = {phase.name: len(phase.steps) for phase in phases}
            with timed("text"):
                networks.cache.arrange(plan.layout)
                networks.cache.expect(len(prompts) - networks.text.remembers(prompts.get("negative_prompt")), steps)
                texts = self._encode(prompts, observer)
            with timed("denoise"):
                latents = self._denoise(resolved, phases, sampler, texts, tally, resume, observer)
            cache_use = networks.cache.use()
            with timed("decode"):
                networks.cache.expect(1, steps)  # the next job's first layers load meanwhile
                strips = strip_rows(latents.shape[3], plan.strip_rows)
                frames = decode(networks.vae, latents, strips, resolved, self.target.kernels, observer)
            stats = Stats(
                seconds=seconds,
                peak_memory_bytes=peak_memory(),
                planned_peak_bytes=plan.peak_bytes,
                cache=cache_use,
                vae_tiles=len(strips),
                expert_loads=tally.read(),
            )
        return Video(frames, latents.to("cpu", copy=True, memory_format=torch.contiguous_format), resolved, stats)

    @torch.inference_mode()
    def _encode(self, prompts: dict[str, str], observer: Observer) -> list[Tensor]:
        encoder = self.networks.text
        texts: list[Tensor] = []
        observer.progress("text", 0, len(prompts))
        for name, prompt in prompts.items():
            texts.append(encoder.encode(prompt) if name == "prompt" else encoder.encode_negative(prompt))
            observer.progress("text", len(texts), len(prompts))
        return texts

    @torch.inference_mode()
    def _denoise(
        self,
        request: ResolvedRequest,
        phases: list[Phase],
        sampler: UniPC,
        texts: list[Tensor],
        tally: RoutingTally,
        resume: ResumeState | None,
        observer: Observer,
    ) -> Tensor:
        run = Runtime(self.target.kernels, expert_budget=request.expert_budget, tally=tally)
        if resume is None:
            start, latents = 0, draw_noise(self.checkpoint.latent_shape(request), request.seed).to(self.target.device)
        else:
            start, latents = resume.done, resume.latents
            sampler.restore(resume.done, resume.history)

        observer.progress("denoise", start, request.num_inference_steps)
        for phase in phases:
            steps = denoise(phase, latents, texts, sampler, run, observer.heartbeat)
            for done, latents in steps:
                observer.resumable(ResumeState(done, latents, sampler.history(), dict(tally.totals)))
                observer.progress("denoise", done, request.num_inference_steps)
        return latents


@contextlib.contextmanager
def _out_of_memory_as(replacement: SplitreelError) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator has no exception type of its own.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise replacement from error
        raise
