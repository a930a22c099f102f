"""The parts of a checkpoint's configuration files that Splitreel reads. Defaults are diffusers' and transformers'."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from splitreel.moe.config import MoEConfig

SPARSE_CLASS = "SplitMoETransformer3DModel"
TEXT_TOKENS = 512


class ComponentConfig(BaseModel):
    """Other libraries write these files, so keys that we do not read are kept for them."""

    model_config = ConfigDict(frozen=True, extra="allow", populate_by_name=True)
    CLASSES: ClassVar[tuple[str, ...]]
    CLASS_KEY: ClassVar[str] = "_class_name"

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_class(cls, config: Any) -> Any:
        if isinstance(config, dict) and (name := config.get(cls.CLASS_KEY, cls.CLASSES[0])) not in cls.CLASSES:
            raise ValueError(f"unknown model class {name!r}: Splitreel runs {' and '.join(cls.CLASSES)}")
        return config


class PipelineConfig(ComponentConfig):
    CLASSES = ("WanPipeline",)
    boundary_ratio: Annotated[float, Field(ge=0, le=1)] | None = None


class SchedulerConfig(ComponentConfig):
    CLASSES = ("UniPCMultistepScheduler",)
    num_train_timesteps: PositiveInt = 1000
    flow_shift: PositiveFloat = 1.0


class TextEncoderConfig(ComponentConfig):
    CLASSES = ("umt5",)
    CLASS_KEY = "model_type"
    d_model: PositiveInt = 512
    d_kv: PositiveInt = 64
    d_ff: PositiveInt = 1024
    num_heads: PositiveInt = 6
    num_layers: Annotated[int, Field(gt=0, le=1024)] = 8
    relative_attention_num_buckets: PositiveInt = 32
    feed_forward_proj: str = "gated-gelu"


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


class WanConfig(ComponentConfig):
    CLASSES = ("WanTransformer3DModel", SPARSE_CLASS)
    class_name: str = Field(default=CLASSES[0], alias="_class_name")
    patch_size: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 2, 2)
    num_attention_heads: PositiveInt = 40
    attention_head_dim: Annotated[int, Field(gt=0, multiple_of=2)] = 128
    in_channels: PositiveInt = 16
    out_channels: PositiveInt | None = 16
    text_dim: PositiveInt = 4096
    freq_dim: Annotated[int, Field(gt=0, multiple_of=2)] = 256
    ffn_dim: PositiveInt = 13824
    num_layers: Annotated[int, Field(gt=0, le=1024)] = 40
    cross_attn_norm: bool = True
    eps: PositiveFloat = 1e-6
    image_dim: int | None = None
    rope_max_seq_len: PositiveInt = 1024
    moe: MoEConfig | None = None

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.image_dim is not None or self.out_channels not in (None, self.in_channels):
            raise ValueError("this is an image-to-video transformer, and Splitreel makes video from text only")
        if self.patch_size[0] != 1:
            raise ValueError("patch_size must be 1 in time")
        if (self.moe is not None) != (self.class_name == SPARSE_CLASS):
            raise ValueError(f"a {SPARSE_CLASS} needs a moe entry, and no other class may have one")
        if self.moe is not None:
            self.moe.check_fits(self.width, self.num_layers)
        return self
