"""Which experts each token gets, and their weights. Float32 throughout, with no value read by the host."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from splitreel.layers.moe.config import MoEConfig
from splitreel.layers.runtime import Runtime
from splitreel_kernels.interface import DROPPED, Choices


def router_logits(x: Tensor, router: Tensor, config: MoEConfig) -> Tensor:
    """[B, T, I] → [B, T, E]."""
    x = x.float()
    with torch.autocast(x.device.type, enabled=False):  # as it is in training on a GPU
        if config.cosine_scale is None:
            return F.linear(x, router)
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-12)
        return F.linear(x, F.normalize(router, dim=-1)) * (config.cosine_scale / lengths)


def score(logits: Tensor, config: MoEConfig) -> Tensor:
    return logits.sigmoid() if config.score == "sigmoid" else logits.softmax(-1)


def drop(experts: Tensor, urgency: Tensor, count: int, config: MoEConfig, budget: float) -> Tensor:
    """Mark the choices [B, T, K] among `count` experts that capacity or the budget leave out. Each branch is judged
    alone. `urgency` [B, T] is each token's highest score."""
    branches, tokens, k = experts.shape
    urgency = urgency if config.batch_priority else torch.zeros_like(urgency)
    token_order = urgency.argsort(dim=1, descending=True, stable=True)[..., None].expand_as(experts)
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
    """Each group's choices, [B, T, K]."""
    budget, tokens = run.expert_budget, run.tokens

    def limit(chosen: Tensor, scores: Tensor) -> Tensor:
        if config.capacity_factor is None and budget == 1:
            return chosen
        judge = partial(drop, count=scores.shape[-1], config=config, budget=budget)
        return tokens.take(tokens.each_branch(judge, tokens.gather(chosen), tokens.gather(scores.amax(-1))))

    groups = zip(scores, biases, config.groups, strict=True)
    experts = [run.kernels.top_experts(s + bias, group.top_k, *config.bands) for s, bias, group in groups]
    weights = [s.gather(-1, chosen) for s, chosen in zip(scores, experts, strict=True)]
    total = torch.cat(weights, -1).sum(-1, keepdim=True).clamp_min(1e-38) if config.normalize else 1.0
    return [
        Choices(limit(chosen, s), weight / total * config.route_scale)
        for chosen, s, weight in zip(experts, scores, weights, strict=True)
    ]
