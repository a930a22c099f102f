"""Defines a request for a video. A field that is left as None takes the model card's value."""

import itertools
import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from splitreel.schema import LISTED, Caseless, Frozen

MAX_SEED = 2**63 - 1
MAX_PROMPT_CHARACTERS = 50_000


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _as_json(value: Any) -> Any:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False) if isinstance(value, dict) else value
    except (TypeError, RecursionError) as error:
        raise ValueError(f"must be text, or an object that JSON can hold ({type(error).__name__})") from error


def _check_decreasing(timesteps: tuple[float, ...]) -> tuple[float, ...]:
    if any(later >= earlier for earlier, later in itertools.pairwise(timesteps)):
        raise ValueError("each must be lower than the one before")
    return timesteps


NUMERIC = BeforeValidator(_refuse_booleans)
Count = Annotated[int, Field(ge=1, le=1_000_000), NUMERIC]
Fps = Annotated[int, Field(ge=1, le=240), NUMERIC]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED), NUMERIC]
Guidance = Annotated[float, Field(ge=0, le=100), NUMERIC]
Shift = Annotated[float, Field(ge=0.01, le=100), NUMERIC]
Share = Annotated[float, Field(gt=0, le=1), NUMERIC]
Text = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS), BeforeValidator(_as_json, str | dict[str, Any])]
Timestep = Annotated[float, Field(gt=0, le=1000), NUMERIC]
Timesteps = Annotated[tuple[Timestep, ...], Field(max_length=1000), LISTED, AfterValidator(_check_decreasing)]
SamplerName = Caseless[Literal["unipc", "euler", "dmd", "renoise", "scheduler"]]
Preset = Caseless[Literal["exact", "fast"]]


class VideoSettings(Frozen):
    """Every field of a request except its prompt. A model card gives defaults for these."""

    negative_prompt: Text | None = Field(default=None, description="What the video should not show. Empty is a value.")
    width: Count | None = Field(default=None, description="In pixels. The demo model draws only at 64x64.")
    height: Count | None = Field(default=None, description="In pixels. The demo model draws only at 64x64.")
    num_frames: Count | None = Field(default=None, description="4n + 1 for Wan.")
    fps: Fps | None = Field(default=None, description="Frames a second in the MP4.")
    num_inference_steps: Count | None = Field(default=None, description="Denoising steps.")
    guidance_scale: Guidance | None = Field(default=None, description="1 or less skips the negative branch.")
    guidance_scale_2: Guidance | None = Field(default=None, description="For Wan2.2's low-noise transformer.")
    flow_shift: Shift | None = Field(default=None, description="Higher spends more steps at high noise.")
    sampler: SamplerName | None = Field(
        default=None, description="unipc, euler, dmd, renoise, or the model's saved scheduler."
    )
    timesteps: Timesteps | None = Field(
        default=None,
        description="For euler and renoise, in place of the steps and the shift. Each is 1000σ: 1000,757,522.",
    )
    seed: Seed | None = Field(default=None, description="Left out, one is drawn and reported.")
    expert_budget: Share | None = Field(default=None, description="The share of routed expert work to do.")
    preset: Preset | None = Field(default=None, description="exact, or fast, which skips steps and attention.")
    truncate_prompt: bool | None = Field(
        default=None, description="Cut a prompt that is too long, rather than refuse it."
    )

    def overlaid(self, other: "VideoSettings") -> "VideoSettings":
        """Returns a copy with the fields that `other` sets. A lone `guidance_scale` holds for both transformers."""
        given = other.model_dump(include=set(VideoSettings.model_fields), exclude_none=True)
        if "guidance_scale" in given:
            given.setdefault("guidance_scale_2", None)
        if given.get("timesteps"):
            given.setdefault("num_inference_steps", len(given["timesteps"]))
        return self.model_copy(update=given)


class VideoRequest(VideoSettings):
    """A prompt, and any settings that should differ from the model's defaults."""

    prompt: Text

    @field_validator("prompt")
    @classmethod
    def _refuse_blank(cls, prompt: str) -> str:
        if not prompt.strip():
            raise ValueError("must not be blank")
        return prompt


class ResolvedRequest(VideoRequest):
    """A request with every default filled in. `guidance_scale_2` stays None on a model with one transformer."""

    negative_prompt: Text
    width: Count
    height: Count
    num_frames: Count
    fps: Fps
    num_inference_steps: Count
    guidance_scale: Guidance
    flow_shift: Shift
    sampler: SamplerName
    seed: Seed
    expert_budget: Share
    preset: Preset
    truncate_prompt: bool
