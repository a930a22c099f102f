"""Defines what a family's transformer provides, and the loop over its blocks that all families share."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from splitreel.layers.runtime import Runtime
from splitreel.models.config import TransformerConfig


class TimeEmbedding(NamedTuple):
    """The embedded timestep, with one row for all branches or one for each.

    Wan2.2 TI2V 5B has a timestep for each token, but in text-to-video they are all equal, so one row serves it too.
    """

    embedding: Tensor  # [1 or B, D]
    modulation: Tensor  # [1 or B, 6, D]


class Transformer(nn.Module, ABC):
    """A diffusion transformer in four parts: `prepare` runs once a job, and `embed`, `blocks` and `head` each step.

    A block is called with the tokens, its context, the time embedding and the runtime.
    """

    FLOAT32: ClassVar[tuple[str, ...]]  # A weight whose key has one of these parts is always float32.
    config: TransformerConfig
    blocks: nn.ModuleList

    @abstractmethod
    def lengths(self, texts: list[Tensor], shape: torch.Size) -> tuple[int, ...]:
        """Returns the lengths of the sequences on the token axis, for the branches' texts [tokens, text width]."""

    @abstractmethod
    def prepare(self, texts: list[Tensor], shape: torch.Size, run: Runtime) -> list[Any]:
        """Returns each block's context, which is what it needs that is the same at every step."""

    @abstractmethod
    def embed(self, latents: Tensor, timestep: Tensor, context: Any, run: Runtime) -> tuple[Tensor, TimeEmbedding]:
        """Maps latents [1 or B, C, frames, height, width] to this rank's tokens, and embeds the timestep."""

    @abstractmethod
    def head(self, x: Tensor, time: TimeEmbedding, context: Any, shape: torch.Size, run: Runtime) -> Tensor:
        """Maps this rank's tokens to each branch's whole velocity, in float32."""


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
    first = dataclasses.replace(run, sparse_attention=None)  # The first layer attends too widely to be sparse.
    for layer, (block, context) in enumerate(zip(model.blocks, contexts, strict=True)):
        x = block(x, context, time, run if layer else first)
        heartbeat()
    return model.head(x, time, contexts[0], latents.shape, run)
