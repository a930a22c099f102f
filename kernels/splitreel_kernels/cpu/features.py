"""What a CPU is good and bad at."""

import torch
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available()
# Without bfloat16 instructions torch's matmul is 8 times slower than in float32, and its convolution 600 times.
NATIVE_BFLOAT16 = HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
# MKL, torch's default, leaves AVX-512 unused on AMD processors. With AVX2 alone it is the faster of the two.
ONEDNN_LINEAR = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"


def compute_dtype(x: Tensor) -> torch.dtype:
    """Products of bfloat16 numbers are exact in float32 and are summed in it anyway, so widening is lossless."""
    return torch.float32 if x.is_cpu and not (x.dtype == torch.bfloat16 and NATIVE_BFLOAT16) else x.dtype
