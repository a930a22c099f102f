"""What a model is handed on each call, so that it holds no state and no opinion about where it runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from splitreel.layers.routing_stats import RoutingStats
from splitreel_kernels.attention import Attention
from splitreel_kernels.interface import Kernels
from splitreel_kernels.reference import TORCH


class Tokens:
    """The token axis, the second of each tensor here. This one is whole; with several ranks each holds a part."""

    def __init__(self, lengths: tuple[int, ...] = ()) -> None:
        """Branches of different `lengths` lie end to end on the axis. Those of one length share the batch axis."""
        self._lengths = lengths

    def take(self, whole: Tensor) -> Tensor:
        return whole

    def gather(self, part: Tensor) -> Tensor:
        return part

    def real(self, part: Tensor) -> Tensor:
        """Without any padding."""
        return part

    def each_branch(self, function: Callable[..., Tensor], *whole: Tensor) -> Tensor:
        if len(self._lengths) < 2:
            return function(*whole)
        return torch.cat(list(map(function, *(tensor.split(list(self._lengths), 1) for tensor in whole))), 1)

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.each_branch(attention, query, key, value)


@dataclass(frozen=True)
class Runtime:
    kernels: Kernels = TORCH
    tokens: Tokens = field(default_factory=Tokens)
    # (layer, tokens, each group's choices, runtime) → the layer's output, when its experts are on several ranks.
    expert_parallel: Callable[..., Tensor] | None = None
    sparse_attention: Attention | None = None
    expert_budget: float = 1.0
    routing_stats: RoutingStats | None = None
    # Gets each group's "transformer/layer/group" and logits [B, T, E], and gives the logits to route by.
    adjust_logits: Callable[[str, Tensor], Tensor] = lambda _key, logits: logits
