"""The reference kernels, written in torch. A CPU runs them, and so does training, because they are differentiable."""

from splitreel_kernels.attention import sdpa
from splitreel_kernels.interface import Kernels
from splitreel_kernels.reference.experts import add_experts
from splitreel_kernels.reference.fp8 import quantize_rows
from splitreel_kernels.reference.norms import gate_residual, norm_modulate, rms_norm_rope
from splitreel_kernels.reference.sparse_attention import sparse_attention
from splitreel_kernels.reference.top_k import top_experts

TORCH = Kernels(
    "torch",
    norm_modulate,
    gate_residual,
    rms_norm_rope,
    top_experts,
    add_experts,
    quantize_rows,
    sparse_attention,
    sdpa,
)
