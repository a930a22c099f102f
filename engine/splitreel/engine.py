"""The way of one video: text, denoising, decoding."""

import contextlib
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from splitreel.card import CardFile, ModelCard
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.errors import OptionError, RankLost, SplitreelError
from splitreel.moe.tally import RoutingTally
from splitreel.observer import Observer, Stage
from splitreel.options import EngineOptions
from splitreel.pipeline import Pipeline, agree_on_budget, out_of_memory_in
from splitreel.placement.loading import Networks
from splitreel.placement.planner import Planner, in_units, plan_ranks
from splitreel.placement.ranks.crew import Crew
from splitreel.placement.ranks.messages import Job, Start
from splitreel.placement.ranks.modes import Parallel
from splitreel.placement.target import Target
from splitreel.prompts import branch_prompts, check_prompts
from splitreel.request import VideoRequest
from splitreel.sampling.presets import DENSITY
from splitreel.sampling.state import ResumeState
from splitreel.schema import describe
from splitreel.stats import Skipped, Stats, add_cache_uses
from splitreel.video.decode import collect_frames, strip_rows
from splitreel.video.result import Video

log = logging.getLogger(__name__)


class Engine:
    """A loaded model. It makes one video at a time; calls from other threads wait their turn.

    With several devices, this process is the first rank, and starts one more process for each of the others.
    """

    def __init__(
        self,
        options: EngineOptions,
        expected: VideoRequest | None = None,
        on_rank_lost: Callable[[RankLost], None] = lambda _: None,
    ) -> None:
        """Lays the weights out for `expected`, which must fit; without one, for the default request if that does."""
        self.target = target = Target.choose(options)
        self.checkpoint = Checkpoint.open(options)
        self.parallel = Parallel.choose(options, self.checkpoint)
        self._options, self._expected = self.checkpoint.pinned(options), expected
        self._lock, self._on_rank_lost = threading.Lock(), on_rank_lost
        if not isinstance(options.model_card, CardFile):  # or whoever read it has said where it is from
            log.info("%s", self.card.summary())
        with target.current(), self._new_crew() as crew:
            self._pipeline: Pipeline | None = Pipeline(options, self.checkpoint, target, crew.ranks, expected)
        shared = f" and {self.parallel.ranks - 1} more, by {self.parallel}" * (self.parallel.ranks > 1)
        self.target = target = self._pipeline.target
        kernels = f"{target.kernels.name} kernels, {target.kernels.attention_name}"
        numbers = target.dtype_name + " and FP8" * self.checkpoint.fp8
        running = f"{numbers}, {kernels}, a memory budget of {in_units(self.budget)}"
        log.info("%s on %s%s: %s", options.model, target.device, shared, running)

    @contextlib.contextmanager
    def _new_crew(self) -> Iterator[Crew]:
        """The followers load during the block."""
        shared: dict[str, Any] = {
            "options": self._options,
            "expected": self._expected,
            "threads": self.target.threads or 1,
        }
        if self.parallel.ranks > 1:
            shared["fingerprint"] = self.checkpoint.fingerprint
        self._crew = crew = Crew(self.parallel, self.target.device, self._on_rank_lost)
        with crew.watch():
            crew.start(lambda rank, port: Start.model_validate(shared | {"rank": rank, "port": port}))
            yield crew
            crew.answers()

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
        """Gives the model's memory back, and ends the other ranks."""
        with self._lock:
            self._crew.end()
            if self._pipeline is not None:
                self._pipeline.networks.cache.close()
            self._pipeline = None
            gc.collect()  # the modules and the cache refer to each other
            torch.cuda.empty_cache()

    @property
    def card(self) -> ModelCard:
        return self.checkpoint.card

    @property
    def _open(self) -> Pipeline:
        if self._pipeline is None:
            raise SplitreelError("the engine is closed")
        return self._pipeline

    @property
    def networks(self) -> Networks:
        return self._open.networks

    @property
    def planner(self) -> Planner:
        return self._open.planner

    @property
    def budget(self) -> int:
        return self._open.budget

    @property
    def whole(self) -> bool:
        """False once a failure has ended the other ranks. The next video starts them again."""
        return self._crew.alive

    def generate(
        self,
        request: VideoRequest,
        observer: Observer | None = None,
        resume: ResumeState | None = None,
        tally: RoutingTally | None = None,
    ) -> Video:
        """`resume` is a state that an observer was given for the same resolved request.

        `tally` is shown this rank's every routing decision.
        """
        resolved, observer = self.card.resolve(request), observer or Observer()
        seconds: dict[str, float] = {}

        @contextlib.contextmanager
        def timed(stage: Stage) -> Iterator[None]:
            start = time.perf_counter()
            with out_of_memory_in(stage, self.target):
                yield
            self.target.synchronize()
            seconds[stage] = time.perf_counter() - start

        with self._lock, self.target.current():
            pipeline, prompts = self._open, branch_prompts(resolved, self.checkpoint.text_encoder)
            check_prompts(resolved, self.card, self.checkpoint.text_encoder, pipeline.networks.text.count_tokens)
            plans = plan_ranks(pipeline.planners, resolved)
            if not self.whole:
                with self._new_crew() as crew:
                    pipeline.ranks = crew.ranks
                    agree_on_budget(self._options, self.target, crew.ranks, pipeline.budget)
            with pipeline.measure(plans[0]) as own_cost:
                with timed("text"):
                    course = pipeline.begin(resolved, plans[0], resume, encodes=True)
                    texts = self._encode(prompts, observer)
                job = Job(request=resolved, strip_rows=plans[0].strip_rows)
                with self._crew.job(job, lambda: (_to_bytes(texts), resume.to_bytes() if resume else b"")) as costs:
                    with timed("denoise"):
                        state = pipeline.denoise(course, texts, observer, tally)
                        latents = state.latents
                    with timed("decode"):
                        strips = strip_rows(latents.shape[3], job.strip_rows)
                        pixels = pipeline.decode(course, latents, job.strip_rows, observer.heartbeat)
                        frames = collect_frames(pixels, latents.shape, strips, resolved, observer)
                costs.insert(0, own_cost())
        stats = Stats(
            seconds=seconds,
            peak_memory_bytes=max(cost.peak_memory_bytes for cost in costs),
            planned_peak_bytes=max(plan.peak_bytes for plan in plans),
            cache=add_cache_uses([cost.cache for cost in costs]),
            vae_tiles=len(strips),
            expert_loads=RoutingTally(state.tally).read(),
        )
        if resolved.preset == "fast":
            sparse = [step + 1 for step in course.shortcuts.sparse if step not in state.skipped]
            steps, density = [step + 1 for step in state.skipped], DENSITY if sparse else 1
            stats["skipped"] = Skipped(steps=steps, sparse_attention_steps=sparse, attention_density=density)
        if self.checkpoint.fp8:
            stats["quantize"] = "fp8"
        if len(costs) > 1:
            stats["rank_peak_bytes"] = [cost.peak_memory_bytes for cost in costs]
            stats["bytes_exchanged"] = sum(cost.bytes_sent for cost in costs)
        return Video(frames, latents.to("cpu", copy=True, memory_format=torch.contiguous_format), resolved, stats)

    @torch.inference_mode()
    def _encode(self, prompts: dict[str, str], observer: Observer) -> list[Tensor]:
        observer.progress("text", 0, len(prompts))
        texts = self.networks.text.encode_branches(list(prompts.values()), observer.heartbeat)
        for done in range(len(texts)):
            observer.progress("text", done + 1, len(texts))
        return texts


def _to_bytes(texts: list[Tensor]) -> bytes:
    return safetensors.torch.save({str(branch): text.cpu().contiguous() for branch, text in enumerate(texts)})
