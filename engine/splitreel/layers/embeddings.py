"""Converts latents, positions, timesteps and text padding to the forms that a transformer's blocks take."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

THETA = 10_000.0
KEY_ALIGNMENT = 16  # Fused attention needs the length of a bias to be a multiple of this.
WEIGHTED_KEYS = 3


def sinusoid(timestep: Tensor, width: int) -> Tensor:
    half = width // 2
    frequencies = (-math.log(THETA) * torch.arange(half, dtype=torch.float32, device=timestep.device) / half).exp()
    angles = timestep.float().view(-1, 1) * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1)


def to_patches(latents: Tensor, patch: tuple[int, int, int], channels_last: bool = False) -> Tensor:
    """Maps latents [B, C, frames, height, width] to patches [B, T, values in a patch]."""
    _, tall, wide = patch
    patches = latents.unflatten(4, (-1, wide)).unflatten(3, (-1, tall)).permute(0, 2, 3, 5, 4, 6, 1)
    return (patches if channels_last else patches.movedim(6, 4)).flatten(4).flatten(1, 3)


def from_patches(patches: Tensor, shape: torch.Size, patch: tuple[int, int, int]) -> Tensor:
    """Maps channels-last patches [B, T, values in a patch] to B float32 latents of this shape."""
    (_, channels, frames, height, width), (_, tall, wide) = shape, patch
    patches = patches.reshape(-1, frames, height // tall, width // wide, tall, wide, channels)
    return patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(-1, *shape[1:]).float()


def grid_positions(shape: torch.Size, patch: tuple[int, int, int]) -> Tensor:
    """Returns [T, 3]: each video token's frame, row and column, for latents of this shape."""
    axes = (torch.arange(size // step, dtype=torch.float64) for size, step in zip(shape[2:], patch, strict=True))
    return torch.cartesian_prod(*axes)


def rope_table(positions: Tensor, pairs: list[int], theta: float = THETA) -> Tensor:
    """Returns cosines and sines [T, head width / 2, 2]. `pairs` says how many channel pairs each axis rotates."""
    frequencies = (theta ** -(torch.arange(count, dtype=torch.float64) / count) for count in pairs)
    angles = torch.cat(
        [position[:, None] * frequency for position, frequency in zip(positions.T, frequencies, strict=True)], 1
    )
    return torch.stack([angles.cos(), angles.sin()], -1).float()


def fold_padding(texts: list[Tensor], length: int) -> tuple[Tensor, Tensor | None]:
    """Pads texts only a little, and returns a logit bias that makes attention act as if they had `length` tokens.

    Padding tokens are all alike, so one key with the bias log(n) stands for n of them. bfloat16 rounds that by up to
    1.6%, so the count is divided among a few keys, each of which makes up for the rounding of the one before.
    """
    keys = min(length, math.ceil((max(map(len, texts)) + WEIGHTED_KEYS) / KEY_ALIGNMENT) * KEY_ALIGNMENT)
    padded = torch.stack([F.pad(text, (0, 0, 0, keys - len(text))) for text in texts])
    if keys == length:
        return padded, None
    bias = torch.zeros(keys, dtype=padded.dtype)
    left = float(length - keys + WEIGHTED_KEYS)
    for key in range(-WEIGHTED_KEYS, 0):
        bias[key] = math.log(left if key == -1 else 0.9 * left)
        left -= math.exp(bias[key].item())
    return padded, bias.view(1, 1, 1, keys).to(padded.device)
