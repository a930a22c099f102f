"""Compares kernels with the reference kernels while they do real work."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from splitreel_kernels.dense import fp8_linear
from splitreel_kernels.interface import Choices, FeedForwardWeights, Kernels
from splitreel_kernels.reference import TORCH

# The largest relative L2 error that any row may have.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.int64: 0}
FP8_TOLERANCE = 0.12
FP8_ROWS = 300  # With this many, the library picks the kernel that a video gets, and its last tile is partial.


class KernelMismatch(RuntimeError):
    """A kernel's result differs from its reference's by more than rounding explains."""


def _compare(name: str, result: Tensor, expected: Tensor, tolerance: float) -> None:
    sizes = expected.float().norm(dim=-1)
    error = ((result.float() - expected.float()).norm(dim=-1) / sizes.clamp_min(sizes.mean() + 1e-30)).max().item()
    if not error <= tolerance and expected.isfinite().all():
        raise KernelMismatch(f"the kernel {name} differs from its torch reference by {error:.2g} in {expected.dtype}")


def checked(kernels: Kernels) -> Kernels:
    """Wraps kernels so that every call also runs the reference, and raises KernelMismatch if the two differ."""

    def compared(name: str) -> Callable[..., Tensor]:
        def run(*args: Any) -> Tensor:
            result: Tensor = getattr(kernels, name)(*args)
            _compare(name, result, expected := getattr(TORCH, name)(*args), TOLERANCE[expected.dtype])
            return result

        return run

    def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
        values, scales = kernels.quantize_rows(x)
        _compare("quantize_rows", values.float() * scales[..., None], x, FP8_TOLERANCE)
        return values, scales

    def add_experts(out: Tensor, x: Tensor, choices: Choices, pool: FeedForwardWeights, slots: Tensor) -> None:
        before, expected = out.clone(), torch.zeros_like(out)
        TORCH.add_experts(expected, x, choices, pool, slots)
        # Both start from zero, because a shared expert's large output would hide a fault.
        kernels.add_experts(out.zero_(), x, choices, pool, slots)
        _compare("add_experts", out, expected, TOLERANCE[x.dtype] if pool.up_scale is None else FP8_TOLERANCE)
        out.add_(before)

    plain = ("norm_modulate", "gate_residual", "rms_norm_rope", "top_experts", "attention", "sparse_attention")
    wrapped: dict[str, Any] = {name: compared(name) for name in plain}
    return dataclasses.replace(kernels, **wrapped, quantize_rows=quantize_rows, add_experts=add_experts)


def check_fp8_linear(outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> None:
    """Compares the library's FP8 matmul, with and without a bias, to a float32 product of the same numbers."""
    generator = torch.Generator(device).manual_seed(0)
    x, matrix = (
        torch.randn(rows, inputs, generator=generator, dtype=dtype, device=device) for rows in (FP8_ROWS, outputs)
    )
    (rows, row_scales), (weight, scale) = TORCH.quantize_rows(x), TORCH.quantize_rows(matrix)
    expected = (rows.float() @ weight.float().T) * row_scales[:, None] * scale
    for bias in (None, expected[0].to(dtype)):
        result = fp8_linear(x, weight, scale, bias, TORCH.quantize_rows)
        _compare("fp8_linear", result, expected if bias is None else expected + bias, TOLERANCE[dtype])
