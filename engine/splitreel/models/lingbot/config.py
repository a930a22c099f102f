"""Reads the configurations of LingBot-Video's transformer and of Qwen3-VL's language model."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from splitreel.layers.moe.config import FORMAT, MAX_EXPERTS, GatedMoEConfig, GroupConfig
from splitreel.models.config import BlockPart, Depth, Even, TextEncoderConfig, TransformerConfig, ffn_numbers

PROMPTS = json.loads(Path(__file__).with_name("prompts.json").read_bytes())
SCENE = {"scene_content_description": "A red kite over a beach", "camera_movement_description": "The camera is still"}
EXAMPLE = json.dumps({"comprehensive_description": SCENE})
GROUP = "experts"
PLANNED_TOKENS = 8192  # a plan allows for a multiple of this, so that one layout of the weights serves most prompts


class LingBotConfig(TransformerConfig):
    """The configuration of LingBot-Video's transformer. `moe` restates its routing in our own terms."""

    CLASSES = ("LingBotVideoTransformer3DModel",)
    GATED = True
    width: PositiveInt = Field(default=2048, alias="hidden_size")
    num_layers: Depth = Field(default=24, alias="depth")
    ffn_dim: PositiveInt = Field(default=6144, alias="intermediate_size")
    num_attention_heads: PositiveInt = 16
    text_dim: PositiveInt = 2560
    norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 256.0
    axes_dims: tuple[Even, Even, Even] = (32, 48, 48)
    qkv_bias: bool = False
    out_bias: bool = True
    patch_embed_bias: Literal[True] = True
    timestep_mlp_bias: Literal[True] = True
    num_experts: Annotated[int, Field(ge=0, le=MAX_EXPERTS)] = 0
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()
    n_shared_experts: NonNegativeInt | None = None
    score_func: Literal["sigmoid", "softmax"] = "sigmoid"
    norm_topk_prob: bool = True
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None
    routed_scaling_factor: float = 1.0

    @cached_property
    def moe(self) -> GatedMoEConfig | None:
        if not self.num_experts:
            return None
        layers = range(self.decoder_sparse_step - 1, self.num_layers, self.decoder_sparse_step)
        hidden, every, top_k = self.moe_intermediate_size, (0, self.width), self.num_experts_per_tok
        return GatedMoEConfig(
            format=FORMAT,
            layers=tuple(layer for layer in layers if layer not in self.mlp_only_layers),
            score=self.score_func,
            cosine_scale=None,
            normalize=self.norm_topk_prob and top_k > 1,
            route_scale=self.routed_scaling_factor,
            shared_width=(self.n_shared_experts or 0) * hidden,
            capacity_factor=None,
            batch_priority=True,
            groups=(
                GroupConfig(name=GROUP, experts=self.num_experts, top_k=top_k, width=hidden, reads=every, writes=every),
            ),
            band_count=self.n_group or 1,
            bands_kept=self.topk_group or self.n_group or 1,
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads * sum(self.axes_dims) != self.width:
            raise ValueError("axes_dims must add up to the width of a head")
        _ = self.moe  # Building it validates the routing settings.
        return self

    def attention_parts(self) -> list[BlockPart]:
        matrices, biases = ((self.width, self.width),) * 4, self.width * (3 * self.qkv_bias + self.out_bias)
        return [BlockPart("attn", ("attn",), f"attention {self.width}", matrices, biases, 2 * sum(self.axes_dims))]

    def fixed_numbers(self) -> tuple[int, int]:
        width, patch = self.width, self.patch_numbers
        rounded = ffn_numbers(patch, width, patch) + ffn_numbers(self.text_dim, width, width)
        time = ffn_numbers(self.freq_dim, width, width) + 8 * width * (width + 1)
        return rounded, time + self.text_dim + 10 * self.num_layers * width

    def branch_tokens(self, latent_shape: tuple[int, ...], text_tokens: int) -> int:
        return self.video_tokens(latent_shape) + text_tokens

    def context_numbers(self, text_tokens: int) -> int:
        return text_tokens * (self.width + self.text_dim)


class QwenTextConfig(BaseModel):
    """The `text_config` entry of Qwen3-VL's configuration."""

    model_config = ConfigDict(frozen=True, extra="allow")
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 22016
    num_hidden_layers: Depth = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 32
    head_dim: PositiveInt = 128
    attention_bias: Literal[False] = False


class QwenConfig(TextEncoderConfig):
    """The configuration of LingBot-Video's text encoder, which is Qwen3-VL."""

    CLASSES = ("qwen3_vl",)
    TOKENIZER, MAX_TOKENS, JSON_EXAMPLE = "processor", 37_698, EXAMPLE
    BLOCKS, VOCABULARY = "model.language_model.layers", "model.language_model.embed_tokens.weight"
    PREFIX, SUFFIX = PROMPTS["prompt_template"].split("{}")
    text_config: QwenTextConfig

    @property
    def width(self) -> int:
        return self.text_config.hidden_size

    @property
    def depth(self) -> int:
        return self.text_config.num_hidden_layers

    def clean(self, prompt: str) -> str:
        return prompt.removeprefix("\ufeff")

    def planned_tokens(self, prompts: list[str]) -> int:
        """Counts bytes, because every token has at least one."""
        longest = max(len((self.PREFIX + prompt + self.SUFFIX).encode()) for prompt in prompts)
        return min(math.ceil(longest / PLANNED_TOKENS) * PLANNED_TOKENS, self.MAX_TOKENS)

    def block_numbers(self) -> int:
        text = self.text_config
        heads = 2 * (text.num_attention_heads + text.num_key_value_heads) * text.head_dim
        return text.hidden_size * (heads + 3 * text.intermediate_size + 2) + 2 * text.head_dim

    def activation_bytes(self, tokens: int, size: int) -> int:
        text = self.text_config
        widest = max(3 * text.intermediate_size * size, text.num_attention_heads * text.head_dim * (4 * size + 8))
        return tokens * (widest + 8 * text.hidden_size * size)
