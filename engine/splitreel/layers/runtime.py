"""Defines what a model is given on each call, so that it holds no state and need not know where it runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from splitreel.layers.routing_stats import RoutingStats
from splitreel_kernels.attention import Attention
from splitreel_kernels.interface import Kernels
from splitreel_kernels.reference import TORCH


class Tokens:
    """Says how the token axis, which is axis 1, is divided among ranks and guidance branches.

    This class is for a single rank, which has all tokens. With sequence parallelism, `UlyssesTokens` takes its place.
    """

    def __init__(self, lengths: tuple[int, ...] = ()) -> None:
        """Branches with different `lengths` are concatenated on the token axis. Others use the batch axis."""
        self._lengths = lengths

    def take(self, whole: Tensor) -> Tensor:
        """Returns this rank's shard."""
        return whole

    def gather(self, part: Tensor) -> Tensor:
        """Joins the shards of all ranks."""
        return part

    def real(self, part: Tensor) -> Tensor:
        """Returns this rank's shard without its padding."""
        return part

    def each_branch(self, function: Callable[..., Tensor], *whole: Tensor) -> Tensor:
        if len(self._lengths) < 2:
            return function(*whole)
        return torch.cat(list(map(function, *(tensor.split(list(self._lengths), 1) for tensor in whole))), 1)

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.each_branch(attention, query, key, value)


@dataclass(frozen=True)
class Runtime:
    """Holds the kernels, the parallelism and the job's options for one forward pass."""

    kernels: Kernels = TORCH
    tokens: Tokens = field(default_factory=Tokens)
    # With expert parallelism, this maps (layer, tokens, each group's choices, runtime) to the layer's output.
    expert_parallel: Callable[..., Tensor] | None = None
    sparse_attention: Attention | None = None
    expert_budget: float = 1.0
    routing_stats: RoutingStats | None = None
    # This maps a "transformer/layer/group" and its logits [B, T, E] to the logits to route by.
    adjust_logits: Callable[[str, Tensor], Tensor] = lambda _key, logits: logits
