"""Linear layers. A GPU's own libraries are best at them; on a CPU it pays to pick the routine."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from splitreel_kernels import cpu
from splitreel_kernels.interface import FeedForwardWeights
from splitreel_kernels.limits import CPU_TILE_ELEMENTS, CPU_TILE_ROWS, GPU_CHUNK

CACHE_PIECE = 2**18  # elements that stay in a core's cache through several passes
# For few rows that fill whole vectors, MKL is up to 40% faster with the weights as its left operand.
FEW_ROWS, VECTOR_ROWS = 400, 8
ONEDNN_MIN_PRODUCTS = 2**26  # below this, building a primitive for a new shape costs more than it saves
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def _matmul(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[N, I] → [N, O], all in one dtype. The result may lie transposed in memory."""
    tuned = rows.is_cpu and not torch.is_grad_enabled()
    if tuned and cpu.ONEDNN_LINEAR and len(rows) * weight.numel() >= ONEDNN_MIN_PRODUCTS:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    if tuned and len(rows) < FEW_ROWS and len(rows) % VECTOR_ROWS == 0:
        return (weight @ rows.T if bias is None else torch.addmm(bias[:, None], weight, rows.T)).T
    return F.linear(rows, weight, bias)


def _gelu_tanh(x: Tensor) -> Tensor:
    """May overwrite x, which has no gaps in memory."""
    if not x.is_cpu or x.dtype != torch.float32 or x.requires_grad:
        return F.gelu(x, approximate="tanh")
    # The same function through 1 + tanh(z) = 2 · sigmoid(2z): torch's sigmoid is several times faster than its tanh.
    slope = torch.tensor(GELU_SLOPE)
    for piece in x.as_strided((x.numel(),), (1,)).split(CACHE_PIECE):
        piece.mul_(torch.addcmul(slope, piece, piece, value=0.044715 * GELU_SLOPE).mul_(piece).sigmoid_())
    return x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = cpu.compute_dtype(x)
    out = _matmul(x.reshape(-1, x.shape[-1]).to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return out.to(x.dtype).contiguous().view(*x.shape[:-1], -1)


def feed_forward(x: Tensor, weights: FeedForwardWeights) -> Tensor:
    """[..., I] → [..., O], in tiles whose size depends on the shapes alone."""
    dtype = cpu.compute_dtype(x)
    up, up_bias, down, down_bias, gate = weights.apply(lambda tensor: tensor.to(dtype))
    # Splitting the neurons adds up partial results, which in bfloat16 would round each of them.
    split_neurons = x.is_cpu and dtype == torch.float32 and not cpu.ONEDNN_LINEAR

    def activate(rows: Tensor, part: slice) -> Tensor:
        hidden = _matmul(rows, up[part], None if up_bias is None else up_bias[part])
        return _gelu_tanh(hidden) if gate is None else F.silu(_matmul(rows, gate[part], None), True).mul_(hidden)

    def run(rows: Tensor) -> Tensor:
        step = CPU_TILE_ELEMENTS // len(rows) if split_neurons else len(up)
        first, *others = (slice(start, start + step) for start in range(0, len(up), step))
        out = _matmul(activate(rows, first), down[:, first], down_bias)
        for part in others:
            out.addmm_(activate(rows, part), down[:, part].T)
        return out.to(x.dtype)

    rows = x.flatten(0, -2).to(dtype)
    chunks = math.ceil(len(rows) / CPU_TILE_ROWS if x.is_cpu else len(rows) * len(up) / GPU_CHUNK)
    out = run(rows) if chunks == 1 else torch.cat([run(chunk) for chunk in rows.chunk(chunks)])
    return out.contiguous().view(*x.shape[:-1], -1)
