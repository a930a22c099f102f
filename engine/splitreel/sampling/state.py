"""A job between two steps, as bytes that another process can go on from."""

from dataclasses import dataclass

import diffusers
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

import splitreel

# The history is diffusers' scheduler's, so its meaning may change with either package.
VERSION = f"splitreel {splitreel.__version__}, diffusers {diffusers.__version__}, state 1"


@dataclass(frozen=True)
class ResumeState:
    done: int  # steps
    latents: Tensor
    history: dict[str, Tensor]
    tally: dict[str, Tensor]

    def to_bytes(self) -> bytes:
        tensors = {VERSION: torch.tensor(self.done), "latents": self.latents}
        tensors |= {f"history:{key}": tensor for key, tensor in self.history.items()}
        tensors |= {f"tally:{key}": tensor for key, tensor in self.tally.items()}
        return safetensors.torch.save({key: tensor.cpu().contiguous() for key, tensor in tensors.items()})

    @classmethod
    def from_bytes(cls, data: bytes, device: torch.device) -> "ResumeState | None":
        """None if another version wrote the bytes, or they are damaged."""
        try:
            tensors = safetensors.torch.load(data)
        except SafetensorError:
            return None
        if VERSION not in tensors:
            return None
        tensors = {key: tensor.to(device, copy=True) for key, tensor in tensors.items()}

        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}

        return cls(int(tensors[VERSION]), tensors["latents"], under("history:"), under("tally:"))
