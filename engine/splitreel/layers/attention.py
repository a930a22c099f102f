"""Defines the self-attention that the families share."""

from torch import Tensor, nn

from splitreel.layers.linear import Linear
from splitreel.layers.runtime import Runtime


class SelfAttention(nn.Module):
    """Self-attention with RMS-normalised queries and keys, and rotary position embeddings.

    A subclass adds `to_out`, `norm_q` and `norm_k`. The norms span all heads, or are as wide as one head.
    """

    to_out: nn.Module
    norm_q: nn.RMSNorm
    norm_k: nn.RMSNorm

    def __init__(self, width: int, heads: int, eps: float, bias: bool) -> None:
        super().__init__()
        self.heads, self.eps = heads, eps
        self.to_q, self.to_k, self.to_v = (Linear(width, width, bias) for _ in "qkv")
        self.to_qkv: Linear | None = None  # This replaces the three projections once they are fused.

    def forward(self, x: Tensor, rope: Tensor, run: Runtime) -> Tensor:
        q, k, v = self.to_qkv(x).chunk(3, -1) if self.to_qkv else (self.to_q(x), self.to_k(x), self.to_v(x))
        q = run.kernels.rms_norm_rope(q, self.norm_q.weight, self.eps, rope)
        k = run.kernels.rms_norm_rope(k, self.norm_k.weight, self.eps, rope)
        attended = run.tokens.attend(
            run.sparse_attention or run.kernels.attention, *(each.unflatten(-1, (self.heads, -1)) for each in (q, k, v))
        )
        del q, k, v  # They take five times the memory of x, and this is the layer's peak.
        return self.to_out(attended.flatten(2))
