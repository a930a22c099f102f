"""The kernels: functions from tensors to tensors, which know nothing of models.

`triton/` holds the GPU kernels, and `reference/` holds the same operations in torch. `cpu/` holds what only a CPU
needs. The other modules call libraries. This file imports nothing, so the planner can read `limits` without torch.
"""
