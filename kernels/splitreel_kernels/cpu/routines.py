"""Picks the matmul and GELU routines that are fastest on a CPU. A GPU, and training, get torch's usual ones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from splitreel_kernels.cpu import features
from splitreel_kernels.torch_private import onednn_linear

CACHED_ELEMENTS = 2**18  # This many stay in a core's cache through several passes.
# For a few rows that fill whole vectors, MKL is up to 40% faster with the weights as its left operand.
FEW_ROWS, VECTOR_ROWS = 400, 8
ONEDNN_MIN_PRODUCTS = 2**26  # Below this, building a oneDNN primitive for a new shape costs more than it saves.
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def matmul(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Maps [N, I] to [N, O]. All tensors have one dtype. The result may be transposed in memory."""
    cpu_inference = rows.is_cpu and not torch.is_grad_enabled()
    if cpu_inference and features.ONEDNN_LINEAR and len(rows) * weight.numel() >= ONEDNN_MIN_PRODUCTS:
        return onednn_linear(rows, weight, bias)
    if cpu_inference and len(rows) < FEW_ROWS and len(rows) % VECTOR_ROWS == 0:
        return (weight @ rows.T if bias is None else torch.addmm(bias[:, None], weight, rows.T)).T
    return F.linear(rows, weight, bias)


def gelu_tanh(x: Tensor) -> Tensor:
    """Applies GELU's tanh approximation. It may overwrite x, which must have no gaps in memory."""
    if not x.is_cpu or x.dtype != torch.float32 or x.requires_grad:
        return F.gelu(x, approximate="tanh")
    # This uses 1 + tanh(z) = 2 · sigmoid(2z), because torch's sigmoid is several times faster than its tanh.
    slope = torch.tensor(GELU_SLOPE)
    for piece in x.as_strided((x.numel(),), (1,)).split(CACHED_ELEMENTS):
        piece.mul_(torch.addcmul(slope, piece, piece, value=0.044715 * GELU_SLOPE).mul_(piece).sigmoid_())
    return x
