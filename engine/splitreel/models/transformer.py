"""What a family's transformer provides, and the one loop over its blocks."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from splitreel.layers.runtime import Runtime
from splitreel.models.config import TransformerConfig


class Time(NamedTuple):
    """One row for all branches, or one for each. TI2V's per-token timestep has a single value, so it is the same."""

    embedding: Tensor  # [1 or B, D]
    modulation: Tensor  # [1 or B, 6, D]


class Transformer(nn.Module, ABC):
    """Four parts: `prepare` once a job, then `embed`, each of `blocks` and `head` at every step.

    A block is called with the tokens, its context, the time and the runtime.
    """

    FLOAT32: ClassVar[tuple[str, ...]]  # parts of keys, of weights that stay so whatever the model's dtype
    config: TransformerConfig
    blocks: nn.ModuleList

    @abstractmethod
    def lengths(self, texts: list[Tensor], shape: torch.Size) -> tuple[int, ...]:
        """Of what lies end to end on the token axis, for these branches' texts [tokens, text width]."""

    @abstractmethod
    def prepare(self, texts: list[Tensor], shape: torch.Size, run: Runtime) -> list[Any]:
        """Each block's context: what it needs that is the same at every step, for latents of this shape."""

    @abstractmethod
    def embed(self, latents: Tensor, timestep: Tensor, context: Any, run: Runtime) -> tuple[Tensor, Time]:
        """Latents [1 or B, C, frames, height, width] → this rank's tokens."""

    @abstractmethod
    def head(self, x: Tensor, time: Time, context: Any, shape: torch.Size, run: Runtime) -> Tensor:
        """Tokens → each branch's whole velocity, in float32."""


def predict(
    model: Transformer,
    latents: Tensor,
    timestep: Tensor,
    contexts: list[Any],
    run: Runtime,
    heartbeat: Callable[[], None],
) -> Tensor:
    """Returns each guidance branch's velocity, on the batch axis."""
    x, time = model.embed(latents, timestep, contexts[0], run)
    first = dataclasses.replace(run, sparse_attention=None)  # the first layer's attention is too wide to thin out
    for layer, (block, context) in enumerate(zip(model.blocks, contexts, strict=True)):
        x = block(x, context, time, run if layer else first)
        heartbeat()
    return model.head(x, time, contexts[0], latents.shape, run)
