"""Holds the row-wise operations. Each computes in float32 and rounds once."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _rms_normed(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps)


def norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float, centre: bool = True) -> Tensor:
    """Returns layer_norm(x) · scale + shift, or uses RMS norm if `centre` is false.

    x is [B, T, D]. `scale` and `shift` are float32 [1 or B, D].
    """
    if not centre:
        return torch.addcmul(shift[:, None], _rms_normed(x.float(), eps), scale[:, None]).to(x.dtype)
    if len(scale) == 1:
        return F.layer_norm(x.float(), x.shape[-1:], scale[0], shift[0], eps).to(x.dtype)
    return torch.addcmul(shift[:, None], F.layer_norm(x.float(), x.shape[-1:], eps=eps), scale[:, None]).to(x.dtype)


def gate_residual(x: Tensor, update: Tensor, gate: Tensor, eps: float | None = None) -> Tensor:
    """Returns x + update · gate. If `eps` is given, `update` is RMS-normalised first.

    x and `update` are [B, T, D]. `gate` is float32 [1 or B, D].
    """
    return torch.addcmul(x, update if eps is None else _rms_normed(update.float(), eps), gate[:, None]).to(x.dtype)


def rms_norm_rope(x: Tensor, weight: Tensor, eps: float, rope: Tensor | None, silu: bool = False) -> Tensor:
    """RMS-normalises x [B, T, D], scales it by `weight`, and rotates each head's channel pairs or applies SiLU.

    The norm is across all heads if `weight` is [D], and within each head if `weight` is as wide as a head.
    `rope` is float32 [T, head width / 2, 2], the cosine and sine of each pair's angle; None rotates nothing.
    """
    out = _rms_normed(x.float().unflatten(-1, (-1, len(weight))), eps).mul_(weight).flatten(-2)
    if rope is not None:
        pairs = torch.view_as_complex(out.unflatten(-1, (-1, *rope.shape[1:])))
        pairs.mul_(torch.view_as_complex(rope)[:, None])
    return (F.silu(out, inplace=True) if silu else out).to(x.dtype)
