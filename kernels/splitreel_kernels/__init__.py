"""Tensors in, tensors out. `fused` holds the Triton kernels and `twins` the same operations in torch."""

from splitreel_kernels.interface import DROPPED, Choices, FeedForwardWeights, Kernels
from splitreel_kernels.twins import TORCH

__all__ = ["DROPPED", "TORCH", "Choices", "FeedForwardWeights", "Kernels"]
