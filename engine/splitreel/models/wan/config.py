"""Reads the configurations of Wan's transformer and of umT5."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from splitreel.layers.moe.config import MoEConfig
from splitreel.models.config import BlockPart, Depth, Even, TextEncoderConfig, TransformerConfig, ffn_numbers
from splitreel.models.wan.cleaning import clean_prompt

PROMPTS = json.loads(Path(__file__).with_name("prompts.json").read_bytes())
SPARSE_CLASS = "SplitMoETransformer3DModel"
TEXT_TOKENS = 512


class WanConfig(TransformerConfig):
    """The configuration of Wan's transformer. A SplitMoE checkpoint adds the `moe` entry."""

    CLASSES = ("WanTransformer3DModel", SPARSE_CLASS)
    GATED = False
    class_name: str = Field(default=CLASSES[0], alias="_class_name")
    num_attention_heads: PositiveInt = 40
    attention_head_dim: Even = 128
    text_dim: PositiveInt = 4096
    ffn_dim: PositiveInt = 13824
    num_layers: Depth = 40
    cross_attn_norm: bool = True
    eps: PositiveFloat = 1e-6
    moe: MoEConfig | None = None

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.moe is not None) != (self.class_name == SPARSE_CLASS):
            raise ValueError(f"a {SPARSE_CLASS} needs a moe entry, and no other class may have one")
        if self.moe is not None:
            self.moe.check_fits(self.width, self.num_layers)
        return self

    def attention_parts(self) -> list[BlockPart]:
        width = self.width
        pair = ((width, width),) * 2  # Each pair of matrices comes with two biases and a norm.
        text, cross = ("attn2.to_k", "attn2.to_v", "attn2.norm_k"), ("attn2.to_q", "attn2.to_out", "attn2.norm_q")
        return [
            BlockPart("attn2.to_k", text, f"text keys {width}", pair, 3 * width, every_step=False),
            BlockPart("attn1", ("attn1",), f"self-attention {width}", 2 * pair, 6 * width),
            BlockPart("attn2", cross, f"cross-attention {width}", pair, 3 * width),
        ]

    def fixed_numbers(self) -> tuple[int, int]:
        width, patch = self.width, self.patch_numbers
        rounded = ffn_numbers(patch, width, patch) + ffn_numbers(self.text_dim, width, width) + 6 * width * (width + 1)
        tables = 2 + self.num_layers * (6 + 2 * self.cross_attn_norm)
        return rounded, ffn_numbers(self.freq_dim, width, width) + tables * width

    def branch_tokens(self, latent_shape: tuple[int, ...], text_tokens: int) -> int:
        return self.video_tokens(latent_shape)

    def context_numbers(self, text_tokens: int) -> int:
        return 2 * self.num_layers * text_tokens * self.width


class Umt5Config(TextEncoderConfig):
    """The configuration of Wan's text encoder, which is umT5 or T5."""

    CLASSES = ("umt5", "t5")
    TOKENIZER, MAX_TOKENS = "tokenizer", TEXT_TOKENS
    BLOCKS, VOCABULARY = "encoder.block", "shared.weight"
    model_type: str = CLASSES[0]
    vocab_size: PositiveInt = 250112
    d_model: PositiveInt = 512
    d_kv: PositiveInt = 64
    d_ff: PositiveInt = 1024
    num_heads: PositiveInt = 6
    num_layers: Depth = 8
    relative_attention_num_buckets: PositiveInt = 32
    relative_attention_max_distance: PositiveInt = 128
    layer_norm_epsilon: PositiveFloat = 1e-6
    feed_forward_proj: Literal["gated-gelu", "gated-silu", "gated-relu", "gelu", "silu", "relu"] = "gated-gelu"

    @property
    def gated(self) -> bool:
        return self.feed_forward_proj.startswith("gated")

    @property
    def width(self) -> int:
        return self.d_model

    @property
    def depth(self) -> int:
        return self.num_layers

    def clean(self, prompt: str) -> str:
        return clean_prompt(prompt)

    def planned_tokens(self, prompts: list[str]) -> int:
        return TEXT_TOKENS

    def block_numbers(self) -> int:
        matrices = 4 * self.num_heads * self.d_kv + (2 + self.gated) * self.d_ff
        return (matrices + 2) * self.d_model + self.relative_attention_num_buckets * self.num_heads

    def activation_bytes(self, tokens: int, size: int) -> int:
        """Counts two prompts. Attention is in float32, and a CPU may hold a float32 copy of one matrix."""
        logits, hidden = 8 * self.num_heads * tokens, 2 * 4 * self.d_ff * size
        widened = 4 * self.d_ff * self.d_model if size < 4 else 0
        return widened + tokens * (max(logits, hidden) + 2 * self.d_model * (8 + 5 * size) + 2 * 8 * tokens)
