"""The denoising loop, and the one loop over a transformer's blocks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from splitreel.errors import GenerationError
from splitreel.models.runtime import Runtime
from splitreel.models.wan import Context, WanTransformer
from splitreel.request import ResolvedRequest
from splitreel.sampling.samplers import UniPC


class Phase(NamedTuple):
    """A run of steps with one transformer and one guidance scale."""

    name: str
    model: WanTransformer
    steps: range
    guidance: float


def draw_noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def plan_phases(
    models: dict[str, WanTransformer], boundary: float | None, timesteps: Tensor, request: ResolvedRequest, start: int
) -> list[Phase]:
    """The steps from `start` on. Wan2.2's second transformer takes those below the boundary."""
    switch = len(timesteps) if boundary is None else int((timesteps >= boundary).sum())
    high, *low = models.items()
    phases = [Phase(*high, range(start, switch), request.guidance_scale)]
    if request.guidance_scale_2 is not None:
        phases.append(Phase(*low[0], range(max(start, switch), len(timesteps)), request.guidance_scale_2))
    return [phase for phase in phases if phase.steps]


def predict(
    model: WanTransformer,
    latents: Tensor,
    timestep: Tensor,
    contexts: list[Context],
    run: Runtime,
    heartbeat: Callable[[], None],
) -> Tensor:
    """Each guidance branch's velocity, on the batch axis."""
    x, time = model.embed(latents, timestep)
    for block, context in zip(model.blocks, contexts, strict=True):
        x = block(x, context, time, run)
        heartbeat()
    return model.head(x, time, latents.shape, run)


def denoise(
    phase: Phase, latents: Tensor, texts: list[Tensor], sampler: UniPC, run: Runtime, heartbeat: Callable[[], None]
) -> Iterator[tuple[int, Tensor]]:
    """After each step of the phase, the number of steps done and the latents."""
    contexts = phase.model.prepare(texts[:1] if phase.guidance == 1 else texts, latents.shape, run)
    timesteps = sampler.timesteps.to(latents.device)
    for step in phase.steps:
        velocity = predict(phase.model, latents, timesteps[step], contexts, run, heartbeat)
        if len(velocity) == 2:
            velocity = velocity[1:] + phase.guidance * (velocity[:1] - velocity[1:])
        latents = sampler.step(step, velocity, latents)
        if not latents.isfinite().all():  # waits for the device, which also makes the progress reported true
            raise GenerationError(f"the latents hold NaN or infinity after step {step + 1}", "nan")
        yield step + 1, latents
