"""Defines umT5's encoder, under transformers' keys.

All prompts pass through a block before the next block is loaded, so streamed weights are read once. Each prompt is
computed separately, so its result does not depend on which others are encoded with it.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splitreel.models.wan.config import Umt5Config
from splitreel_kernels.dense import linear_each

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "silu": F.silu, "gelu": F.gelu}


def relative_buckets(tokens: int, config: Umt5Config) -> Tensor:
    """Returns T5's bucket for each key's offset from each query. The buckets of far offsets are logarithmic."""
    per_side = config.relative_attention_num_buckets // 2
    exact = per_side // 2
    offsets = torch.arange(tokens)[None] - torch.arange(tokens)[:, None]
    distance = offsets.abs()
    far = (distance.clamp_min(exact) / exact).log() / math.log(config.relative_attention_max_distance / exact)
    far = (exact + (far * (per_side - exact)).long()).clamp_max(per_side - 1)
    return per_side * (offsets > 0) + distance.where(distance < exact, far)


def _normed(x: Tensor, norm: nn.RMSNorm) -> Tensor:
    return (F.rms_norm(x, x.shape[-1:], eps=norm.eps) * norm.weight).to(norm.weight.dtype)


class Umt5Attention(nn.Module):
    """Self-attention with a learnt bias for each bucket of relative positions."""

    def __init__(self, config: Umt5Config) -> None:
        super().__init__()
        self.heads, inner = config.num_heads, config.num_heads * config.d_kv
        self.q, self.k, self.v = (nn.Linear(config.d_model, inner, bias=False) for _ in "qkv")
        self.o = nn.Linear(inner, config.d_model, bias=False)
        self.relative_attention_bias = nn.Embedding(config.relative_attention_num_buckets, config.num_heads)

    def forward(self, xs: list[Tensor], buckets: list[Tensor]) -> list[Tensor]:
        projected = (linear_each(xs, layer.weight) for layer in (self.q, self.k, self.v))
        return linear_each(list(map(self._attend, *projected, buckets)), self.o.weight)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, buckets: Tensor) -> Tensor:
        q, k, v = (each.float().unflatten(1, (self.heads, -1)).transpose(0, 1) for each in (query, key, value))
        logits = (q @ k.mT).add_(self.relative_attention_bias(buckets).movedim(2, 0))  # T5 does not scale them
        return (logits.softmax(-1) @ v).transpose(0, 1).flatten(1).to(query.dtype)


class Umt5FeedForward(nn.Module):
    """T5's feed-forward layer, with or without a gate."""

    def __init__(self, config: Umt5Config) -> None:
        super().__init__()
        self.gated, name = config.gated, config.feed_forward_proj
        self.activate = (
            partial(F.gelu, approximate="tanh") if name == "gated-gelu" else ACTIVATIONS[name.removeprefix("gated-")]
        )
        for key in ("wi_0", "wi_1") if self.gated else ("wi",):
            self.add_module(key, nn.Linear(config.d_model, config.d_ff, bias=False))
        self.wo = nn.Linear(config.d_ff, config.d_model, bias=False)

    def forward(self, xs: list[Tensor]) -> list[Tensor]:
        first = self.get_parameter("wi_0.weight" if self.gated else "wi.weight")
        hidden = list(map(self.activate, linear_each(xs, first)))
        if self.gated:
            hidden = list(map(torch.mul, hidden, linear_each(xs, self.get_parameter("wi_1.weight"))))
        return linear_each(hidden, self.wo.weight)


class Residual(nn.Module):
    """Applies a sublayer to the normalised input, and adds the result to the input. The sum stays in float32."""

    def __init__(self, name: str, sublayer: nn.Module, config: Umt5Config) -> None:
        super().__init__()
        self.name, self.layer_norm = name, nn.RMSNorm(config.d_model, config.layer_norm_epsilon)
        self.add_module(name, sublayer)

    def forward(self, xs: list[Tensor], *arguments: object) -> list[Tensor]:
        updates = self.get_submodule(self.name)([_normed(x, self.layer_norm) for x in xs], *arguments)
        return list(map(torch.add, xs, updates))


class Umt5Block(nn.Module):
    """Applies self-attention and then the feed-forward layer."""

    def __init__(self, config: Umt5Config) -> None:
        super().__init__()
        sublayers = {"SelfAttention": Umt5Attention(config), "DenseReluDense": Umt5FeedForward(config)}
        self.layer = nn.ModuleList(Residual(name, sublayer, config) for name, sublayer in sublayers.items())

    def forward(self, xs: list[Tensor], buckets: list[Tensor]) -> list[Tensor]:
        return self.layer[1](self.layer[0](xs, buckets))


class Umt5Stack(nn.Module):
    """Holds the encoder's modules under the names that the checkpoint uses."""

    def __init__(self, config: Umt5Config, vocabulary: nn.Embedding) -> None:
        super().__init__()
        self.embed_tokens = vocabulary
        self.block = nn.ModuleList(Umt5Block(config) for _ in range(config.num_layers))
        self.final_layer_norm = nn.RMSNorm(config.d_model, config.layer_norm_epsilon)


class Umt5Encoder(nn.Module):
    """Maps embedded prompts to their hidden states."""

    UNUSED = ("decoder.", "lm_head.")

    def __init__(self, config: Umt5Config) -> None:
        super().__init__()
        self.config, self.shared = config, nn.Embedding(config.vocab_size, config.d_model)
        self.encoder = Umt5Stack(config, self.shared)
        if config.model_type == "t5":  # T5 differs only in that every block uses the first one's position bias.
            bias = "block.{}.layer.0.SelfAttention.relative_attention_bias.weight"
            self.STORED_AS = [(bias.format(layer), bias.format(0)) for layer in range(config.num_layers)]

    def forward(self, embedded: list[Tensor], heartbeat: Callable[[], None]) -> list[Tensor]:
        xs = [x.float() for x in embedded]
        buckets = [relative_buckets(len(x), self.config).to(x.device) for x in xs]
        for block in self.encoder.block:
            xs = block(xs, buckets)
            heartbeat()
        return [_normed(x, self.encoder.final_layer_norm) for x in xs]
