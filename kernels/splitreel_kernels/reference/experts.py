"""Routed experts as a loop, which on a CPU beats `grouped_mm`: each expert's rows stay in the cache."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from splitreel_kernels.cpu import features
from splitreel_kernels.dense import VECTOR_ROWS, feed_forward, feed_forward_each
from splitreel_kernels.interface import DROPPED, Choices, FeedForwardWeights
from splitreel_kernels.reference.fp8 import quantize_rows

# Two experts of few rows are a sixth faster side by side than one after the other, each on all threads.
PAIRED_ROWS, PAIRED_LIKENESS = 768, 0.85


def _teams(counts: list[int], pairing: bool) -> Iterator[list[int]]:
    """The experts that have rows, alone or in pairs of about as many."""
    waiting = sorted((expert for expert, count in enumerate(counts) if count), key=counts.__getitem__)
    while waiting:
        rows = counts[busiest := waiting.pop()]
        alike = (
            pairing and waiting and rows <= PAIRED_ROWS and counts[waiting[-1]] + VECTOR_ROWS >= PAIRED_LIKENESS * rows
        )
        yield sorted([busiest, waiting.pop()]) if alike else [busiest]


def _two_slots(first: int, second: int, tensor: Tensor) -> Tensor:
    low, high = sorted((first, second))
    pair = tensor[low : high + 1 : high - low]
    return pair if first == low else pair.flip(0)


def add_experts(out: Tensor, x: Tensor, choices: Choices, pool: FeedForwardWeights, slots: Tensor) -> None:
    """For each choice that is not dropped, add weight · expert(x[token]) to out[token].

    x [N, I] and out [N, O] may be channel slices. Expert e's weights are in slot `slots[e]` of `pool`.
    """
    experts, places = choices.experts.flatten(), slots.tolist()
    order = experts.argsort(stable=True)
    counts = torch.bincount(experts - DROPPED, minlength=len(slots) + 1).tolist()
    tokens = (order // choices.experts.shape[1]).split(counts)[1:]
    weights = choices.weights.flatten()[order, None].split(counts)[1:]

    x, total, learning = x.to(features.compute_dtype(x)), out.float(), torch.is_grad_enabled()
    pairing = x.is_cpu and not learning and pool.up_scale is None and not features.ONEDNN_LINEAR
    # Indexing the pool would give each expert a gradient the size of the whole pool.
    slotted = pool.apply(torch.unbind) if learning else pool  # type: ignore[arg-type]
    for team in _teams(counts[1:], pairing):
        length = -(-max(len(tokens[expert]) for expert in team) // VECTOR_ROWS) * VECTOR_ROWS
        rows = x.index_select(
            0, torch.cat([F.pad(tokens[expert], (0, length - len(tokens[expert]))) for expert in team])
        )
        if len(team) == 2:
            results = feed_forward_each(
                rows.view(2, length, -1), pool.apply(partial(_two_slots, *(places[e] for e in team)))
            )
        else:
            results = feed_forward(rows, slotted.apply(itemgetter(places[team[0]])), quantize_rows)[None]
        for place, expert in enumerate(team):
            total.index_add_(0, tokens[expert], results[place, : len(tokens[expert])].float().mul_(weights[expert]))
    if total is not out:
        out.copy_(total)
