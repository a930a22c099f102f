"""Defines linear layers, in the model's dtype or in FP8."""

import torch.nn.functional as F
from torch import Tensor, nn

from splitreel.layers.embeddings import sinusoid
from splitreel_kernels.dense import fp8_linear, linear
from splitreel_kernels.interface import Quantizer


class Linear(nn.Linear):
    """A linear layer that uses our choice of matmul routine, and that can hold its weight in FP8."""

    quantize: Quantizer | None = None  # The loader sets this and the parameter `scale` when it rounds to FP8.

    def forward(self, input: Tensor) -> Tensor:
        if self.quantize is not None:
            return fp8_linear(input, self.weight, self.get_parameter("scale"), self.bias, self.quantize)
        return linear(input.to(self.weight.dtype), self.weight, self.bias)


class MlpEmbedder(nn.Module):
    """Embeds a timestep or a text with two linear layers that have SiLU between them."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.linear_1, self.linear_2 = Linear(inputs, width), Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2(F.silu(self.linear_1(x)))

    def embed_timestep(self, timestep: Tensor) -> Tensor:
        return self(sinusoid(timestep, self.linear_1.in_features))
