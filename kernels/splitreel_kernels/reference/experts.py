"""Runs routed experts in a loop. On a CPU that beats `grouped_mm`, because each expert's rows stay in the cache."""

import math
from collections.abc import Iterator
from functools import partial
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from splitreel_kernels.cpu import features
from splitreel_kernels.cpu.routines import VECTOR_ROWS
from splitreel_kernels.dense import batched_feed_forward, feed_forward
from splitreel_kernels.interface import DROPPED, Choices, FeedForwardWeights
from splitreel_kernels.reference.fp8 import quantize_rows

# Two experts with few rows run a sixth faster as one batch than one after the other. The smaller is padded.
PAIR_MAX_ROWS, PAIR_MIN_RATIO = 768, 0.85


def _batches(counts: list[int], pairing: bool) -> Iterator[list[int]]:
    """Yields the experts that have rows, alone or in pairs whose numbers of rows are similar."""
    waiting = sorted((expert for expert, count in enumerate(counts) if count), key=counts.__getitem__)
    while waiting:
        rows = counts[busiest := waiting.pop()]
        similar = waiting and counts[waiting[-1]] + VECTOR_ROWS >= PAIR_MIN_RATIO * rows
        yield sorted([busiest, waiting.pop()]) if pairing and similar and rows <= PAIR_MAX_ROWS else [busiest]


def _two_slots(first: int, second: int, tensor: Tensor) -> Tensor:
    """Selects two slots of a pool. If they are in ascending order, the result is a view and nothing is copied."""
    low, high = sorted((first, second))
    pair = tensor[low : high + 1 : high - low]
    return pair if first == low else pair.flip(0)


def add_experts(out: Tensor, x: Tensor, choices: Choices, pool: FeedForwardWeights, slots: Tensor) -> None:
    """For each choice that is not dropped, adds weight · expert(x[token]) to out[token].

    x [N, I] and out [N, O] may be channel slices. Expert e's weights are in slot `slots[e]` of `pool`.
    """
    experts, places = choices.experts.flatten(), slots.tolist()
    order = experts.argsort(stable=True)
    counts = torch.bincount(experts - DROPPED, minlength=len(slots) + 1).tolist()
    tokens = (order // choices.experts.shape[1]).split(counts)[1:]
    weights = choices.weights.flatten()[order, None].split(counts)[1:]

    x, total, training = x.to(features.compute_dtype(x)), out.float(), torch.is_grad_enabled()
    pairing = x.is_cpu and not training and pool.up_scale is None and not features.ONEDNN_LINEAR
    # Indexing the pool would give each expert a gradient the size of the whole pool.
    slotted = pool.apply(torch.unbind) if training else pool  # type: ignore[arg-type]
    for batch in _batches(counts[1:], pairing):
        length = math.ceil(max(len(tokens[expert]) for expert in batch) / VECTOR_ROWS) * VECTOR_ROWS
        padded = [F.pad(tokens[expert], (0, length - len(tokens[expert]))) for expert in batch]
        rows = x.index_select(0, torch.cat(padded))
        if len(batch) == 2:
            pair = pool.apply(partial(_two_slots, places[batch[0]], places[batch[1]]))
            results = batched_feed_forward(rows.view(2, length, -1), pair)
        else:
            results = feed_forward(rows, slotted.apply(itemgetter(places[batch[0]])), quantize_rows)[None]
        for place, expert in enumerate(batch):
            total.index_add_(0, tokens[expert], results[place, : len(tokens[expert])].float().mul_(weights[expert]))
    if total is not out:
        out.copy_(total)
