"""Picks each token's experts, in one read of its scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAM_ELEMENTS = 2048


@triton.jit
def _first_highest(values: tl.tensor, index: tl.tensor, NONE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns each row's highest value, and the lowest index that has it."""
    highest = tl.max(values, 1)[:, None]
    return highest, tl.min(tl.where(values == highest, index, NONE), 1)[:, None]


@triton.jit(do_not_specialize=["count"])
def _top_experts(
    out: tl.tensor, scores: tl.tensor, count: int,
    E: tl.constexpr, K: tl.constexpr, BANDS: tl.constexpr, KEPT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    excluded: tl.constexpr = float("-inf")
    values = tl.load(scores + row * E + expert, (row < count) & (expert < E), excluded)
    values = tl.where(values == values, values, -1e30)  # NaN fails the job later. Here it must give a valid index.
    if KEPT < BANDS:
        band = expert // (E // BANDS)
        ranking = tl.full((ROWS, BLOCK), excluded, tl.float32)
        for each in range(BANDS):
            own = tl.where(band == each, values, excluded)
            best, at = _first_highest(own, expert, BLOCK)
            ranking = tl.where(band == each, best + tl.max(tl.where(expert == at, excluded, own), 1)[:, None], ranking)
        for _ in range(KEPT):
            ranking = tl.where(band == _first_highest(ranking, band, BLOCK)[1], excluded, ranking)
        values = tl.where(ranking == excluded, values, excluded)
    for k in range(K):
        chosen = _first_highest(values, expert, BLOCK)[1]
        tl.store(out + row * K + k, chosen, row < count)
        values = tl.where(expert == chosen, excluded, values)


def top_experts(values: Tensor, k: int, bands: int, bands_kept: int) -> Tensor:
    count, experts = values.shape[:-1].numel(), values.shape[-1]
    out, block = values.new_empty(*values.shape[:-1], k, dtype=torch.int64), triton.next_power_of_2(experts)
    rows = max(1, PROGRAM_ELEMENTS // block)
    _top_experts[(triton.cdiv(count, rows),)](
        out, values.contiguous(), count, experts, k, bands, bands_kept, rows, block
    )
    return out
