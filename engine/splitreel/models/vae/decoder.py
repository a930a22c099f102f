"""Runs Wan's VAE decoder one latent frame at a time, with channels last.

diffusers' modules hold the weights, but their `forward` keeps a video's state in the module and cannot be split over
ranks. So this file walks the submodules itself, and pyproject.toml has an upper bound on diffusers' version.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from splitreel.models.vae.config import VaeConfig
from splitreel_kernels.attention import sdpa
from splitreel_kernels.convolution import convolve
from splitreel_kernels.dense import linear
from splitreel_kernels.interface import Kernels

HISTORY = 2  # past frames that a causal convolution reads
NORM_EPS = 1e-24  # the original divides by max(length, 1e-12)


class Rows:
    """Says how a frame's rows, which are axis 1, are divided among ranks.

    This class is for a single rank, which has all rows. With several ranks, `ParallelRows` gives each a band.
    """

    def take(self, whole: Tensor) -> Tensor:
        return whole

    def gather(self, part: Tensor) -> Tensor:
        return part

    def extend(self, part: Tensor) -> Tensor:
        """Adds the halo: the row above and the row below, where another rank has them."""
        return part

    def crop(self, extended: Tensor, scale: int = 1) -> Tensor:
        """Removes the halo again, after each of its rows has become `scale` rows."""
        return extended


def whole_vae(config: VaeConfig) -> Any:
    """Builds diffusers' module, which also has the encoder."""
    return AutoencoderKLWan.from_config(config.model_dump(mode="json"))


class VaeDecoder(nn.Module):
    """Holds the decoder's weights, and turns latents into frames."""

    FLOAT32 = ("resample",)  # `double_and_convolve` sums these weights before it rounds them.
    CHANNELS_LAST = True
    UNUSED = ("encoder.", "quant_conv.")

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        vae = whole_vae(config)
        self.post_quant_conv, self.decoder = vae.post_quant_conv, vae.decoder
        self.patch = config.patch_size or 1
        self.mean, self.std = vae.config.latents_mean, vae.config.latents_std

    def forward(self, latents: Tensor, kernels: Kernels, heartbeat: Callable[[], None], rows: Rows) -> Iterator[Tensor]:
        """Yields the frames [F, height, width, 3] of each latent frame of [1, C, T, H, W], nominally in [-1, 1]."""
        unscaled = rows.take(latents[0].movedim(0, -1)) * latents.new_tensor(self.std) + latents.new_tensor(self.mean)
        decoder_pass = DecoderPass(kernels, heartbeat, rows)
        for index, latent in enumerate(unscaled.to(self.post_quant_conv.weight.dtype).contiguous().split(1)):
            patches = decoder_pass.run(self.decoder, decoder_pass.conv(self.post_quant_conv, latent), first=index == 0)
            pixels = rows.gather(patches).unflatten(-1, (-1, self.patch, self.patch)).permute(0, 1, 5, 2, 4, 3)
            yield pixels.flatten(3, 4).flatten(1, 2)


class DecoderPass:
    """Decodes one video, and keeps each causal convolution's past frames. Tensors are [F, H, W, C]."""

    def __init__(self, kernels: Kernels, heartbeat: Callable[[], None], rows: Rows) -> None:
        self.kernels, self.heartbeat, self.rows = kernels, heartbeat, rows
        self.history: dict[nn.Module, Tensor] = {}

    def run(self, decoder: Any, x: Tensor, first: bool) -> Tensor:
        x = self.residual(decoder.mid_block.resnets[0], self.conv(decoder.conv_in, x))
        x = self.residual(decoder.mid_block.resnets[1], self.attend(decoder.mid_block.attentions[0], x))
        for block in decoder.up_blocks:
            x = self.up_block(block, x, first)
        return self.conv(decoder.conv_out, self.activate(decoder.norm_out, x))

    def conv(self, layer: Any, x: Tensor) -> Tensor:
        weight, padding = layer.weight, layer.weight.shape[-1] // 2
        if weight.shape[2:] == (1, 1, 1):
            return linear(x, weight.flatten(1), layer.bias)
        rows = self.rows if padding else Rows()
        x, past = rows.extend(x), self.history.get(layer)
        window = torch.cat([x.new_zeros(HISTORY, *x.shape[1:]) if past is None else past, x])
        self.history[layer] = window[-HISTORY:].clone()
        if past is None and len(x) == 1:  # the other two taps would read zeros
            return rows.crop(convolve(x, weight[:, :, -1], layer.bias, padding))
        return rows.crop(convolve(window, weight, layer.bias, padding))

    def norm(self, layer: Any, x: Tensor, silu: bool = False) -> Tensor:
        return self.kernels.rms_norm_rope(x.flatten(1, 2), layer.gamma.flatten(), NORM_EPS, None, silu).view(x.shape)

    def activate(self, norm: Any, x: Tensor) -> Tensor:
        return self.norm(norm, x, silu=True)

    def residual(self, block: Any, x: Tensor) -> Tensor:
        h = self.conv(block.conv1, self.activate(block.norm1, x))
        h = self.conv(block.conv2, self.activate(block.norm2, h))
        self.heartbeat()
        return h.add_(x if isinstance(block.conv_shortcut, nn.Identity) else self.conv(block.conv_shortcut, x))

    def attend(self, block: Any, x: Tensor) -> Tensor:
        qkv = linear(self.norm(block.norm, x), block.to_qkv.weight.flatten(1), block.to_qkv.bias)
        query, pairs = qkv.split([x.shape[-1], 2 * x.shape[-1]], -1)
        parts = (query, *self.rows.gather(pairs).chunk(2, -1))
        attended = sdpa(*(part.flatten(1, 2)[:, :, None] for part in parts)).reshape(x.shape)
        return linear(attended, block.proj.weight.flatten(1), block.proj.bias).add_(x)

    def up_block(self, block: Any, x: Tensor, first: bool) -> Tensor:
        """Wan2.1's blocks have a list of `upsamplers`. Wan2.2's have one `upsampler`, and a shortcut around it all."""
        h = x
        for resnet in block.resnets:
            h = self.residual(resnet, h)
        for upsampler in getattr(block, "upsamplers", None) or [getattr(block, "upsampler", None)]:
            if upsampler is not None:
                h = self.upsample(upsampler, h, first)
        if (shortcut := getattr(block, "avg_shortcut", None)) is not None:
            h.add_(shortcut(x.movedim(-1, 0)[None], first_chunk=first)[0].movedim(0, -1))
        return h

    def upsample(self, layer: Any, x: Tensor, first: bool) -> Tensor:
        if layer.mode == "upsample3d" and not first:
            x = self.conv(layer.time_conv, x).unflatten(-1, (2, -1)).movedim(3, 1).flatten(0, 1)
        return self.rows.crop(
            double_and_convolve(self.rows.extend(x), layer.resample[1].weight, layer.resample[1].bias), 2
        )


def double_and_convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Computes nearest-neighbour doubling and then a 3×3 convolution, with 4/9 of the multiplications.

    Each 2×2 window of the input decides the four output pixels at its centre, with taps that are sums of the 3×3's.
    """
    for axis in (-1, -2):
        a, b, c = weight.unbind(axis)
        weight = torch.stack([torch.stack([a + b, c], axis), torch.stack([a, b + c], axis)])
    phases = convolve(x, weight.flatten(0, 2).to(x.dtype), bias.repeat(4).to(x.dtype), 1).unflatten(-1, (2, 2, -1))
    frames, height, width, _ = x.shape
    out = x.new_empty(frames, 2 * height, 2 * width, len(bias))
    for row, column in ((0, 0), (0, 1), (1, 0), (1, 1)):
        out[:, row::2, column::2] = phases[:, row : row + height, column : column + width, 1 - row, 1 - column]
    return out
