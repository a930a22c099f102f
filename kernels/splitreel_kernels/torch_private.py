"""Holds every call to a private function of torch. Each docstring says why no public function will do.

A release of torch may change any of these, so pyproject.toml has an upper bound on its version.
"""

import torch
from torch import Tensor


def scaled_mm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Multiplies FP8 matrices on a GPU. The public `F.scaled_mm` calls a newer operator, which we have not checked."""
    return torch._scaled_mm(a, b, a_scale, b_scale, bias, out_dtype=dtype)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Applies tanh-GELU inside cuBLASLt's matmul. The public functions would take a second pass over the result."""
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


def convolution_without_tf32(x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...]) -> Tensor:
    """Convolves in full precision. The public call rounds float32 to TF32 unless a process-wide flag forbids it."""
    ones, zeros = (1,) * len(padding), (0,) * len(padding)
    cudnn = {"benchmark": False, "deterministic": True, "cudnn_enabled": True, "allow_tf32": False}
    return torch.ops.aten._convolution(x, weight, bias, ones, padding, ones, False, zeros, 1, **cudnn)


def onednn_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...]) -> Tensor:
    """Convolves with oneDNN. The public call sends narrow layers to a routine that is five times slower."""
    ones = (1,) * len(padding)
    return torch.mkldnn_convolution(x, weight, bias, padding, ones, ones, 1)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies with oneDNN. For float32, the public call uses MKL."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def onednn_supports_bfloat16() -> bool:
    """Asks the question by which torch itself decides whether a bfloat16 operation goes to oneDNN."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()
