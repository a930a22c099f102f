"""What is done to a model from outside: devices, kernels, fusion and weights."""
