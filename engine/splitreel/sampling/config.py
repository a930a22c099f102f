"""Reads a checkpoint's scheduler_config.json. It needs no torch."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from splitreel.schema import ComponentConfig

# The schedulers of diffusers that WanPipeline can step through with no further package, and the setting that holds
# the shift of each. A checkpoint's files can make us import no other class.
SHIFT_SETTINGS: dict[str, str | None] = {
    "UniPCMultistepScheduler": "flow_shift",
    "DEISMultistepScheduler": "flow_shift",
    "DPMSolverMultistepScheduler": "flow_shift",
    "DPMSolverSinglestepScheduler": "flow_shift",
    "SASolverScheduler": "flow_shift",
    "FlowMatchEulerDiscreteScheduler": "shift",
    "FlowMatchHeunDiscreteScheduler": "shift",
    "FlowMatchLCMScheduler": "shift",
    "FlowMapEulerDiscreteScheduler": "shift",
    "MiniMaxH3Scheduler": "shift",
    "LTXEulerAncestralRFScheduler": None,
    "CMStochasticIterativeScheduler": None,
    "EDMDPMSolverMultistepScheduler": None,
    "EDMEulerScheduler": None,
    "EulerDiscreteScheduler": None,
    "EulerAncestralDiscreteScheduler": None,
    "HeunDiscreteScheduler": None,
    "KDPM2DiscreteScheduler": None,
    "KDPM2AncestralDiscreteScheduler": None,
}
UNIPC, FLOW_UNIPC, DMD_STUDENT = "UniPCMultistepScheduler", "FlowUniPCMultistepScheduler", "DMDStudentScheduler"


class SchedulerConfig(ComponentConfig):
    """The saved scheduler's class and settings, from which the samplers take their sigmas."""

    CLASSES = (*SHIFT_SETTINGS, FLOW_UNIPC, DMD_STUDENT)
    class_name: str = Field(default=UNIPC, alias="_class_name", exclude=True)
    num_train_timesteps: PositiveInt = 1000
    flow_shift: PositiveFloat = 1.0
    shift: PositiveFloat | None = None
    high_noise_threshold: float = Field(default=0.5, exclude=True)  # This and the next are for dmd.
    ddim_eta: Literal[1] = Field(default=1, exclude=True)
    # This is not in the file. It is the boundary of a model that lacks the transformer for the timesteps below it.
    lowest_timestep: float | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.by_diffusers and (self.model_extra or {}).get("use_dynamic_shifting"):
            raise ValueError("use_dynamic_shifting needs a shift that Wan does not define: set it to false")
        return self

    @property
    def by_diffusers(self) -> bool:
        return self.class_name in SHIFT_SETTINGS

    @property
    def distilled(self) -> bool:
        return self.class_name == DMD_STUDENT

    @property
    def sampler(self) -> Literal["unipc", "scheduler"]:
        """Names the sampler that steps as the saved class does, unless the model is distilled."""
        return "scheduler" if self.by_diffusers and self.class_name != UNIPC else "unipc"

    def saved_settings(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    @property
    def saved_shift(self) -> float:
        setting = SHIFT_SETTINGS.get(self.class_name, "flow_shift")
        return 1.0 if setting is None else getattr(self, setting) or 1.0
