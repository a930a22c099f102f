"""Defines Qwen3-VL without its vision tower and its output head, under the whole model's keys.

transformers takes one batch through all layers, so two unpadded prompts would stream the weights twice. This file calls
its decoder layers directly instead, and so pyproject.toml has an upper bound on transformers' version.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3VLTextConfig, Qwen3VLTextModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextDecoderLayer

POSITION_AXES = 3  # time, height and width, which are all the same for text


class QwenLayer(Qwen3VLTextDecoderLayer):
    """Runs a decoder layer on each of several prompts. With no mask, attention is causal."""

    def forward(self, xs: list[Tensor], ropes: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        alone = super().forward
        return [alone(x, position_embeddings=rope) for x, rope in zip(xs, ropes, strict=True)]


class QwenEncoder(nn.Module):
    """Maps embedded prompts to their last hidden states."""

    UNUSED = ("model.visual.", "lm_head.")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        config = Qwen3VLTextConfig.from_dict(settings, attn_implementation="sdpa")
        self.model = nn.ModuleDict({"language_model": (text := Qwen3VLTextModel(config))})
        text.layers = nn.ModuleList(QwenLayer(config, index) for index in range(config.num_hidden_layers))
        with torch.device("cpu"):  # its frequencies are computed, not stored
            text.rotary_emb = type(text.rotary_emb)(config)

    def forward(self, embedded: list[Tensor], heartbeat: Callable[[], None]) -> list[Tensor]:
        text: Any = self.model["language_model"]
        rotary, xs = text.rotary_emb.to(embedded[0].device), [x[None] for x in embedded]
        ropes = [rotary(x, torch.arange(x.shape[1], device=x.device).expand(POSITION_AXES, 1, -1)) for x in xs]
        for layer in text.layers:
            xs = layer(xs, ropes)
            heartbeat()
        return [text.norm(x)[0] for x in xs]
