"""Convolves channels-last frames [F, H, W, C]."""

from functools import partial

from torch import Tensor

from splitreel_kernels import torch_private
from splitreel_kernels.cpu import features, winograd


def convolve(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """Applies a 2-D or 3-D convolution, with `padding` in space and none in time."""
    operands = [tensor.to(features.compute_dtype(x)) for tensor in (x, weight, bias)]
    direct = partial(_direct, padding)
    if padding == 1 and winograd.is_faster(*operands[:2]):
        return winograd.convolve(direct, *operands).to(x.dtype)
    return direct(*operands).to(x.dtype)


def _direct(padding: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    axes = weight.dim() - 2
    batch = (x if axes == 2 else x[None]).movedim(-1, 1)
    onednn = x.is_cpu and features.HAS_ONEDNN
    routine = torch_private.onednn_convolution if onednn else torch_private.convolution_without_tf32
    return routine(batch, weight, bias, (0, padding, padding)[-axes:]).movedim(1, -1).flatten(0, -4)
