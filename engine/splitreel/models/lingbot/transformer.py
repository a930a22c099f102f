"""Defines LingBot-Video's transformer, which has one joint attention over video and text.

Texts differ in length and nothing is padded, so the guidance branches are concatenated on the token axis, each as its
video followed by its text.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from splitreel.layers.attention import SelfAttention
from splitreel.layers.embeddings import from_patches, grid_positions, rope_table, to_patches
from splitreel.layers.linear import Linear, MlpEmbedder
from splitreel.layers.moe.layer import Experts, MoELayer
from splitreel.layers.runtime import Runtime
from splitreel.models.lingbot.config import GROUP, LingBotConfig
from splitreel.models.transformer import TimeEmbedding, Transformer

TEXT_NORM_EPS = 1e-6


class LingBotContext(NamedTuple):
    """Holds the embedded texts and the RoPE table, which are the same at every step."""

    texts: list[Tensor]  # each branch's, [1, tokens, D]
    rope: Tensor


class LingBotAttention(SelfAttention):
    """Self-attention whose query and key norms apply to each head separately."""

    def __init__(self, config: LingBotConfig) -> None:
        super().__init__(config.width, config.num_attention_heads, config.norm_eps, config.qkv_bias)
        self.to_out = Linear(config.width, config.width, config.out_bias)
        self.norm_q, self.norm_k = (nn.RMSNorm(sum(config.axes_dims)) for _ in "qk")


class LingBotBlock(nn.Module):
    """Applies attention and a dense or sparse FFN, each with an RMS norm before and after it."""

    def __init__(self, config: LingBotConfig, layer: int, name: str) -> None:
        super().__init__()
        width, self.eps = config.width, config.norm_eps
        self.scale_shift_table = nn.Parameter(torch.empty(1, 6 * width))
        self.norm1, self.norm_post_attn, self.norm2, self.norm_post_ffn = (nn.RMSNorm(width) for _ in range(4))
        self.attn = LingBotAttention(config)
        self.ffn: nn.Module
        if config.moe is not None and layer in config.moe.layers:
            self.ffn = MoELayer(config.moe, width, f"{name}/{layer}")
        else:
            self.ffn = Experts(width, config.ffn_dim, width, gated=True)

    def forward(self, x: Tensor, context: LingBotContext, time: TimeEmbedding, run: Runtime) -> Tensor:
        def modulate(x: Tensor, norm: nn.RMSNorm, shift: Tensor, scale: Tensor) -> Tensor:
            return run.kernels.norm_modulate(x, norm.weight * (1 + scale), shift, self.eps, False)

        def add(x: Tensor, update: Tensor, norm: nn.RMSNorm, gate: Tensor) -> Tensor:
            return run.kernels.gate_residual(x, update, norm.weight * gate.tanh(), self.eps)

        table = self.scale_shift_table.view(1, 6, -1)
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (table + time.modulation).unbind(1)
        x = add(x, self.attn(modulate(x, self.norm1, shift, scale), context.rope, run), self.norm_post_attn, gate)
        return add(x, self.ffn(modulate(x, self.norm2, ffn_shift, ffn_scale), run), self.norm_post_ffn, ffn_gate)


class TextEmbedder(MlpEmbedder):
    """Projects the text encoder's hidden states to the model's width. The caller applies `norm` first."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, width)
        self.norm = nn.RMSNorm(inputs)


class LingBotTransformer(Transformer):
    """LingBot-Video's diffusion transformer."""

    FLOAT32 = (
        *("time_embedder", "time_modulation", "norm_out_modulation", "scale_shift_table", "router"),
        *("norm", "norm1", "norm2", "norm_q", "norm_k", "norm_post_attn", "norm_post_ffn"),
    )
    # The sparse layer is the one that every family uses, so these keys end differently in the checkpoint.
    STORED_AS = (
        (f"groups.{GROUP}.router.weight", "router.weight"),
        (f"groups.{GROUP}.router.bias", "router.e_score_correction_bias"),
        *(
            (f"groups.{GROUP}.{ours}.weight", f"experts.{theirs}")
            for ours, theirs in (("gate", "w1"), ("down", "w2"), ("up", "w3"))
        ),
        *((f"shared.{part}.weight", f"shared_experts.{part}_proj.weight") for part in ("gate", "up", "down")),
        *((f"ffn.{part}.weight", f"ffn.{part}_proj.weight") for part in ("gate", "up", "down")),
    )
    config: LingBotConfig

    def __init__(self, config: LingBotConfig, name: str) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.patch_embedder = Linear(config.patch_numbers, width)
        self.text_embedder = TextEmbedder(config.text_dim, width)
        self.time_embedder = MlpEmbedder(config.freq_dim, width)
        self.time_modulation = nn.Sequential(nn.SiLU(), Linear(width, 6 * width))
        self.blocks = nn.ModuleList(LingBotBlock(config, layer, name) for layer in range(config.num_layers))
        self.norm_out_modulation = nn.Sequential(nn.SiLU(), Linear(width, 2 * width))
        self.proj_out = Linear(width, config.patch_numbers)

    def lengths(self, texts: list[Tensor], shape: torch.Size) -> tuple[int, ...]:
        return tuple(self.config.branch_tokens(shape, len(text)) for text in texts)

    def prepare(self, texts: list[Tensor], shape: torch.Size, run: Runtime) -> list[LingBotContext]:
        """A text of L tokens takes the times 1 to L, and its video's first frame the time L + 1."""
        config, embedder, positions = self.config, self.text_embedder, []
        for text in texts:
            positions += [grid_positions(shape, config.patch_size), torch.zeros(len(text), 3, dtype=torch.float64)]
            positions[-2][:, 0] += len(text) + 1
            positions[-1][:, 0] = torch.arange(1, len(text) + 1)
        pairs = [channels // 2 for channels in config.axes_dims]
        rope = rope_table(run.tokens.take(torch.cat(positions)[None])[0], pairs, config.rope_theta)
        normed = (run.kernels.rms_norm_rope(text[None], embedder.norm.weight, TEXT_NORM_EPS, None) for text in texts)
        return [LingBotContext(list(map(embedder, normed)), rope.to(texts[0].device))] * len(self.blocks)

    def embed(
        self, latents: Tensor, timestep: Tensor, context: LingBotContext, run: Runtime
    ) -> tuple[Tensor, TimeEmbedding]:
        video = self.patch_embedder(to_patches(latents, self.config.patch_size, channels_last=True))
        x = run.tokens.take(torch.cat([part for text in context.texts for part in (video, text)], 1))
        embedding = self.time_embedder.embed_timestep(
            (timestep / 1000).to(x.dtype) * 1000
        )  # rounded as in its training
        return x, TimeEmbedding(embedding, self.time_modulation(embedding).unflatten(1, (6, -1)))

    def head(self, x: Tensor, time: TimeEmbedding, context: LingBotContext, shape: torch.Size, run: Runtime) -> Tensor:
        shift, scale = self.norm_out_modulation(time.embedding).chunk(2, 1)
        patches = run.tokens.gather(self.proj_out(run.kernels.norm_modulate(x, 1 + scale, shift, self.config.norm_eps)))
        video = self.config.video_tokens(shape)
        branches = patches[0].split([video + text.shape[1] for text in context.texts])
        return from_patches(torch.stack([branch[:video] for branch in branches]), shape, self.config.patch_size)
