"""What a user asks for. A field left as None takes the model card's value."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from splitreel.schema import Caseless, Frozen

MAX_SEED = 2**63 - 1
MAX_PROMPT_CHARACTERS = 50_000


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


NUMERIC = BeforeValidator(_refuse_booleans)
Count = Annotated[int, Field(ge=1, le=1_000_000), NUMERIC]
Fps = Annotated[int, Field(ge=1, le=240), NUMERIC]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED), NUMERIC]
Guidance = Annotated[float, Field(ge=0, le=100), NUMERIC]
Shift = Annotated[float, Field(ge=0.01, le=100), NUMERIC]
Share = Annotated[float, Field(gt=0, le=1), NUMERIC]
Text = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
Sampler = Caseless[Literal["unipc"]]
Preset = Caseless[Literal["exact"]]


class VideoSettings(Frozen):
    """A request without its prompt: what a model card gives defaults for."""

    negative_prompt: Text | None = None
    width: Count | None = None
    height: Count | None = None
    num_frames: Count | None = None
    fps: Fps | None = None
    num_inference_steps: Count | None = None
    guidance_scale: Guidance | None = None
    guidance_scale_2: Guidance | None = None
    flow_shift: Shift | None = None
    sampler: Sampler | None = None
    seed: Seed | None = None
    expert_budget: Share | None = None
    preset: Preset | None = None
    truncate_prompt: bool | None = None

    def overlaid(self, other: "VideoSettings") -> "VideoSettings":
        """These settings with the ones that `other` gives. Its `guidance_scale` alone holds for both transformers."""
        given = other.model_dump(include=set(VideoSettings.model_fields), exclude_none=True)
        if "guidance_scale" in given:
            given.setdefault("guidance_scale_2", None)
        return self.model_copy(update=given)


class VideoRequest(VideoSettings):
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
    sampler: Sampler
    seed: Seed
    expert_budget: Share
    preset: Preset
    truncate_prompt: bool
