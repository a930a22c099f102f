"""Compare a set of kernels with the twins while they do real work."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from splitreel_kernels.interface import Kernels
from splitreel_kernels.twins import TORCH

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # relative L2 of the worst row


class KernelMismatch(RuntimeError):
    pass


def _compare(name: str, result: Tensor, expected: Tensor) -> None:
    sizes = expected.float().norm(dim=-1)
    error = ((result.float() - expected.float()).norm(dim=-1) / sizes.clamp_min(sizes.mean() + 1e-30)).max().item()
    if not error <= TOLERANCE[expected.dtype] and expected.isfinite().all():
        raise KernelMismatch(f"the kernel {name} differs from its torch twin by {error:.2g} in {expected.dtype}")


def checked(kernels: Kernels) -> Kernels:
    """Kernels that also run the twin on every call, and raise KernelMismatch where the two differ."""

    def both(name: str) -> Callable[..., Tensor]:
        def run(*args: Any) -> Tensor:
            result: Tensor = getattr(kernels, name)(*args)
            _compare(name, result, getattr(TORCH, name)(*args))
            return result

        return run

    def add_experts(out: Tensor, *args: Any) -> None:
        before, expected = out.clone(), torch.zeros_like(out)
        TORCH.add_experts(expected, *args)
        kernels.add_experts(out.zero_(), *args)  # from zero, or a large shared expert would hide a fault
        _compare("add_experts", out, expected)
        out.add_(before)

    return dataclasses.replace(
        kernels,
        norm_modulate=both("norm_modulate"),
        gate_residual=both("gate_residual"),
        rms_norm_rope=both("rms_norm_rope"),
        add_experts=add_experts,
    )
