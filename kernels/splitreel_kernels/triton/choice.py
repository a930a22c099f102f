"""Picking each token's experts, in one read of its scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAM_ELEMENTS = 2048


@triton.jit
def _first_highest(values: tl.tensor, index: tl.tensor, NONE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each row's highest value, and the lowest index that has it."""
    highest = tl.max(values, 1)[:, None]
    return highest, tl.min(tl.where(values == highest, index, NONE), 1)[:, None]


@triton.jit(do_not_specialize=["count"])
def _top_experts(
    out: tl.tensor, scores: tl.tensor, count: int,
    E: tl.constexpr, K: tl.constexpr, BANDS: tl.constexpr, KEPT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    out_of_play: tl.constexpr = float("-inf")
    values = tl.load(scores + row * E + expert, (row < count) & (expert < E), out_of_play)
    values = tl.where(values == values, values, -1e30)  # NaN fails the job later, and must not pick a wild index now
    if KEPT < BANDS:
        band = expert // (E // BANDS)
        merit = tl.full((ROWS, BLOCK), out_of_play, tl.float32)
        for each in range(BANDS):
            own = tl.where(band == each, values, out_of_play)
            best, at = _first_highest(own, expert, BLOCK)
            merit = tl.where(band == each, best + tl.max(tl.where(expert == at, out_of_play, own), 1)[:, None], merit)
        for _ in range(KEPT):
            merit = tl.where(band == _first_highest(merit, band, BLOCK)[1], out_of_play, merit)
        values = tl.where(merit == out_of_play, values, out_of_play)
    for k in range(K):
        chosen = _first_highest(values, expert, BLOCK)[1]
        tl.store(out + row * K + k, chosen, row < count)
        values = tl.where(expert == chosen, out_of_play, values)


def top_experts(values: Tensor, k: int, bands: int, bands_kept: int) -> Tensor:
    count, experts = values.shape[:-1].numel(), values.shape[-1]
    out, block = values.new_empty(*values.shape[:-1], k, dtype=torch.int64), triton.next_power_of_2(experts)
    rows = max(1, PROGRAM_ELEMENTS // block)
    _top_experts[(triton.cdiv(count, rows),)](
        out, values.contiguous(), count, experts, k, bands, bands_kept, rows, block
    )
    return out
