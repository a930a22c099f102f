"""Row-wise operations. Each computes in float32 and rounds once."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _rms_normed(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps)


def norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float, centre: bool = True) -> Tensor:
    """layer_norm(x) · scale + shift, for x [B, T, D] and float32 scale and shift [1 or B, D]. Uncentred, rms_norm."""
    if not centre:
        return torch.addcmul(shift[:, None], _rms_normed(x.float(), eps), scale[:, None]).to(x.dtype)
    if len(scale) == 1:
        return F.layer_norm(x.float(), x.shape[-1:], scale[0], shift[0], eps).to(x.dtype)
    return torch.addcmul(shift[:, None], F.layer_norm(x.float(), x.shape[-1:], eps=eps), scale[:, None]).to(x.dtype)


def gate_residual(x: Tensor, update: Tensor, gate: Tensor, eps: float | None = None) -> Tensor:
    """x + update · gate, for x and update [B, T, D] and a float32 gate [1 or B, D]. With `eps`, rms_norm(update)."""
    return torch.addcmul(x, update if eps is None else _rms_normed(update.float(), eps), gate[:, None]).to(x.dtype)


def rms_norm_rope(x: Tensor, weight: Tensor, eps: float, rope: Tensor | None, silu: bool = False) -> Tensor:
    """RMS-normalise x [B, T, D], scale by `weight`, and rotate each head's channel pairs or apply SiLU.

    The norm is across all heads if `weight` is [D], and of each head if it is as wide as one.
    `rope` is float32 [T, head width / 2, 2], the cosine and sine of each pair's angle; None rotates nothing.
    """
    out = _rms_normed(x.float().unflatten(-1, (-1, len(weight))), eps).mul_(weight).flatten(-2)
    if rope is not None:
        pairs = torch.view_as_complex(out.unflatten(-1, (-1, *rope.shape[1:])))
        pairs.mul_(torch.view_as_complex(rope)[:, None])
    return (F.silu(out, inplace=True) if silu else out).to(x.dtype)
