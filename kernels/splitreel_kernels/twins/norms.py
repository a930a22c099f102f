"""Row-wise operations. Each computes in float32 and rounds once."""

import torch
import torch.nn.functional as F
from torch import Tensor


def norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """layer_norm(x) · scale + shift, for x [B, T, D] and float32 scale and shift [1 or B, D]."""
    if len(scale) == 1:
        return F.layer_norm(x.float(), x.shape[-1:], scale[0], shift[0], eps).to(x.dtype)
    return torch.addcmul(shift[:, None], F.layer_norm(x.float(), x.shape[-1:], eps=eps), scale[:, None]).to(x.dtype)


def gate_residual(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """x + update · gate, for x and update [B, T, D] and a float32 gate [1 or B, D]."""
    return torch.addcmul(x, update, gate[:, None]).to(x.dtype)


def rms_norm_rope(x: Tensor, weight: Tensor, eps: float, rope: Tensor | None) -> Tensor:
    """RMS-normalise x [B, T, D] across all heads, scale by `weight` [D], and rotate each head's channel pairs.

    `rope` is float32 [T, head width / 2, 2], the cosine and sine of each pair's angle; None rotates nothing.
    """
    wide = x.float()
    mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1]
    out = (wide * torch.rsqrt(mean_square + eps)).mul_(weight)
    if rope is not None:
        pairs = torch.view_as_complex(out.unflatten(-1, (-1, *rope.shape[1:])))
        pairs.mul_(torch.view_as_complex(rope)[:, None])
    return out.to(x.dtype)
