"""Computes block-sparse attention with FlashAttention's online softmax, over each block's list of key blocks."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitreel_kernels.limits import ATTENTION_BLOCK
from splitreel_kernels.triton.tiles import capability_of


@triton.jit(do_not_specialize=["tokens", "block_count", "kept"])
def _sparse_attention(
    out: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor, blocks: tl.tensor,
    scale: float, tokens: int, block_count: int, kept: int,
    D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes QUERIES rows of one block of one head, reading KEYS rows of its listed blocks at a time."""
    head_start = tl.program_id(1).to(tl.int64) * block_count
    channel = tl.arange(0, WIDTH)[None, :]
    own = (head_start * BLOCK + tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]) * D + channel
    queries = tl.load(query + own, channel < D, 0.0)
    listed = blocks + (head_start + tl.program_id(0) * QUERIES // BLOCK) * kept
    key += head_start * BLOCK * D
    value += head_start * BLOCK * D

    highest = tl.full((QUERIES,), -1e30, tl.float32)  # finite, since a run of keys may be all padding
    total = tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, WIDTH), tl.float32)
    runs: tl.constexpr = BLOCK // KEYS
    for run in range(kept * runs):
        row = tl.load(listed + run // runs) * BLOCK + run % runs * KEYS + tl.arange(0, KEYS)
        keys = tl.load(key + row[:, None] * D + channel, channel < D, 0.0)
        logits = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        logits = tl.where(row[None, :] < tokens, logits, float("-inf"))
        higher = tl.maximum(highest, tl.max(logits, 1))
        weights, rescale = tl.exp2(logits - higher[:, None]), tl.exp2(highest - higher)
        values = tl.load(value + row[:, None] * D + channel, channel < D, 0.0)
        result = tl.dot(weights.to(values.dtype), values, result * rescale[:, None], input_precision="ieee")
        total, highest = total * rescale + tl.sum(weights, 1), higher
    tl.store(out + own, result / total[:, None], channel < D)


def sparse_attention(query: Tensor, key: Tensor, value: Tensor, blocks: Tensor, tokens: int) -> Tensor:
    query, key, value = (tensor.contiguous() for tensor in (query, key, value))
    (heads, rows, width), out = query.shape, torch.empty_like(query)
    queries, keys, warps = (32, 32, 4) if query.dtype == torch.float32 else (128, 64, 8)
    _, count, kept = blocks.shape
    if triton.knobs.runtime.interpret:  # In Triton 3.6, which torch 2.11 ships, it needs a constant loop bound.
        kept = tl.constexpr(kept)
    _sparse_attention[rows // queries, heads](
        out, query, key, value, blocks.int().contiguous(), math.log2(math.e) / math.sqrt(width), tokens, count, kept,
        D=width, WIDTH=max(16, triton.next_power_of_2(width)), BLOCK=ATTENTION_BLOCK, QUERIES=queries, KEYS=keys,
        num_warps=warps, num_stages=3 if capability_of(query) == 9 else 2,
    )  # fmt: skip
    return out
