"""Plans a job's denoising steps, and computes each step's guided velocity."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

from torch import Tensor

from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.distributed.context import ParallelContext
from splitreel.execution.cuda_graphs import MOST_WORK, GraphedStep, Step
from splitreel.layers.embeddings import grid_positions
from splitreel.layers.runtime import Runtime
from splitreel.layers.sparse_attention import SparseAttention
from splitreel.models.transformer import Transformer, predict
from splitreel.planning.inventory import Unit
from splitreel.planning.planner import MemoryPlan, strip_rows
from splitreel.request import ResolvedRequest
from splitreel.sampling.presets import DENSITY, Shortcuts
from splitreel.sampling.samplers import SAMPLERS, Sampler
from splitreel.sampling.state import ResumeState
from splitreel.sampling.step_cache import StepCache


class Phase(NamedTuple):
    """Groups consecutive steps that have one transformer and one guidance scale."""

    transformer: str
    steps: range
    guidance: float


class DenoisePlan(NamedTuple):
    """Says what is left to do of one job. Every rank makes the same plan from the request."""

    request: ResolvedRequest
    resume: ResumeState | None
    sampler: Sampler
    phases: list[Phase]
    shortcuts: Shortcuts
    memory: list[MemoryPlan]  # by rank
    strips: list[range]  # the latent rows that the VAE decodes together

    @classmethod
    def make(
        cls, checkpoint: Checkpoint, request: ResolvedRequest, resume: ResumeState | None, memory: list[MemoryPlan]
    ) -> Self:
        shape, start = checkpoint.latent_shape(request), resume.done if resume else 0
        sampler = SAMPLERS[request.sampler](checkpoint.scheduler, request, shape)
        # A second transformer takes the timesteps below the checkpoint's boundary.
        end, boundary, names = len(sampler.timesteps), checkpoint.boundary, list(checkpoint.transformers)
        switch = end if boundary is None else int((sampler.timesteps >= boundary).sum())
        phases = [Phase(names[0], range(start, switch), request.guidance_scale)]
        if request.guidance_scale_2 is not None:
            phases.append(Phase(names[1], range(max(start, switch), end), request.guidance_scale_2))
        phases, strips = [phase for phase in phases if phase.steps], strip_rows(shape[3], memory[0].strip_rows)
        return cls(request, resume, sampler, phases, checkpoint.shortcuts(request), memory, strips)

    def order_of_use(self, units: list[Unit], skipped: tuple[int, ...] = ()) -> list[Unit]:
        """Lists a rank's units in the order in which `ModelRunner.run` needs them, for the cache to prefetch."""
        order = [unit for unit in units if unit.component == "text_encoder"]
        for phase in self.phases:
            own = [unit for unit in units if unit.component == phase.transformer]
            order += [unit for unit in own if not unit.every_step]
            order += [unit for unit in own if unit.every_step] * len(set(phase.steps) - set(skipped))
        return order


class Denoiser:
    """Gives the guided velocity of each step in one phase. Where the preset allows, it reuses an earlier one."""

    def __init__(
        self,
        model: Transformer,
        phase: Phase,
        texts: list[Tensor],
        state: ResumeState,
        run: Runtime,
        context: ParallelContext,
        shortcuts: Shortcuts,
        use_graphs: bool,
    ) -> None:
        self._guidance, self._context, self._shortcuts = phase.guidance, context, shortcuts
        self.step_cache, self.skipped = StepCache(state.step_cache), state.skipped
        self._guided, shape = len(texts) == 2 and phase.guidance != 1, state.latents.shape
        texts = context.own_branches(texts) if self._guided else texts[:1]
        lengths = model.lengths(texts, shape)
        self._run = self._sparse_run = context.runtime(run, lengths, self._guided)
        contexts = model.prepare(texts, shape, self._run)
        self._predict: Step = lambda latents, timestep, run, beat: predict(
            model, latents, timestep, contexts, run, beat
        )
        if shortcuts.sparse:
            positions = grid_positions(shape, model.config.patch_size)
            sparse = SparseAttention(positions, DENSITY, run.kernels, state.latents.device)
            self._sparse_run = dataclasses.replace(self._run, sparse_attention=sparse)
        elif use_graphs and len(phase.steps) > 3 and len(texts) * max(lengths) * model.config.width**2 < MOST_WORK:
            self._predict = GraphedStep(self._predict)

    def velocity(self, step: int, latents: Tensor, timestep: Tensor, heartbeat: Callable[[], None]) -> Tensor:
        forecast = self.step_cache.forecast(latents) if step in self._shortcuts.skippable else None
        if forecast is not None and self._context.leader_says(forecast[1]):
            self.skipped += (step,)
            return forecast[0]
        del forecast
        run = self._sparse_run if step in self._shortcuts.sparse else self._run
        velocity = self._predict(latents, timestep, run, heartbeat)
        if self._guided:
            positive, negative = self._context.both_branches(velocity).split(1)
            velocity = negative + self._guidance * (positive - negative)
        if self._shortcuts.skippable:
            self.step_cache.computed(latents, velocity)
        return velocity
