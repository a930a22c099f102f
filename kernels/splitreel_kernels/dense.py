"""Dense matrix work. A GPU's own libraries are best at it; on a CPU it pays to pick the routine."""

import torch
import torch.nn.functional as F
from torch import Tensor

from splitreel_kernels.interface import FeedForwardWeights

HAS_ONEDNN = torch.backends.mkldnn.is_available()
# Without bfloat16 instructions torch's matmul is 8 times slower than in float32, and its convolution 600 times.
NATIVE_BFLOAT16 = HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
# MKL, torch's default, leaves AVX-512 unused on AMD processors. With AVX2 alone it is the faster of the two.
ONEDNN_LINEAR = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
ONEDNN_MIN_PRODUCTS = 2**26  # below this, building a primitive for a new shape costs more than it saves

# Elements of a hidden activation that exist at once. glibc recycles blocks under 32 MiB and maps larger ones
# afresh, at a page fault for every 4 KiB.
CPU_CHUNK = 2**23 - 2**16
GPU_CHUNK = 2**29
CPU_CACHE_PIECE = 2**18


def compute_dtype(x: Tensor) -> torch.dtype:
    """Products of bfloat16 numbers are exact in float32 and are summed in it anyway, so widening is lossless."""
    return torch.float32 if x.is_cpu and not (x.dtype == torch.bfloat16 and NATIVE_BFLOAT16) else x.dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = compute_dtype(x)
    operands = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    large = x.numel() * len(weight) >= ONEDNN_MIN_PRODUCTS
    if ONEDNN_LINEAR and large and x.is_cpu and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "").to(x.dtype)
    return F.linear(*operands).to(x.dtype)


def gelu_tanh(x: Tensor) -> Tensor:
    """May overwrite x, which is contiguous."""
    if not x.is_cpu or x.dtype != torch.float32 or x.requires_grad:
        return F.gelu(x, approximate="tanh")
    # The same function as x · sigmoid(x · (a + b·x²)). torch's sigmoid is several times faster than its tanh.
    a = torch.tensor(2 * (2 / torch.pi) ** 0.5)
    for piece in x.view(-1).split(CPU_CACHE_PIECE):
        piece.mul_(torch.addcmul(a, piece, piece, value=0.044715 * 2 * (2 / torch.pi) ** 0.5).mul_(piece).sigmoid_())
    return x


def feed_forward(x: Tensor, weights: FeedForwardWeights) -> Tensor:
    """[..., I] → [..., O], in token chunks whose size depends on the shapes alone."""
    dtype = compute_dtype(x)
    up, up_bias, down, down_bias, gate = weights.apply(lambda tensor: tensor.to(dtype))

    def run(rows: Tensor) -> Tensor:
        hidden = linear(rows, up, up_bias)
        hidden = gelu_tanh(hidden) if gate is None else F.silu(linear(rows, gate), inplace=True).mul_(hidden)
        return linear(hidden, down, down_bias).to(x.dtype)

    rows = x.flatten(0, -2).to(dtype)
    chunks = -(-len(rows) * len(up) // (CPU_CHUNK if x.is_cpu else GPU_CHUNK))
    out = run(rows) if chunks == 1 else torch.cat([run(chunk) for chunk in rows.chunk(chunks)])
    return out.unflatten(0, x.shape[:-1])


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Channels-last frames [F, H, W, C] through a 2-D or 3-D weight, with `padding` in space and none in time."""
    dtype = compute_dtype(x)
    spatial = weight.dim() - 2
    pads, ones = (0, padding, padding)[-spatial:], (1,) * spatial
    batch = (x if spatial == 2 else x[None]).to(dtype).movedim(-1, 1)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if x.is_cpu and HAS_ONEDNN:  # left to itself, torch sends narrow layers down a path that is 5 times slower
        out = torch.mkldnn_convolution(batch, weight, bias, pads, ones, ones, 1)
    else:
        out = torch.convolution(batch, weight, bias, ones, pads, ones, False, (0,) * spatial, 1)
    return out.movedim(1, -1).flatten(0, -4).to(x.dtype)
