"""The kernels in Triton. Importing this package imports Triton.

Widths are compile-time constants and token counts are not, so no request's size causes a compilation.
"""

from splitreel_kernels.fused.experts import add_experts
from splitreel_kernels.fused.norms import gate_residual, norm_modulate, rms_norm_rope
from splitreel_kernels.interface import Kernels

TRITON = Kernels("triton", norm_modulate, gate_residual, rms_norm_rope, add_experts)
