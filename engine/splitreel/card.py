"""Defines the model card, which fills in a request's defaults and refuses what the model cannot make."""

import logging
import secrets
from typing import Annotated

from pydantic import Field

from splitreel.errors import RequestError
from splitreel.request import Count, ResolvedRequest, VideoRequest, VideoSettings
from splitreel.schema import Frozen

log = logging.getLogger(__name__)

DRAWN_SEEDS = 2**32  # small enough to survive a JavaScript client, whose numbers are doubles


class Limits(Frozen):
    """The bounds on a request that a card may change."""

    max_pixels: int = 1920 * 1088
    max_frames: Count = 241
    max_steps: Count = 200
    prompt_words: tuple[str, ...] = ()  # If a model knows only a few words, a prompt with any other is refused.
    # If a model draws well at one size only, such as "64x64", other sizes still run, with a warning.
    draws_only_at: Annotated[str, Field(pattern=r"^[1-9][0-9]*x[1-9][0-9]*$")] | None = None


class CardFile(Frozen):
    """The contents of a `splitreel.json`, or of a file given as `--model-card`."""

    defaults: VideoSettings = VideoSettings()
    limits: Limits = Limits()


class Abilities(Frozen):
    """The facts that the architecture fixes, which no card can change."""

    width_multiple: int
    height_multiple: int
    frame_multiple: int  # frame counts are a multiple of this, plus one
    max_side: int
    max_prompt_tokens: int
    structured_prompts: bool  # a prompt must be a JSON object
    two_transformers: bool
    routed_experts: bool


class ModelCard(Frozen):
    """A model's defaults, limits and abilities. `sources` names where the defaults came from, in order."""

    defaults: VideoSettings
    limits: Limits
    abilities: Abilities
    sources: tuple[str, ...]

    def overlaid(self, file: CardFile, source: str) -> "ModelCard":
        return ModelCard(
            defaults=self.defaults.overlaid(file.defaults),
            limits=self.limits.model_copy(update=file.limits.model_dump(exclude_unset=True)),
            abilities=self.abilities,
            sources=(*self.sources, source),
        )

    def summary(self) -> str:
        defaults = self.defaults.model_dump(exclude_none=True, exclude={"negative_prompt"})
        listed = ", ".join(f"{name}={value}" for name, value in defaults.items())
        summary = f"defaults from {', then '.join(self.sources)}: {listed}"
        if self.limits.draws_only_at is not None:
            summary += f"; the model draws only at {self.limits.draws_only_at}"
        return summary

    def nearest_frame_count(self, frames: float) -> int:
        multiple = self.abilities.frame_multiple
        return max(0, int((frames - 1) / multiple + 0.5)) * multiple + 1

    def resolve(self, request: VideoRequest) -> ResolvedRequest:
        """Fills in the defaults, and refuses what the model cannot make exactly as asked."""
        defaults = VideoSettings() if isinstance(request, ResolvedRequest) else self.defaults
        fields = defaults.overlaid(request).model_dump(exclude_none=True)
        fields.setdefault("seed", secrets.randbelow(DRAWN_SEEDS))
        if self.abilities.two_transformers:
            fields.setdefault("guidance_scale_2", fields["guidance_scale"])
        resolved = ResolvedRequest(prompt=request.prompt, **fields)
        self._check(resolved)
        size, good_size = f"{resolved.width}x{resolved.height}", self.limits.draws_only_at
        if good_size not in (None, size) and not isinstance(request, ResolvedRequest):  # Each request warns once.
            log.warning("this model draws only at %s, so a video of %s will look wrong", good_size, size)
        return resolved

    def _check(self, request: ResolvedRequest) -> None:
        limits, abilities = self.limits, self.abilities
        if request.width * request.height > limits.max_pixels:
            size = f"{request.width}x{request.height} is {request.width * request.height} pixels"
            raise RequestError(f"{size}, over the limit of {limits.max_pixels}", "width")
        _check_range("width", request.width, abilities.max_side, abilities.width_multiple)
        _check_range("height", request.height, abilities.max_side, abilities.height_multiple)
        _check_range("num_frames", request.num_frames, limits.max_frames, abilities.frame_multiple, offset=1)
        _check_range("num_inference_steps", request.num_inference_steps, limits.max_steps)
        if request.timesteps:
            listed = f"the timesteps are {','.join(f'{each:g}' for each in request.timesteps[:8])}"
            advice = "give other timesteps, or [] for none"
            if request.timesteps[0] <= 1:
                scaled = ",".join(f"{1000 * each:g}" for each in request.timesteps[:8])
                raise RequestError(
                    f"{listed}, which look like sigmas. Timesteps are 1000σ, so multiply each by 1000: {scaled}",
                    "timesteps",
                )
            if request.sampler not in ("euler", "renoise"):
                raise RequestError(f"{listed}, and {request.sampler} takes none: {advice}", "sampler")
            if len(request.timesteps) != request.num_inference_steps:
                steps = request.num_inference_steps
                raise RequestError(f"{listed}, which are not {steps} steps: {advice}", "num_inference_steps")
        if request.guidance_scale_2 is not None and not abilities.two_transformers:
            raise RequestError("guidance_scale_2 needs a model with two transformers; this has one", "guidance_scale_2")
        if request.expert_budget < 1 and not abilities.routed_experts:
            raise RequestError("expert_budget below 1 needs routed experts; this model has none", "expert_budget")


def _check_range(name: str, value: int, limit: int, multiple: int = 1, offset: int = 0) -> None:
    if value > limit:
        raise RequestError(f"{name} {value} is over the limit of {limit}", name)
    if excess := (value - offset) % multiple:
        nearest = " or ".join(str(n) for n in (value - excess, value - excess + multiple) if 0 < n <= limit)
        rule = f"a multiple of {multiple}" + (f", plus {offset}" if offset else "")
        raise RequestError(f"{name} must be {rule}, and {value} is not: use {nearest}", name)
