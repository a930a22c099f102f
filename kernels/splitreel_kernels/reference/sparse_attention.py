"""Computes block-sparse attention, one block of queries at a time."""

import torch
from torch import Tensor

from splitreel_kernels.attention import sdpa
from splitreel_kernels.limits import ATTENTION_BLOCK


def sparse_attention(query: Tensor, key: Tensor, value: Tensor, blocks: Tensor, tokens: int) -> Tensor:
    """Each block of queries attends to the blocks of keys that `blocks` [H, blocks, kept] lists for it.

    The other tensors are [H, blocks · ATTENTION_BLOCK, head width]. Rows from `tokens` on are padding and are masked.
    """
    heads, out = torch.arange(len(query), device=query.device)[:, None], torch.empty_like(query)
    key, value = (tensor.unflatten(1, (-1, ATTENTION_BLOCK)) for tensor in (key, value))
    real = torch.arange(query.shape[1], device=query.device).view(-1, ATTENTION_BLOCK) < tokens
    query_blocks, out_blocks = query.split(ATTENTION_BLOCK, 1), out.split(ATTENTION_BLOCK, 1)
    for queries, place, kept in zip(query_blocks, out_blocks, blocks.unbind(1), strict=True):
        keys, values = (tensor[heads, kept].flatten(1, 2)[:, :, None] for tensor in (key, value))
        place.copy_(sdpa(queries[:, :, None], keys, values, real[kept].view(len(query), 1, 1, -1))[:, :, 0])
    return out
