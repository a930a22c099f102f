"""Measures whether experts have specialised. Loads cannot show that, since a random router has even loads too."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SIMILARITY_CHUNK = 2**24  # numbers widened to float32 at once


class Coherence(NamedTuple):
    """Says how closely the routing follows a video's regions. A measure is None if there is no pair to compare."""

    dominance: float  # the share of a region's tokens whose first choice is the region's commonest
    distinctiveness: float | None  # the Jensen-Shannon distance between two regions' first choices
    jitter: float | None  # how often the first choice differs between neighbours in time, within a region
    striping: float | None  # the same, between neighbours in space


def coherence(choices: Tensor, regions: Tensor) -> Coherence:
    """Takes each token's first choice [steps, frames, rows, columns] and its region, and averages over the steps."""
    experts = int(choices.max()) + 1
    shares = [F.one_hot(choices[:, regions == region].long(), experts).float().mean(1) for region in regions.unique()]
    distances = [_jensen_shannon(one, other).mean().item() for one, other in itertools.combinations(shares, 2)]

    def changes(*axes: int) -> float | None:
        differ = torch.cat([choices.diff(dim=axis + 1)[:, regions.diff(dim=axis) == 0] != 0 for axis in axes], 1)
        return differ.float().mean().item() if differ.numel() else None

    dominance = torch.stack(shares).amax(-1).mean().item()
    return Coherence(dominance, sum(distances) / len(distances) if distances else None, changes(0), changes(1, 2))


def _jensen_shannon(one: Tensor, other: Tensor) -> Tensor:
    """Gives the distance in bits, so that it lies between 0 and 1."""
    middle = torch.special.entr((one + other) / 2).sum(-1)
    divergence = middle - (torch.special.entr(one).sum(-1) + torch.special.entr(other).sum(-1)) / 2
    return (divergence.clamp_min(0) / torch.tensor(2.0).log()).sqrt()


def similarity(tensors: Iterable[Tensor]) -> float | None:
    """Gives the mean cosine between two experts' weights. Each tensor has the experts on its first axis."""
    products = torch.zeros((), dtype=torch.float64)
    for tensor in tensors:
        for part in tensor.flatten(1).split(max(1, SIMILARITY_CHUNK // len(tensor)), 1):
            products = products + (wide := part.float()) @ wide.T
    count, lengths = len(products), products.diagonal().sqrt().clamp_min(1e-30)
    if count == 1:
        return None
    cosines = products / lengths / lengths[:, None]
    return (cosines.triu(1).sum() * 2 / (count * (count - 1))).item()
