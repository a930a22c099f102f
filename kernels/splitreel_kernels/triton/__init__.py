"""The kernels in Triton. Importing this package imports Triton.

Widths are compile-time constants and token counts are not, so no request's size causes a compilation.
"""

from splitreel_kernels.attention import sdpa
from splitreel_kernels.interface import Kernels
from splitreel_kernels.triton.experts import add_experts
from splitreel_kernels.triton.norms import gate_residual, norm_modulate, quantize_rows, rms_norm_rope
from splitreel_kernels.triton.sparse_attention import sparse_attention
from splitreel_kernels.triton.top_k import top_experts

TRITON = Kernels(
    "triton",
    norm_modulate,
    gate_residual,
    rms_norm_rope,
    top_experts,
    add_experts,
    quantize_rows,
    sparse_attention,
    sdpa,
)
