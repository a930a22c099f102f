"""Sorts choices by expert with a stable counting sort. The counts never leave the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit
def _matches(experts: tl.tensor, size: int, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Program (block, expert) looks for its expert among its block of choices."""
    choice = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    matches = tl.load(experts + choice, choice < size, -1) == tl.program_id(1)
    return choice, matches, tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["experts"])
def _count(counts: tl.tensor, experts: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    _, matches, cell = _matches(experts, size, BLOCK)
    tl.store(counts + cell, tl.sum(matches.to(tl.int32)))


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["experts"])
def _place(
    order: tl.tensor, bounds: tl.tensor, totals: tl.tensor, experts: tl.tensor, size: int, BLOCK: tl.constexpr
) -> None:
    choice, matches, cell = _matches(experts, size, BLOCK)
    end = tl.load(totals + cell)
    tl.store(order + end - tl.cumsum(matches.to(tl.int32), 0, reverse=True), choice, matches)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(bounds + tl.program_id(1) + 1, end)


def sort_choices(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns `order` and `bounds`, such that `order[bounds[e]:bounds[e + 1]]` lists expert e's positions in order.

    `experts` must be contiguous.
    """
    size = experts.numel()
    grid = (triton.cdiv(size, BLOCK), count)
    counts = experts.new_empty(grid[0] * count, dtype=torch.int32)
    order = experts.new_empty(size, dtype=torch.int32)
    bounds = experts.new_zeros(count + 1, dtype=torch.int32)
    _count[grid](counts, experts, size, BLOCK)
    _place[grid](order, bounds, counts.cumsum(0, dtype=torch.int32), experts, size, BLOCK)
    return order, bounds
