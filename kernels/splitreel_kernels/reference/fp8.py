"""Rounds rows to FP8. A row is a token's channels, or the weights of one output."""

import torch
from torch import Tensor

from splitreel_kernels.interface import FP8, FP8_MAX, SMALLEST_SCALE


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns FP8 values [..., D] and float32 scales [...] whose product is near x. A row's largest is FP8_MAX."""
    scales = (torch.linalg.vector_norm(x, torch.inf, -1).float() / FP8_MAX).clamp_min(SMALLEST_SCALE)
    return (x / scales[..., None]).to(FP8), scales
