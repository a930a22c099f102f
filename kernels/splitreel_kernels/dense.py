"""Linear layers. A GPU's own libraries are best at them; on a CPU it pays to pick the routine."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from splitreel_kernels.cpu import features
from splitreel_kernels.interface import FeedForwardWeights, Quantizer
from splitreel_kernels.limits import CPU_TILE_ELEMENTS, CPU_TILE_ROWS, GPU_CHUNK

CACHE_PIECE = 2**18  # elements that stay in a core's cache through several passes
# For few rows that fill whole vectors, MKL is up to 40% faster with the weights as its left operand.
FEW_ROWS, VECTOR_ROWS = 400, 8
ONEDNN_MIN_PRODUCTS = 2**26  # below this, building a primitive for a new shape costs more than it saves
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def _matmul(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[N, I] → [N, O], all in one dtype. The result may lie transposed in memory."""
    tuned = rows.is_cpu and not torch.is_grad_enabled()
    if tuned and features.ONEDNN_LINEAR and len(rows) * weight.numel() >= ONEDNN_MIN_PRODUCTS:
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
    dtype = features.compute_dtype(x)
    out = _matmul(x.reshape(-1, x.shape[-1]).to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return out.to(x.dtype).contiguous().view(*x.shape[:-1], -1)


def linear_each(xs: list[Tensor], weight: Tensor) -> list[Tensor]:
    """Multiplies each input by itself, so that none affects another's rounding. The weight is widened only once."""
    weight = weight.to(features.compute_dtype(xs[0]))
    return [linear(x, weight) for x in xs]


def fp8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, quantize: Quantizer) -> Tensor:
    """Each token is rounded to FP8 with its own scale, as each of the weight's rows has been."""
    rows, row_scales = quantize(x.reshape(-1, x.shape[-1]))
    if x.is_cuda:
        out = torch._scaled_mm(rows, weight.T, row_scales[:, None], scale[None], bias, out_dtype=x.dtype)
    else:
        out = _matmul(rows.float(), weight.float(), None).mul_(row_scales[:, None]).mul_(scale)
        out = out if bias is None else out.add_(bias)
    return out.to(x.dtype).contiguous().view(*x.shape[:-1], -1)


def feed_forward(x: Tensor, weights: FeedForwardWeights, quantize: Quantizer | None = None) -> Tensor:
    """[..., I] → [..., O], in tiles whose size depends on the shapes alone. FP8 weights need `quantize`."""
    rows = x.flatten(0, -2)
    run = _plain_network(x, weights) if weights.up_scale is None else partial(_fp8_network, weights, quantize)
    chunks = math.ceil(len(rows) / CPU_TILE_ROWS if x.is_cpu else len(rows) * len(weights.up) / GPU_CHUNK)
    out = run(rows) if chunks == 1 else torch.cat([run(chunk) for chunk in rows.chunk(chunks)])
    return out.contiguous().view(*x.shape[:-1], -1)


def feed_forward_each(x: Tensor, weights: FeedForwardWeights) -> Tensor:
    """[S, N, I] → [S, N, O], each of the S with its own weights, whole and in x's dtype."""
    up, up_bias, down, down_bias, gate, *_ = weights.apply(lambda tensor: tensor.to(x.dtype))

    def multiply(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return rows @ weight.mT if bias is None else torch.baddbmm(bias[:, None], rows, weight.mT)

    hidden = multiply(x, up, up_bias)
    return multiply(_gelu_tanh(hidden) if gate is None else F.silu(x @ gate.mT, True).mul_(hidden), down, down_bias)


def _fp8_network(weights: Any, quantize: Any, rows: Tensor) -> Tensor:
    hidden = fp8_linear(rows, weights.up, weights.up_scale, weights.up_bias, quantize)
    if weights.gate is None:
        hidden = _gelu_tanh(hidden)
    else:
        hidden.mul_(F.silu(fp8_linear(rows, weights.gate, weights.gate_scale, None, quantize), inplace=True))
    return fp8_linear(hidden, weights.down, weights.down_scale, weights.down_bias, quantize)


def _plain_network(x: Tensor, weights: FeedForwardWeights) -> Callable[[Tensor], Tensor]:
    dtype = features.compute_dtype(x)
    up, up_bias, down, down_bias, gate, *_ = weights.apply(lambda tensor: tensor.to(dtype))
    # Splitting the neurons adds up partial results, which in bfloat16 would round each of them.
    split_neurons = x.is_cpu and dtype == torch.float32 and not features.ONEDNN_LINEAR

    def activate(rows: Tensor, part: slice) -> Tensor:
        if rows.is_cuda and gate is None and up_bias is not None and not torch.is_grad_enabled():
            return torch._addmm_activation(up_bias, rows, up.T, use_gelu=True)  # cuBLASLt's epilogue is the tanh form
        hidden = _matmul(rows, up[part], None if up_bias is None else up_bias[part])
        return _gelu_tanh(hidden) if gate is None else F.silu(_matmul(rows, gate[part], None), True).mul_(hidden)

    def run(rows: Tensor) -> Tensor:
        rows = rows.to(dtype)
        step = CPU_TILE_ELEMENTS // len(rows) if split_neurons else len(up)
        first, *others = (slice(start, start + step) for start in range(0, len(up), step))
        out = _matmul(activate(rows, first), down[:, first], down_bias)
        for part in others:
            out.addmm_(activate(rows, part), down[:, part].T)
        return out.to(x.dtype)

    return run
