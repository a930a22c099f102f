"""Collects routing statistics. They add up on the device, and the host reads them once a job."""

import math

import torch
from torch import Tensor

from splitreel.stats import GroupLoad
from splitreel_kernels.interface import DROPPED, Choices


class RoutingStats:
    """Sums each expert's load and the router's entropy, for every expert group of every layer."""

    def __init__(self, totals: dict[str, Tensor] | None = None) -> None:
        # Each "transformer/layer/group" has a float64 row: tokens, summed entropy, dropped choices, experts' loads.
        self.totals = dict(totals or {})

    def add(self, key: str, scores: Tensor, choices: Choices) -> None:
        """Counts one call of a group, with scores [B, T, E] and choices [B, T, K]."""
        count = scores.shape[-1]
        shares = score_shares(scores)
        entropy = -(shares * shares.log()).sum() / math.log(max(count, 2))
        loads = torch.histc(choices.experts.float(), count + 1, DROPPED, count)  # bincount would wait for the device
        row = torch.cat([loads.new_full((1,), scores.shape[:-1].numel()), entropy[None], loads]).double()
        self.merge({key: row})

    def merge(self, rows: dict[str, Tensor]) -> None:
        for key, row in rows.items():
            self.totals[key] = self.totals.get(key, 0) + row  # Not in place, as a resume state may hold the old row.

    def loads(self, key: str) -> Tensor:
        return self.totals[key][3:]

    def read(self) -> list[GroupLoad]:
        loads = []
        for key, row in self.totals.items():
            transformer, layer, group = key.split("/")
            tokens, entropy, dropped, *counts = row.tolist()
            loads.append(
                GroupLoad(
                    transformer=transformer,
                    layer=int(layer),
                    group=group,
                    tokens=[int(count) for count in counts],
                    dropped=int(dropped),
                    entropy=entropy / tokens,
                )
            )
        return sorted(loads, key=lambda load: (load["transformer"], load["layer"], load["group"]))


def score_shares(scores: Tensor) -> Tensor:
    """Normalises each token's scores to a distribution whose logarithm is finite."""
    return (scores / scores.sum(-1, keepdim=True).clamp_min(1e-38)).clamp_min(1e-30)
