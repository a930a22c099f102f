"""Picks each token's experts."""

import math

import torch
from torch import Tensor


def _highest(values: Tensor, k: int) -> Tensor:
    """Returns the indices of the k highest values. Ties go to the lower index, which `topk` does not promise."""
    if k == 1:
        return values.argmax(-1, keepdim=True)
    bits = values.view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # integers in the same order as the floats
    count = values.shape[-1]
    return (ordered.long() * count - torch.arange(count, device=values.device)).topk(k).indices


def top_experts(values: Tensor, k: int, bands: int, bands_kept: int) -> Tensor:
    """Returns the indices of the k highest of float32 `values` [..., E], best first. Ties go to the lower index.

    This is group-limited routing: the experts are divided into `bands` equal groups, each scored by the sum of its two
    highest values, and only the best `bands_kept` groups are chosen from.
    """
    values = values.detach()
    if bands_kept < bands:
        banded = values.unflatten(-1, (bands, -1))
        band_scores = banded.topk(2).values.sum(-1)
        excluded = torch.ones_like(band_scores, dtype=torch.bool).scatter_(-1, _highest(band_scores, bands_kept), False)
        values = banded.masked_fill(excluded[..., None], -math.inf).flatten(-2)
    return _highest(values, k)
