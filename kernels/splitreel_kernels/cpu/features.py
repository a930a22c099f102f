"""Detects which routines and dtypes are fast on this CPU."""

import torch
from torch import Tensor

from splitreel_kernels.torch_private import onednn_supports_bfloat16

HAS_ONEDNN = torch.backends.mkldnn.is_available()
# Without bfloat16 instructions torch's matmul is 8 times slower than in float32, and its convolution 600 times.
NATIVE_BFLOAT16 = HAS_ONEDNN and onednn_supports_bfloat16()
# MKL, torch's default, leaves AVX-512 unused on AMD processors. With AVX2 alone it is the faster of the two.
ONEDNN_LINEAR = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"


def compute_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype to multiply x in. Using float32 for bfloat16 is lossless, as sums are in float32 anyway."""
    return torch.float32 if x.is_cpu and not (x.dtype == torch.bfloat16 and NATIVE_BFLOAT16) else x.dtype
