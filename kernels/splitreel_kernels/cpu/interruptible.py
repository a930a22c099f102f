"""Computes attention in slices. On a CPU, one call can take minutes, and a cancellation must not wait for it."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from splitreel_kernels.interface import Kernels

SLICE_PRODUCTS = 2**34  # about half a second on two cores
QUERY_ALIGNMENT = 768  # from this many queries on, torch's CPU kernel uses its largest blocks


def interruptible(kernels: Kernels, pause: Callable[[], None]) -> Kernels:
    """Wraps kernels so that they call `pause` between the slices of a large attention. Shapes decide the slices."""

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
        for start in range(0, len(query), heads):
            part = slice(start, start + heads)
            out[part] = kernels.sparse_attention(query[part], key[part], value[part], blocks[part], tokens)
            pause()
        return out

    return dataclasses.replace(kernels, attention=attention, sparse_attention=sparse_attention)
