"""The parts of a checkpoint's configuration that Splitreel reads, and what every family's must answer.

Nothing here needs torch. Defaults are those of the libraries that write the files.
"""

import json
import math
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from splitreel.moe.config import MoEConfig

if TYPE_CHECKING:
    from torch import nn

    from splitreel.models.layers import Transformer

MODEL_PROMPTS = json.loads(Path(__file__).with_name("model_prompts.json").read_bytes())
Depth = Annotated[int, Field(gt=0, le=1024)]
Even = Annotated[int, Field(gt=0, multiple_of=2)]


class ComponentConfig(BaseModel):
    """Other libraries write these files, so keys that we do not read are kept for them."""

    model_config = ConfigDict(frozen=True, extra="allow", populate_by_name=True)
    CLASSES: ClassVar[tuple[str, ...]]
    CLASS_KEY: ClassVar[str] = "_class_name"

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_class(cls, config: Any) -> Any:
        if isinstance(config, dict) and (name := config.get(cls.CLASS_KEY, cls.CLASSES[0])) not in cls.CLASSES:
            raise ValueError(f"unknown model class {name!r}: Splitreel runs {', '.join(cls.CLASSES)}")
        return config


class PipelineConfig(ComponentConfig):
    # A text-to-video model may have been saved by one of Wan's other pipelines, and WanPipeline loads it all the same.
    CLASSES = (
        "WanPipeline",
        "WanDMDPipeline",
        "WanVideoToVideoPipeline",
        "WanImageToVideoPipeline",
        "LingBotVideoPipeline",
    )
    class_name: str = Field(default=CLASSES[0], alias="_class_name")
    boundary_ratio: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None

    def library_and_class(self, component: str) -> tuple[str, str] | None:
        """None for a component that the pipeline was saved without."""
        match (self.model_extra or {}).get(component):
            case [str(library), str(name)]:
                return library, name
        return None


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
UNIPC, LINGBOT_UNIPC, LINGBOT_DMD = "UniPCMultistepScheduler", "FlowUniPCMultistepScheduler", "DMDStudentScheduler"


class SchedulerConfig(ComponentConfig):
    CLASSES = (*SHIFT_SETTINGS, LINGBOT_UNIPC, LINGBOT_DMD)
    class_name: str = Field(default=UNIPC, alias="_class_name", exclude=True)
    num_train_timesteps: PositiveInt = 1000
    flow_shift: PositiveFloat = 1.0
    shift: PositiveFloat | None = None
    high_noise_threshold: float = Field(default=0.5, exclude=True)  # this and the next are the dmd sampler's
    ddim_eta: Literal[1] = Field(default=1, exclude=True)
    # Not in the file: the boundary of a model that lacks the transformer for the timesteps below it.
    lowest_timestep: float | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sampler == "scheduler" and (self.model_extra or {}).get("use_dynamic_shifting"):
            raise ValueError("use_dynamic_shifting needs a shift that Wan does not define: set it to false")
        return self

    @property
    def by_diffusers(self) -> bool:
        return self.class_name in SHIFT_SETTINGS

    @property
    def distilled(self) -> bool:
        return self.class_name == LINGBOT_DMD

    @property
    def sampler(self) -> Literal["unipc", "scheduler"]:
        """The sampler that steps as the saved class does, unless the model is distilled."""
        return "scheduler" if self.by_diffusers and self.class_name != UNIPC else "unipc"

    def saved_settings(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    @property
    def saved_shift(self) -> float:
        setting = SHIFT_SETTINGS.get(self.class_name, "flow_shift")
        return 1.0 if setting is None else getattr(self, setting) or 1.0


class VaeConfig(ComponentConfig):
    CLASSES = ("AutoencoderKLWan",)
    z_dim: PositiveInt = 16
    base_dim: PositiveInt = 96
    decoder_base_dim: PositiveInt | None = None
    dim_mult: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1, 2, 4, 4)
    num_res_blocks: PositiveInt = 2
    is_residual: bool = False
    out_channels: PositiveInt = 3
    temperal_downsample: tuple[bool, ...] = (False, True, True)  # sic
    patch_size: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.temperal_downsample) < len(self.dim_mult) - 1:
            raise ValueError("temperal_downsample needs an entry for each level but the last")
        return self

    @property
    def spatial_scale(self) -> int:
        return 2 ** (len(self.dim_mult) - 1) * (self.patch_size or 1)

    @property
    def temporal_scale(self) -> int:
        return 2 ** sum(self.temperal_downsample[::-1][: len(self.dim_mult) - 1])


class Part(NamedTuple):
    """Weights of one block that are used together."""

    module: str  # whose call they must be ready for
    holders: tuple[str, ...]
    kind: str
    matrices: tuple[tuple[int, int], ...]  # outputs and inputs
    other_numbers: int
    float32_numbers: int = 0
    every_step: bool = True


class TransformerConfig(ComponentConfig):
    """Sizes are counts of numbers."""

    GATED: ClassVar[bool]  # a dense FFN is SwiGLU with no biases, or GELU with them
    patch_size: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 2, 2)
    in_channels: PositiveInt = 16
    out_channels: PositiveInt | None = 16
    freq_dim: Even = 256
    num_attention_heads: PositiveInt
    num_layers: Depth
    ffn_dim: PositiveInt
    text_dim: PositiveInt
    rope_max_seq_len: PositiveInt = 1024

    if TYPE_CHECKING:  # a field in one family, and derived in another

        @property
        def width(self) -> int: ...

        @property
        def moe(self) -> MoEConfig | None: ...

    @model_validator(mode="after")
    def _check_patches(self) -> Self:
        if self.out_channels not in (None, self.in_channels) or (self.model_extra or {}).get("image_dim"):
            raise ValueError("this is an image-to-video transformer, and Splitreel makes video from text only")
        if self.patch_size[0] != 1:
            raise ValueError("patch_size must be 1 in time")
        return self

    @property
    def patch_numbers(self) -> int:
        return self.in_channels * math.prod(self.patch_size)

    def video_tokens(self, latent_shape: tuple[int, ...]) -> int:
        return math.prod(latent_shape[2:]) // math.prod(self.patch_size)

    @abstractmethod
    def build(self, name: str) -> "Transformer": ...

    @abstractmethod
    def attention_parts(self) -> list[Part]:
        """All of a block that is not its FFN, in the order of use."""

    @abstractmethod
    def fixed_numbers(self) -> tuple[int, int]:
        """What never leaves the device, routers aside: in the model's dtype, and in float32."""

    @abstractmethod
    def branch_tokens(self, latent_shape: tuple[int, ...], text_tokens: int) -> int:
        """That go through the blocks."""

    @abstractmethod
    def context_numbers(self, text_tokens: int) -> int:
        """That `prepare` keeps for a branch."""


class TextEncoderConfig(ComponentConfig):
    """Sizes are counts of numbers."""

    CLASS_KEY = "model_type"
    TOKENIZER: ClassVar[str]  # its folder
    MAX_TOKENS: ClassVar[int]
    BLOCKS: ClassVar[str]  # the path of the list of blocks
    VOCABULARY: ClassVar[str]  # the key of the embedding table
    PREFIX: ClassVar[str] = ""  # around a prompt; the prefix's tokens are cut from the encoding
    SUFFIX: ClassVar[str] = ""
    STRUCTURED: ClassVar[bool] = False  # whether a prompt must be a JSON object

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @abstractmethod
    def build(self) -> "nn.Module":
        """A module that takes embedded tokens [1, tokens, width] to their last hidden states."""

    @abstractmethod
    def clean(self, prompt: str) -> str: ...

    @abstractmethod
    def planned_tokens(self, prompts: list[str]) -> int:
        """No fewer than any of these has, without a tokenizer, and the same for most prompts."""

    @abstractmethod
    def block_numbers(self) -> int: ...

    @abstractmethod
    def activation_bytes(self, tokens: int, size: int) -> int:
        """For `size` bytes a number."""


def ffn_numbers(inputs: int, width: int, outputs: int) -> int:
    return width * (inputs + 1) + outputs * (width + 1)
