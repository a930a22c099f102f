"""Reads the configuration of Wan's VAE, and estimates the memory that its decoder needs."""

import math
from typing import Annotated, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from splitreel.device.precision import FLOAT32, Precision
from splitreel.schema import ComponentConfig


class VaeLevel(NamedTuple):
    """Describes one up-block of the decoder."""

    inputs: int
    channels: int
    outputs: int  # after its upsampler; 0 for the last level, which has none
    doubles_time: bool


class VaeConfig(ComponentConfig):
    """The VAE's config.json, and the scales and sizes that follow from it."""

    CLASSES = ("AutoencoderKLWan",)
    z_dim: PositiveInt = 16
    base_dim: PositiveInt = 96
    decoder_base_dim: PositiveInt | None = None
    dim_mult: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1, 2, 4, 4)
    num_res_blocks: PositiveInt = 2
    is_residual: bool = False
    out_channels: PositiveInt = 3
    temperal_downsample: tuple[bool, ...] = (False, True, True)  # sic
    patch_size: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.temperal_downsample) < len(self.dim_mult) - 1:
            raise ValueError("temperal_downsample needs an entry for each level but the last")
        return self

    @property
    def spatial_scale(self) -> int:
        return 2 ** (len(self.dim_mult) - 1) * (self.patch_size or 1)

    @property
    def temporal_scale(self) -> int:
        return 2 ** sum(self.temperal_downsample[::-1][: len(self.dim_mult) - 1])

    def levels(self) -> list[VaeLevel]:
        widths = [(self.decoder_base_dim or self.base_dim) * multiple for multiple in reversed(self.dim_mult)]
        outputs = [width if self.is_residual else width // 2 for width in widths[:-1]]
        in_time = [*self.temperal_downsample[::-1][: len(outputs)], False]
        return [VaeLevel(*level) for level in zip([widths[0], *outputs], widths, [*outputs, 0], in_time, strict=False)]

    def weight_bytes(self, size: int) -> int:
        def residual(inputs: int, channels: int) -> int:
            shortcut = channels * (inputs + 1) if inputs != channels else 0
            return 27 * channels * (inputs + channels) + 3 * channels + inputs + shortcut

        levels, latent = self.levels(), self.z_dim
        first, last = levels[0].channels, levels[-1].channels
        numbers = (
            latent * (latent + 1) + first * (27 * latent + 1) + 2 * residual(first, first) + first * (4 * first + 5)
        )
        numbers += last + self.out_channels * (27 * last + 1)
        for inputs, channels, _, doubles_time in levels:
            numbers += residual(inputs, channels) + self.num_res_blocks * residual(channels, channels)
            numbers += doubles_time * 2 * channels * (3 * channels + 1)
        return numbers * size + sum(level.outputs * (9 * level.channels + 1) for level in levels) * FLOAT32

    def decode_bytes(self, latent_shape: tuple[int, ...], rows: int, precision: Precision) -> int:
        """Estimates the peak memory of decoding strips of `rows` latent rows.

        Every convolution keeps two past frames, and only one convolution has temporaries at a time.
        """
        _, _, length, _, width = latent_shape
        levels, frames, pixels = self.levels(), 1, rows * width
        past = 2 * pixels * (self.z_dim + 4 * levels[0].channels)
        peak = 0
        for inputs, channels, outputs, doubles_time in levels:
            past += 2 * pixels * (inputs + (2 * self.num_res_blocks + 1 + doubles_time + (not outputs)) * channels)
            # The block's input, a residual's input and middle, a normalised copy, its window, the history, the result.
            peak = max(peak, pixels * (frames * inputs + (5 * frames + 4) * max(inputs, channels)))
            doubled = 2 * frames if doubles_time and length > 1 else frames
            peak = max(
                peak,
                pixels * (frames * (inputs + channels) + doubled * (channels + (8 + 4 * self.is_residual) * outputs)),
            )
            frames, pixels = doubled, 4 * pixels
        # A CPU's convolution works on copies of its weight: widened, transformed, and in oneDNN's own order.
        copies = 0 if precision.cuda else 4 * 27 * max(level.channels for level in levels) ** 2 * FLOAT32
        return copies + past * precision.size + peak * precision.working + 3 * math.prod(latent_shape) * FLOAT32
