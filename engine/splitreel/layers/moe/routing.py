"""Chooses each token's experts and their weights. It computes in float32, and the host reads no value."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from splitreel.layers.moe.config import MoEConfig
from splitreel.layers.runtime import Runtime
from splitreel_kernels.interface import DROPPED, Choices


def router_logits(x: Tensor, router: Tensor, config: MoEConfig) -> Tensor:
    """Maps tokens [B, T, I] to logits [B, T, E]."""
    x = x.float()
    with torch.autocast(x.device.type, enabled=False):  # Training on a GPU turns autocast on.
        if config.cosine_scale is None:
            return F.linear(x, router)
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-12)
        return F.linear(x, F.normalize(router, dim=-1)) * (config.cosine_scale / lengths)


def score(logits: Tensor, config: MoEConfig) -> Tensor:
    return logits.sigmoid() if config.score == "sigmoid" else logits.softmax(-1)


def drop(experts: Tensor, priority: Tensor, count: int, config: MoEConfig, budget: float) -> Tensor:
    """Marks as DROPPED the choices [B, T, K] among `count` experts that exceed the capacity or the expert budget.

    Each guidance branch is limited separately. `priority` [B, T] is each token's highest score.
    """
    branches, tokens, k = experts.shape
    priority = priority if config.batch_priority else torch.zeros_like(priority)
    token_order = priority.argsort(dim=1, descending=True, stable=True)[..., None].expand_as(experts)
    queue = experts.gather(1, token_order).mT.flatten(1)  # all first choices, then all second choices, ...

    kept = torch.ones_like(queue, dtype=torch.bool)
    if config.capacity_factor is not None:
        capacity = math.ceil(min(tokens * k * config.capacity_factor / count, tokens))
        by_expert, places = queue.sort(dim=1, stable=True)
        # A choice is over capacity if the one `capacity` places ahead of it is for the same expert.
        kept.scatter_(1, places[:, capacity:], by_expert[:, capacity:] != by_expert[:, :-capacity])
    if budget < 1:
        kept &= kept.cumsum(1) <= math.ceil(budget * tokens * k)
    return experts.scatter(1, token_order, queue.where(kept, DROPPED).view(branches, k, tokens).mT)


def choose(scores: list[Tensor], biases: list[Tensor], config: MoEConfig, run: Runtime) -> list[Choices]:
    """Returns each group's choices, [B, T, K]."""
    budget, tokens = run.expert_budget, run.tokens

    def limit(chosen: Tensor, scores: Tensor) -> Tensor:
        if config.capacity_factor is None and budget == 1:
            return chosen
        drop_excess = partial(drop, count=scores.shape[-1], config=config, budget=budget)
        return tokens.take(tokens.each_branch(drop_excess, tokens.gather(chosen), tokens.gather(scores.amax(-1))))

    groups = zip(scores, biases, config.groups, strict=True)
    experts = [run.kernels.top_experts(s + bias, group.top_k, *config.bands) for s, bias, group in groups]
    weights = [s.gather(-1, chosen) for s, chosen in zip(scores, experts, strict=True)]
    total = torch.cat(weights, -1).sum(-1, keepdim=True).clamp_min(1e-38) if config.normalize else 1.0
    return [
        Choices(limit(chosen, s), weight / total * config.route_scale)
        for chosen, s, weight in zip(experts, scores, weights, strict=True)
    ]
