"""Picking each token's experts."""

import math

import torch
from torch import Tensor


def _highest(values: Tensor, k: int) -> Tensor:
    """Ties go to the lower index, which `topk` does not promise."""
    if k == 1:
        return values.argmax(-1, keepdim=True)
    bits = values.view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # integers in the same order as the floats
    count = values.shape[-1]
    return (ordered.long() * count - torch.arange(count, device=values.device)).topk(k).indices


def top_experts(values: Tensor, k: int, bands: int, bands_kept: int) -> Tensor:
    """The indices of the k highest of float32 `values` [..., E], best first, with ties to the lower index.

    The experts form equal `bands`, each as good as its two best, and only the best `bands_kept` are chosen from.
    """
    values = values.detach()
    if bands_kept < bands:
        banded = values.unflatten(-1, (bands, -1))
        merit = banded.topk(2).values.sum(-1)
        barred = torch.ones_like(merit, dtype=torch.bool).scatter_(-1, _highest(merit, bands_kept), False)
        values = banded.masked_fill(barred[..., None], -math.inf).flatten(-2)
    return _highest(values, k)
