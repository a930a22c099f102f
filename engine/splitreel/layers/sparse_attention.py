"""Attends only to the blocks of keys that matter most, which each call chooses from its own queries and keys."""

import math

import torch
from torch import Tensor

from splitreel_kernels.interface import Kernels
from splitreel_kernels.limits import ATTENTION_BLOCK


def morton_order(positions: Tensor) -> Tensor:
    """Orders positions [T, 3] along a Z-curve, on which consecutive tokens form a compact piece of the video."""
    bits = torch.arange(16)[:, None]
    codes = (positions.long()[:, None] >> bits & 1) << (3 * bits + torch.tensor([2, 1, 0]))
    return codes.sum((1, 2)).argsort()


class SparseAttention:
    """Block-sparse attention over video tokens, which may be followed by text tokens.

    Every query sees the text. A block of text queries chooses its keys as any other block does.
    """

    def __init__(self, positions: Tensor, density: float, kernels: Kernels, device: torch.device) -> None:
        self._video, self._density, self._kernels = morton_order(positions).to(device), density, kernels

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each tensor is [B, tokens, heads, head width]."""
        (branches, tokens, heads, _), video = query.shape, len(self._video)
        order = torch.cat([self._video, torch.arange(video, tokens, device=query.device)])
        padded = torch.cat([order, order[-1:].expand(-tokens % ATTENTION_BLOCK)])
        query, key, value = (
            tensor.transpose(1, 2).index_select(2, padded).flatten(0, 1) for tensor in (query, key, value)
        )
        attended = self._kernels.sparse_attention(query, key, value, self.choose(query, key, tokens), tokens)
        del query, key, value
        places = torch.empty_like(order).scatter_(0, order, torch.arange(tokens, device=order.device))
        return attended.unflatten(0, (branches, heads)).transpose(1, 2).index_select(1, places)

    def choose(self, query: Tensor, key: Tensor, tokens: int) -> Tensor:
        """Returns [H, blocks, kept]. A block keeps itself, the text, and the best matches by mean query and key."""
        means = [tensor.unflatten(1, (-1, ATTENTION_BLOCK)).mean(2, dtype=torch.float32) for tensor in (query, key)]
        scores, count = means[0] @ means[1].mT, means[0].shape[1]
        text = count - len(self._video) // ATTENTION_BLOCK if tokens > len(self._video) else 0
        scores.diagonal(dim1=1, dim2=2).fill_(math.inf)
        scores[..., count - text :] = math.inf
        kept = min(count, math.ceil(self._density * (count - text)) + text)
        return scores.topk(kept, sorted=False).indices.sort().values
