"""Makes each step's batch from the seed and the step alone, so resuming or adding processes changes nothing."""

import hashlib
import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from splitreel.training.dataset import Example, read_cached


class Sample(NamedTuple):
    """Pairs an example with the seed that decides its noise, its sigma and whether its caption is dropped."""

    example: Example
    seed: int


class Batch(NamedTuple):
    """Holds the tensors of one forward pass."""

    clean: Tensor  # [B, C, frames, height, width]
    noise: Tensor
    sigmas: Tensor  # [B]
    texts: list[Tensor]
    seeds: list[int]

    @property
    def noisy(self) -> Tensor:
        return self.clean.lerp(self.noise, self.sigmas.view(-1, 1, 1, 1, 1))


class NoiseRange(NamedTuple):
    """Holds the range of sigmas that one transformer denoises."""

    low: float
    high: float
    shift: float

    def at(self, share: float) -> float:
        """Gives the sigma that lies this share of the way through the sampler's steps, which the shift spaces."""
        shift = self.shift
        low, high = (sigma / (shift - (shift - 1) * sigma) for sigma in (self.low, self.high))
        even = low + share * (high - low)
        return shift * even / (1 + (shift - 1) * even)


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def training_batches(examples: list[Example], size: int, seed: int) -> Iterator[list[Sample]]:
    """Yields epochs without end. A batch has examples of one length, and repeats some if too few are left."""
    for epoch in itertools.count():
        order, batches = random.Random(derive_seed(seed, epoch)), []
        for length in sorted({example.length for example in examples}):
            same = [example for example in examples if example.length == length]
            order.shuffle(same)
            batches += [[same[(start + i) % len(same)] for i in range(size)] for start in range(0, len(same), size)]
        order.shuffle(batches)
        for number, batch in enumerate(batches):
            yield [Sample(example, derive_seed(seed, epoch, number, place)) for place, example in enumerate(batch)]


def load_batch(
    samples: list[Sample], noise: NoiseRange, dropout: float, no_caption: Tensor, device: torch.device
) -> Batch:
    clean, noises, sigmas, texts = [], [], [], []
    for example, seed in samples:
        generator = torch.Generator().manual_seed(seed)
        share, dropout_roll = torch.rand(2, generator=generator).tolist()
        clean.append(read_cached(example.latents))
        noises.append(torch.randn(clean[-1].shape, generator=generator))
        sigmas.append(noise.at(share))
        texts.append((no_caption if dropout_roll < dropout else read_cached(example.text)).to(device))
    clean_latents, all_noise = torch.stack(clean).to(device), torch.stack(noises).to(device)
    return Batch(clean_latents, all_noise, torch.tensor(sigmas).to(device), texts, [sample.seed for sample in samples])
