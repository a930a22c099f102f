"""The way of one video: text, denoising, decoding."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from splitreel.card import ModelCard
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import GenerationError, OptionError, SplitreelError
from splitreel.models.runtime import Runtime
from splitreel.moe.tally import RoutingTally
from splitreel.observer import Frames, Observer, Stage
from splitreel.options import EngineOptions
from splitreel.placement.loading import Networks, load_networks
from splitreel.placement.selftest import check_kernels
from splitreel.placement.target import Target
from splitreel.prompts import branch_prompts, check_prompts
from splitreel.request import ResolvedRequest, VideoRequest
from splitreel.sampling.denoise import denoise, draw_noise, plan_phases
from splitreel.sampling.samplers import UniPC
from splitreel.sampling.state import ResumeState
from splitreel.schema import describe
from splitreel.stats import Stats
from splitreel.video.result import Video
from splitreel_kernels import TORCH

log = logging.getLogger(__name__)


class Engine:
    """A loaded model. It makes one video at a time; calls from other threads wait their turn."""

    def __init__(self, options: EngineOptions) -> None:
        self.target = target = Target.choose(options)
        self.checkpoint = Checkpoint.open(options, weights=True)
        log.info("%s on %s, %s, %s kernels", options.model, target.device, target.dtype_name, target.kernels.name)
        log.info("%s", self.card.summary())
        self._lock = threading.Lock()
        with target.current(), _out_of_memory_as(OptionError(f"{options.model} does not fit on {target.device}")):
            self._networks: Networks | None = load_networks(self.checkpoint, target)
            if target.kernels is not TORCH:
                with torch.inference_mode():
                    check_kernels(self._networks, target)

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
            self._networks = None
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
            message = f"{self.target.device} ran out of memory in the {stage} stage: ask for fewer pixels or frames"
            with _out_of_memory_as(GenerationError(message, "out_of_memory")):
                yield
            self.target.synchronize()
            seconds[stage] = time.perf_counter() - start

        with self._lock, self.target.current(), torch.inference_mode():
            check_prompts(resolved, self.networks.text.count_tokens, self.card.abilities.max_prompt_tokens)
            self.target.reset_peak_memory()
            with timed("text"):
                texts = self._encode(resolved, observer)
            with timed("denoise"):
                latents = self._denoise(resolved, texts, tally, resume, observer)
            with timed("decode"):
                frames = self._decode(resolved, latents, observer)
            stats = Stats(seconds=seconds, peak_memory_bytes=self.target.peak_memory(), expert_loads=tally.read())
        return Video(frames, latents.to("cpu", copy=True, memory_format=torch.contiguous_format), resolved, stats)

    def _encode(self, request: ResolvedRequest, observer: Observer) -> list[Tensor]:
        prompts, encoder = branch_prompts(request), self.networks.text
        texts: list[Tensor] = []
        observer.progress("text", 0, len(prompts))
        for name, prompt in prompts.items():
            texts.append(encoder.encode(prompt) if name == "prompt" else encoder.encode_negative(prompt))
            observer.progress("text", len(texts), len(prompts))
        return texts

    def _denoise(
        self,
        request: ResolvedRequest,
        texts: list[Tensor],
        tally: RoutingTally,
        resume: ResumeState | None,
        observer: Observer,
    ) -> Tensor:
        run = Runtime(self.target.kernels, expert_budget=request.expert_budget, tally=tally)
        sampler = UniPC(self.checkpoint.scheduler, request)
        if resume is None:
            start, latents = 0, draw_noise(self.checkpoint.latent_shape(request), request.seed).to(self.target.device)
        else:
            start, latents = resume.done, resume.latents
            sampler.restore(resume.done, resume.history)

        observer.progress("denoise", start, request.num_inference_steps)
        for phase in plan_phases(
            self.networks.transformers, self.checkpoint.boundary, sampler.timesteps, request, start
        ):
            steps = denoise(phase, latents, texts, sampler, run, observer.heartbeat)
            for done, latents in steps:
                observer.resumable(ResumeState(done, latents, sampler.history(), dict(tally.totals)))
                observer.progress("denoise", done, request.num_inference_steps)
        return latents

    def _decode(self, request: ResolvedRequest, latents: Tensor, observer: Observer) -> Frames:
        frames = np.empty((request.num_frames, request.height, request.width, 3), np.uint8)
        filled = 0
        observer.progress("decode", 0, latents.shape[2])
        for done, pixels in enumerate(self.networks.vae(latents, self.target.kernels, observer.heartbeat), 1):
            pixels = pixels.float()
            if not pixels.sum().isfinite():
                raise GenerationError(f"the VAE gave NaN or infinity from frame {filled + 1}", "nan")
            chunk = frames[filled : filled + len(pixels)]
            torch.from_numpy(chunk).copy_(pixels.clamp_(-1, 1).add_(1).mul_(127.5).round_().byte())
            filled += len(chunk)
            observer.frames(chunk)
            observer.progress("decode", done, latents.shape[2])
        return frames


@contextlib.contextmanager
def _out_of_memory_as(replacement: SplitreelError) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator has no exception type of its own.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise replacement from error
        raise
