"""Tensors in, tensors out. `fused` holds the Triton kernels and `twins` the same operations in torch.

This file imports nothing, so that the planner can read `limits` without torch.
"""
