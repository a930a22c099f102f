"""The kernels in torch: the CPU's path, and differentiable."""

from splitreel_kernels.interface import Kernels
from splitreel_kernels.twins.experts import add_experts
from splitreel_kernels.twins.norms import gate_residual, norm_modulate, rms_norm_rope

TORCH = Kernels("torch", norm_modulate, gate_residual, rms_norm_rope, add_experts)
