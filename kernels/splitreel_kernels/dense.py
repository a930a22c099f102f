"""Computes linear layers and feed-forward networks with the matmuls of torch's libraries."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from splitreel_kernels import torch_private
from splitreel_kernels.cpu import features
from splitreel_kernels.cpu.routines import gelu_tanh, matmul
from splitreel_kernels.interface import FeedForwardWeights, Quantizer
from splitreel_kernels.limits import CPU_TILE_ELEMENTS, CPU_TILE_ROWS, GPU_CHUNK


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = features.compute_dtype(x)
    out = matmul(x.reshape(-1, x.shape[-1]).to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return out.to(x.dtype).contiguous().view(*x.shape[:-1], -1)


def linear_each(xs: list[Tensor], weight: Tensor) -> list[Tensor]:
    """Multiplies each input separately, so that none affects another's rounding. The weight is cast only once."""
    weight = weight.to(features.compute_dtype(xs[0]))
    return [linear(x, weight) for x in xs]


def fp8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, quantize: Quantizer) -> Tensor:
    """Rounds each token to FP8 with its own scale, and multiplies it by an FP8 weight that has a scale a row."""
    rows, row_scales = quantize(x.reshape(-1, x.shape[-1]))
    if x.is_cuda:
        out = torch_private.scaled_mm(rows, weight.T, row_scales[:, None], scale[None], bias, x.dtype)
    else:
        out = matmul(rows.float(), weight.float(), None).mul_(row_scales[:, None]).mul_(scale)
        out = out if bias is None else out.add_(bias)
    return out.to(x.dtype).contiguous().view(*x.shape[:-1], -1)


def feed_forward(x: Tensor, weights: FeedForwardWeights, quantize: Quantizer | None = None) -> Tensor:
    """Maps [..., I] to [..., O], in chunks whose size depends only on the shapes. FP8 weights need `quantize`."""
    rows = x.flatten(0, -2)
    run = _plain_network(x, weights) if weights.up_scale is None else partial(_fp8_network, weights, quantize)
    chunks = math.ceil(len(rows) / CPU_TILE_ROWS if x.is_cpu else len(rows) * len(weights.up) / GPU_CHUNK)
    out = run(rows) if chunks == 1 else torch.cat([run(chunk) for chunk in rows.chunk(chunks)])
    return out.contiguous().view(*x.shape[:-1], -1)


def batched_feed_forward(x: Tensor, weights: FeedForwardWeights) -> Tensor:
    """Maps [S, N, I] to [S, N, O] with S sets of weights. It computes in x's dtype, and not in chunks."""
    up, up_bias, down, down_bias, gate, *_ = weights.apply(lambda tensor: tensor.to(x.dtype))

    def multiply(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return rows @ weight.mT if bias is None else torch.baddbmm(bias[:, None], rows, weight.mT)

    hidden = multiply(x, up, up_bias)
    return multiply(gelu_tanh(hidden) if gate is None else F.silu(x @ gate.mT, True).mul_(hidden), down, down_bias)


def _fp8_network(weights: Any, quantize: Any, rows: Tensor) -> Tensor:
    hidden = fp8_linear(rows, weights.up, weights.up_scale, weights.up_bias, quantize)
    if weights.gate is None:
        hidden = gelu_tanh(hidden)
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
            return torch_private.linear_gelu(rows, up, up_bias)
        hidden = matmul(rows, up[part], None if up_bias is None else up_bias[part])
        return gelu_tanh(hidden) if gate is None else F.silu(matmul(rows, gate[part], None), True).mul_(hidden)

    def run(rows: Tensor) -> Tensor:
        rows = rows.to(dtype)
        step = CPU_TILE_ELEMENTS // len(rows) if split_neurons else len(up)
        first, *others = (slice(start, start + step) for start in range(0, len(up), step))
        out = matmul(activate(rows, first), down[:, first], down_bias)
        for part in others:
            out.addmm_(activate(rows, part), down[:, part].T)
        return out.to(x.dtype)

    return run
