"""Routing statistics. They add up on the device and are read once a job."""

import math

import torch
from torch import Tensor

from splitreel.stats import GroupLoad
from splitreel_kernels.interface import DROPPED, Choices


class RoutingStats:
    def __init__(self, totals: dict[str, Tensor] | None = None) -> None:
        # By "transformer/layer/group", float64 [tokens, summed entropy, dropped choices, each expert's choices...].
        self.totals = dict(totals or {})

    def add(self, key: str, scores: Tensor, choices: Choices) -> None:
        """Scores [B, T, E], and choices [B, T, K]."""
        count = scores.shape[-1]
        shares = score_shares(scores)
        entropy = -(shares * shares.log()).sum() / math.log(max(count, 2))
        loads = torch.histc(choices.experts.float(), count + 1, DROPPED, count)  # bincount would wait for the device
        row = torch.cat([loads.new_full((1,), scores.shape[:-1].numel()), entropy[None], loads]).double()
        self.merge({key: row})

    def merge(self, rows: dict[str, Tensor]) -> None:
        for key, row in rows.items():
            self.totals[key] = self.totals.get(key, 0) + row  # a new tensor, so that a resume state can hold the old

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
    """Each token's scores as a distribution, with a logarithm that is finite."""
    return (scores / scores.sum(-1, keepdim=True).clamp_min(1e-38)).clamp_min(1e-30)
