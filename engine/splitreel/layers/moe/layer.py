"""Defines the sparse feed-forward layer. Channel-split, role-split, top-k and LingBot are configurations of it."""

from typing import Any

import torch
from torch import Tensor, nn

from splitreel.layers.moe import routing
from splitreel.layers.moe.config import GroupConfig, MoEConfig
from splitreel.layers.runtime import Runtime
from splitreel_kernels.dense import feed_forward
from splitreel_kernels.interface import DROPPED, Choices, FeedForwardWeights, Kernels


class Projection(nn.Module):
    """Holds a linear layer's parameters, which may have a leading axis of experts."""

    def __init__(self, *shape: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias: Any = nn.Parameter(torch.empty(shape[:-1])) if bias else None


def feed_forward_weights(up: Any, down: Any, gate: Any = None) -> FeedForwardWeights:
    """Collects the tensors of these linear layers. A layer has a `scale` once it is FP8."""
    scales = (getattr(layer, "scale", None) for layer in (up, down, gate))
    return FeedForwardWeights(up.weight, up.bias, down.weight, down.bias, getattr(gate, "weight", None), *scales)


class Experts(nn.Module):
    """Holds `count` feed-forward networks. With no `count`, it is a single network that can be called."""

    def __init__(self, inputs: int, width: int, outputs: int, *count: int, gated: bool) -> None:
        super().__init__()
        self.up = Projection(*count, width, inputs, bias=not gated)
        self.down = Projection(*count, outputs, width, bias=not gated)
        self.gate = Projection(*count, width, inputs, bias=False) if gated else None

    def weights(self) -> FeedForwardWeights:
        return feed_forward_weights(self.up, self.down, self.gate)

    def forward(self, x: Tensor, run: Runtime) -> Tensor:
        return feed_forward(x, self.weights(), run.kernels.quantize_rows)


class ExpertGroup(Experts):
    """A router and its experts, which read one range of channels and write another."""

    def __init__(self, config: GroupConfig, gated: bool) -> None:
        super().__init__(config.inputs, config.width, config.outputs, config.experts, gated=gated)
        self.config, self.router = config, Projection(config.experts, config.inputs)
        self.reads, self.writes = slice(*config.reads), slice(*config.writes)
        # This is each local expert's index in `weights()`. The expert cache changes it as experts move.
        self.slots: Tensor = nn.Buffer(torch.arange(config.experts, dtype=torch.int32), persistent=False)
        self.local_experts = range(config.experts)  # With expert parallelism, a rank has only some of them.

    def add(self, out: Tensor, x: Tensor, choices: Choices, kernels: Kernels) -> None:
        """Runs this rank's experts on x [N, I], and adds their weighted outputs to out [N, O]."""
        if len(self.local_experts) < self.config.experts:
            own = choices.experts - self.local_experts.start
            choices = Choices(own.where((own >= 0) & (own < len(self.local_experts)), DROPPED), choices.weights)
        if self.local_experts:
            kernels.add_experts(out, x, choices, self.weights(), self.slots)


class MoELayer(nn.Module):
    """Routes each token in every expert group, and adds the experts' outputs to that of the shared expert."""

    def __init__(self, config: MoEConfig, width: int, label: str) -> None:
        """`label` names the layer in routing statistics."""
        super().__init__()
        self.config, self.label = config, label
        self.groups = nn.ModuleDict({group.name: ExpertGroup(group, config.GATED) for group in config.groups})
        self.shared = Experts(width, config.shared_width, width, gated=config.GATED) if config.shared_width else None

    def keyed(self) -> list[tuple[str, ExpertGroup]]:
        """Returns each group with its key in the routing statistics."""
        return [
            (f"{self.label}/{name}", group) for name, group in self.groups.items() if isinstance(group, ExpertGroup)
        ]

    def forward(self, x: Tensor, run: Runtime) -> Tensor:
        """Maps [B, T, D] to [B, T, D]."""
        keys, groups = zip(*self.keyed(), strict=True)
        logits = (routing.router_logits(x[..., group.reads], group.router.weight, self.config) for group in groups)
        scores = [routing.score(each, self.config) for each in map(run.adjust_logits, keys, logits)]
        biases = [group.router.bias for group in groups]
        choices = routing.choose(scores, biases, self.config, run)
        if run.routing_stats is not None:
            for key, group_scores, chosen in zip(keys, scores, choices, strict=True):
                run.routing_stats.add(key, run.tokens.real(group_scores), Choices(*map(run.tokens.real, chosen)))
        del scores

        rows = x.flatten(0, 1).contiguous()
        choices = [Choices(experts.flatten(0, 1), weights.flatten(0, 1)) for experts, weights in choices]
        if run.expert_parallel is not None:
            return run.expert_parallel(self, rows, choices, run).view_as(x)
        out = self.run_shared(rows, run)
        for group, chosen in zip(groups, choices, strict=True):
            group.add(out[:, group.writes], rows[:, group.reads], chosen, run.kernels)
        return out.view_as(x)

    def run_shared(self, rows: Tensor, run: Runtime) -> Tensor:
        return torch.zeros_like(rows) if self.shared is None else self.shared(rows, run)
