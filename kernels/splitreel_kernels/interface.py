"""Defines the operations that a set of kernels offers.

Shapes are written with these letters, here and in the engine: B guidance branches, T tokens of one branch, N = B·T, D
channels, E experts, K choices of a token, S slots, and I, W, O for a feed-forward network's input, hidden and output
widths.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

DROPPED = -1
FP8, FP8_MAX, SMALLEST_SCALE = torch.float8_e4m3fn, 448.0, 1e-12


class FeedForwardWeights(NamedTuple):
    """Holds the weights of down(gelu_tanh(up(x))) or, with `gate`, of down(silu(gate(x)) · up(x)).

    A pool of experts has the same tensors with a leading axis of S slots. FP8 matrices have a scale for each output.
    """

    up: Tensor  # [W, I]
    up_bias: Tensor | None  # [W]
    down: Tensor  # [O, W]
    down_bias: Tensor | None  # [O]
    gate: Tensor | None = None  # [W, I]
    up_scale: Tensor | None = None
    down_scale: Tensor | None = None
    gate_scale: Tensor | None = None

    def apply(self, change: Callable[[Tensor], Tensor]) -> "FeedForwardWeights":
        changed: list[Any] = [None if tensor is None else change(tensor) for tensor in self]
        return FeedForwardWeights(*changed)


class Choices(NamedTuple):
    """Holds the experts that the router chose for each token, and the weights of their outputs."""

    experts: Tensor  # [N, K] int64: distinct experts in each row, or DROPPED
    weights: Tensor  # [N, K] float32


Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Kernels:
    """Holds one implementation of each operation. The docstrings in `reference/` define the operations."""

    name: str
    norm_modulate: Callable[..., Tensor]
    gate_residual: Callable[..., Tensor]
    rms_norm_rope: Callable[..., Tensor]
    top_experts: Callable[[Tensor, int, int, int], Tensor]
    add_experts: Callable[[Tensor, Tensor, Choices, FeedForwardWeights, Tensor], None]
    quantize_rows: Quantizer
    sparse_attention: Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]
    attention: Callable[[Tensor, Tensor, Tensor], Tensor]  # This one always comes from a library.
    attention_name: str = "SDPA"
