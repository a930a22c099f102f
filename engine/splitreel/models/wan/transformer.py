"""Defines Wan's transformer, dense or sparse. The guidance branches are on the batch axis."""

from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splitreel.layers.attention import SelfAttention
from splitreel.layers.embeddings import fold_padding, from_patches, grid_positions, rope_table, to_patches
from splitreel.layers.linear import Linear, MlpEmbedder
from splitreel.layers.moe.layer import MoELayer, feed_forward_weights
from splitreel.layers.runtime import Runtime
from splitreel.models.transformer import TimeEmbedding, Transformer
from splitreel.models.wan.config import TEXT_TOKENS, WanConfig
from splitreel_kernels.attention import sdpa
from splitreel_kernels.dense import feed_forward, linear


class WanContext(NamedTuple):
    """Holds the text's keys and values for one block, and the RoPE table. They are the same at every step."""

    keys: Tensor  # [B, text tokens, heads, head width]
    values: Tensor
    key_bias: Tensor | None
    rope: Tensor


class ConditionEmbedder(nn.Module):
    """Holds the layers that embed the timestep and the text."""

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.time_embedder = MlpEmbedder(config.freq_dim, config.width)
        self.time_proj = Linear(config.width, 6 * config.width)
        self.text_embedder = MlpEmbedder(config.text_dim, config.width)


class DenseFeedForward(nn.Module):
    """The FFN of a block that has no experts, under diffusers' keys."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.net = nn.ModuleDict({"0": nn.ModuleDict({"proj": Linear(width, hidden)}), "2": Linear(hidden, width)})

    def forward(self, x: Tensor, run: Runtime) -> Tensor:
        up, down = self.get_submodule("net.0.proj"), self.net["2"]
        return feed_forward(x, feed_forward_weights(up, down), run.kernels.quantize_rows)


class WanSelfAttention(SelfAttention):
    """Self-attention whose query and key norms span all heads."""

    def __init__(self, config: WanConfig) -> None:
        super().__init__(config.width, config.num_attention_heads, config.eps, bias=True)
        self.to_out = nn.Sequential(Linear(config.width, config.width))
        self.norm_q, self.norm_k = nn.RMSNorm(config.width), nn.RMSNorm(config.width)


class CrossAttention(nn.Module):
    """Attends from the video's tokens to the text, whose keys and values are projected once a job."""

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        width, self.heads, self.eps = config.width, config.num_attention_heads, config.eps
        self.to_q, self.to_k, self.to_v = Linear(width, width), Linear(width, width), Linear(width, width)
        self.to_out = nn.Sequential(Linear(width, width))
        self.norm_q, self.norm_k = nn.RMSNorm(width), nn.RMSNorm(width)

    def _normed_heads(self, x: Tensor, norm: nn.RMSNorm, run: Runtime) -> Tensor:
        return run.kernels.rms_norm_rope(x, norm.weight, self.eps, None).unflatten(-1, (self.heads, -1))

    def project_text(self, text: Tensor, run: Runtime) -> tuple[Tensor, Tensor]:
        return self._normed_heads(self.to_k(text), self.norm_k, run), self.to_v(text).unflatten(-1, (self.heads, -1))

    def forward(self, x: Tensor, context: WanContext, run: Runtime) -> Tensor:
        q = self._normed_heads(self.to_q(x), self.norm_q, run).expand(len(context.keys), -1, -1, -1)
        return self.to_out(sdpa(q, context.keys, context.values, context.key_bias).flatten(2))


class WanBlock(nn.Module):
    """Applies self-attention, cross-attention and a dense or sparse FFN, modulated by the timestep."""

    def __init__(self, config: WanConfig, layer: int, name: str) -> None:
        super().__init__()
        self.eps = config.eps
        self.scale_shift_table = nn.Parameter(torch.empty(1, 6, config.width))
        self.attn1, self.attn2 = WanSelfAttention(config), CrossAttention(config)
        self.norm2 = nn.LayerNorm(config.width) if config.cross_attn_norm else None
        self.ffn: nn.Module
        if config.moe is not None and layer in config.moe.layers:
            self.ffn = MoELayer(config.moe, config.width, f"{name}/{layer}")
        else:
            self.ffn = DenseFeedForward(config.width, config.ffn_dim)

    def forward(self, x: Tensor, context: WanContext, time: TimeEmbedding, run: Runtime) -> Tensor:
        """x is [1, T, D] until the branches first meet their own text, and [B, T, D] from there on."""
        norm, add = run.kernels.norm_modulate, run.kernels.gate_residual
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + time.modulation).unbind(1)
        x = add(x, self.attn1(norm(x, 1 + scale, shift, self.eps), context.rope, run), gate)
        normed = x if self.norm2 is None else norm(x, self.norm2.weight[None], self.norm2.bias[None], self.eps)
        x = self.attn2(normed, context, run).add_(x)
        del normed
        return add(x, self.ffn(norm(x, 1 + ffn_scale, ffn_shift, self.eps), run), ffn_gate)


class WanTransformer(Transformer):
    """Wan's diffusion transformer, under diffusers' keys."""

    FLOAT32 = ("time_embedder", "scale_shift_table", "norm2", "router")
    # Parts of keys that published checkpoints carry and this model does not read, with the warning that each needs.
    IGNORED: ClassVar = {
        ".norm_added_q.": None,
        ".to_gate_compress.": "was trained with FastVideo's sparse attention, and runs here with dense",
    }
    config: WanConfig

    def __init__(self, config: WanConfig, name: str = "transformer") -> None:
        super().__init__()
        self.config = config
        self.patch_embedding = nn.Conv3d(config.in_channels, config.width, config.patch_size, config.patch_size)
        self.condition_embedder = ConditionEmbedder(config)
        self.blocks = nn.ModuleList(WanBlock(config, layer, name) for layer in range(config.num_layers))
        self.scale_shift_table = nn.Parameter(torch.empty(1, 2, config.width))
        self.proj_out = Linear(config.width, config.patch_numbers)

    def lengths(self, texts: list[Tensor], shape: torch.Size) -> tuple[int, ...]:
        return (self.config.video_tokens(shape),)

    def prepare(self, texts: list[Tensor], shape: torch.Size, run: Runtime) -> list[WanContext]:
        padded, bias = fold_padding(texts, TEXT_TOKENS)
        embedder, head = self.condition_embedder.text_embedder, self.config.attention_head_dim
        text = embedder.linear_2(F.gelu(embedder.linear_1(padded), approximate="tanh"))
        positions = run.tokens.take(grid_positions(shape, self.config.patch_size)[None])[0]
        rope = rope_table(positions, [head // 2 - 2 * (head // 6), head // 6, head // 6]).to(text.device)
        layers = (module for module in self.modules() if isinstance(module, CrossAttention))
        return [WanContext(*layer.project_text(text, run), bias, rope) for layer in layers]

    def embed(
        self, latents: Tensor, timestep: Tensor, context: WanContext, run: Runtime
    ) -> tuple[Tensor, TimeEmbedding]:
        weight = self.patch_embedding.weight.flatten(1)
        patches = run.tokens.take(to_patches(latents, self.config.patch_size))
        x = linear(patches.to(weight.dtype), weight, self.patch_embedding.bias)
        embedding = self.condition_embedder.time_embedder.embed_timestep(timestep)
        return x, TimeEmbedding(embedding, self.condition_embedder.time_proj(F.silu(embedding)).unflatten(1, (6, -1)))

    def head(self, x: Tensor, time: TimeEmbedding, context: WanContext, shape: torch.Size, run: Runtime) -> Tensor:
        shift, scale = (self.scale_shift_table + time.embedding[:, None]).unbind(1)
        patches = self.proj_out(run.kernels.norm_modulate(x, 1 + scale, shift, self.config.eps))
        return from_patches(run.tokens.gather(patches), shape, self.config.patch_size)
