"""Computes dense attention with the fastest installed library. Tensors are [B, tokens, heads, head width]."""

import contextlib
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import packages_distributions

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
# Fastest first. Each entry has a name, a package, a module, and the compute capabilities on which it beats SDPA.
FLASH = (
    ("FlashAttention 4", "flash-attn-4", "flash_attn.cute", (9, 10)),
    ("FlashAttention 3", "flash-attn-3", "flash_attn_interface", (9,)),
)
FLASH_HEAD_WIDTHS = {64, 128}
# Unlike cuDNN, these backends need not build a plan for each new sequence length.
NATIVE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Before 9.15.1, cuDNN has a fault at lengths that 128 does not divide. torch's CUDA 12.6 builds still ship 9.10.
MIN_CUDNN = 91501


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    backends: list[SDPBackend] = NATIVE_BACKENDS,
) -> Tensor:
    """Calls torch's scaled dot-product attention. `bias` [1, 1, 1, keys] is added to the logits."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    with sdpa_kernel(backends, set_priority=True) if query.is_cuda else contextlib.nullcontext():
        return F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2)


def pick_attention(capability: int, dtype: torch.dtype, head_widths: set[int]) -> tuple[str, Attention]:
    """Chooses for a GPU of this major compute capability. A broken FlashAttention raises ImportError."""
    if capability < 9 or dtype == torch.float32:  # Nothing beats SDPA in these cases.
        return "SDPA", sdpa
    installed = {name.lower().replace("_", "-") for names in packages_distributions().values() for name in names}
    for name, package, module, capabilities in FLASH:
        if package in installed and capability in capabilities and head_widths <= FLASH_HEAD_WIDTHS:
            return name, _output_only(import_module(module).flash_attn_func)
    if (torch.backends.cudnn.version() or 0) < MIN_CUDNN:
        return "SDPA", sdpa
    return "SDPA on cuDNN", partial(sdpa, backends=[SDPBackend.CUDNN_ATTENTION, *NATIVE_BACKENDS])


def _output_only(flash: Callable[..., Tensor | tuple[Tensor, ...]]) -> Attention:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        result = flash(query, key, value)
        return result[0] if isinstance(result, tuple) else result

    return attend
