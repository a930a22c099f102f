"""Linear layers, in the model's dtype or in FP8."""

import torch.nn.functional as F
from torch import Tensor, nn

from splitreel.layers.embeddings import sinusoid
from splitreel_kernels.dense import fp8_linear, linear
from splitreel_kernels.interface import Quantizer


class Linear(nn.Linear):
    quantize: Quantizer | None = None  # set, with the parameter `scale`, once the weight is FP8

    def forward(self, input: Tensor) -> Tensor:
        if self.quantize is not None:
            return fp8_linear(input, self.weight, self.get_parameter("scale"), self.bias, self.quantize)
        return linear(input.to(self.weight.dtype), self.weight, self.bias)


class TwoLayers(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.linear_1, self.linear_2 = Linear(inputs, width), Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2(F.silu(self.linear_1(x)))

    def of_time(self, timestep: Tensor) -> Tensor:
        return self(sinusoid(timestep, self.linear_1.in_features))
