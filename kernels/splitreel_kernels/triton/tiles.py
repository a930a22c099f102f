"""Picks a matmul's tile sizes from the GPU, the dtype and the widths, so that no request waits for autotuning."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor


class Tile(NamedTuple):
    """Describes the part of a matmul that one program computes, and how that program is launched."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


HOPPER_TILE = Tile(128, 256, 64, warps=8, stages=4)  # 192 KiB of shared memory
SMALL_TILE = Tile(128, 128, 64, warps=8, stages=3)  # fits the 99 KiB of Ampere and Ada cards
FLOAT32_TILE = Tile(64, 64, 32, warps=4, stages=2)
MAX_PADDING = 1.06  # The largest ratio of computed to useful columns at which a wide tile is still worthwhile.


def capability_of(tensor: Tensor) -> int:
    return torch.cuda.get_device_capability(tensor.device)[0] if tensor.is_cuda else 9


def pick_tile(weight: Tensor, gated: bool) -> Tile:
    """Returns the tile for a pool of weights [slots, outputs, inputs]."""
    _, outputs, inputs = weight.shape
    tile = FLOAT32_TILE if weight.dtype == torch.float32 else HOPPER_TILE if capability_of(weight) == 9 else SMALL_TILE
    columns = tile.columns // 2 if gated else tile.columns  # two accumulators share the registers
    if columns > 128 and triton.cdiv(outputs, columns) * columns > MAX_PADDING * outputs:
        columns //= 2
    depth = tile.depth * 2 if weight.element_size() == 1 else tile.depth  # FP8 fits twice as much in a stage.
    stages = max(1, min(tile.stages, triton.cdiv(inputs, depth)))
    return tile._replace(columns=min(columns, max(16, triton.next_power_of_2(outputs))), depth=depth, stages=stages)
