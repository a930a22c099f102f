"""The routers' auxiliary losses. Each is a mean over videos, so it does not matter how a batch is divided.

Scores and logits are [B, T, E]. Features are [B, T, F], and prototypes [E, F].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURE = 0.2
BIAS_LIMIT = 0.1


def balance(shares: Tensor, loads: Tensor) -> Tensor:
    """Gives E · Σ (an expert's share of the choices) · (its mean score), which is 1 for even `loads` [B, E]."""
    return shares.shape[-1] * (F.normalize(loads, 1, dim=-1) * shares.mean(1)).sum(-1).mean()


def z_loss(logits: Tensor) -> Tensor:
    return logits.logsumexp(-1).square().mean()


def load_variance(logits: Tensor, noisy: Tensor, top_k: int, noise: float) -> Tensor:
    """Gives the variance of the experts' loads over their squared mean.

    Counts have no gradient. So, as in V-MoE, a load is the chance that new noise puts the expert in a token's top k.
    """
    threshold = noisy.topk(top_k).values[..., -1:]
    loads = torch.special.ndtr((logits - threshold) / noise).mean(1)
    return (loads.var(-1, correction=0) / loads.mean(-1).square()).mean()


def _cosines(features: Tensor, prototypes: Tensor) -> Tensor:
    return F.normalize(features, dim=-1) @ F.normalize(prototypes, dim=-1).T


def align(shares: Tensor, features: Tensor, prototypes: Tensor) -> Tensor:
    """Gives KL(a token's softmax over the prototypes ‖ the router's distribution). Only the router learns from it."""
    wanted = (_cosines(features, prototypes.detach()) / TEMPERATURE).log_softmax(-1)
    return (wanted.exp() * (wanted - shares.log())).sum(-1).mean()


def pull(features: Tensor, past: Tensor, prototypes: Tensor) -> Tensor:
    """Pulls the nearest prototypes to each feature, and each prototype to its nearest `past` feature [N, F]."""
    covered = -(TEMPERATURE * (_cosines(features, prototypes) / TEMPERATURE).logsumexp(-1)).mean()
    return covered + (1 - _cosines(past, prototypes).amax(0)).mean()


def push(prototypes: Tensor, margin: float) -> Tensor:
    """Pushes apart each pair of prototypes whose cosine is above `margin`."""
    pairs = len(prototypes) * (len(prototypes) - 1) // 2
    return (_cosines(prototypes, prototypes) - margin).relu().triu(1).sum() / max(pairs, 1)


def rebalanced(bias: Tensor, loads: Tensor, rate: float) -> Tensor:
    """Balances the loads without a loss: a busy expert's bias falls by `rate`, and an idle one's rises."""
    return (bias + rate * (loads.mean() - loads).sign().to(bias)).clamp(-BIAS_LIMIT, BIAS_LIMIT)
