"""Attention in slices. On a CPU, one call over a long video can take minutes, and a cancel must not wait for it."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from splitreel_kernels.interface import Kernels

SLICE_PRODUCTS = 2**34  # about half a second on two cores
QUERY_ALIGNMENT = 768  # from this many queries on, torch's CPU kernel uses its largest blocks


def interruptible(kernels: Kernels, pause: Callable[[], None]) -> Kernels:
    """The same kernels, which call `pause` between the slices of a large attention. Only shapes decide the slices."""

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows = QUERY_ALIGNMENT * max(1, SLICE_PRODUCTS // (QUERY_ALIGNMENT * key.numel()))
        if query.shape[1] <= rows:
            return kernels.attention(query, key, value)
        out = query.new_empty(query.shape)
        for queries, place in zip(query.split(rows, 1), out.split(rows, 1), strict=True):
            place.copy_(kernels.attention(queries, key, value))
            pause()
        return out

    def sparse_attention(query: Tensor, key: Tensor, value: Tensor, blocks: Tensor, tokens: int) -> Tensor:
        heads, out = max(1, SLICE_PRODUCTS // (tokens * key[0].numel())), torch.empty_like(query)
        for *parts, place in zip(*(each.split(heads) for each in (query, key, value, blocks, out)), strict=True):
            place.copy_(kernels.sparse_attention(parts[0], parts[1], parts[2], parts[3], tokens))
            pause()
        return out

    return dataclasses.replace(kernels, attention=attention, sparse_attention=sparse_attention)
